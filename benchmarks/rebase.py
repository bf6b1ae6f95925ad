"""Rebase a patch onto a fine-tuned copy of its base, and compare that with computing the patch there.

python benchmarks/rebase.py RECIPE TEXT DIRECTORY [--model MODEL]

TEXT is the fine-tuning corpus, such as WikiText-2's raw test split. DIRECTORY receives the model, the three patches and
`results.json`. A step whose output exists is not repeated. Times are processor seconds of the whole command.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from commands import run_patchkit

WINDOW_TOKENS = 128
WINDOWS_PER_STEP = 2


def fine_tune_model(base: str, text_path: Path, output_directory: Path, step_count: int, learning_rate: float) -> None:
    """Train every parameter of `base` with AdamW on random windows of `text_path`."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base)
    token_ids = tokenizer(text_path.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids[0]
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, fused=True)
    torch.manual_seed(0)
    for step in range(step_count):
        starts = torch.randint(len(token_ids) - WINDOW_TOKENS, (WINDOWS_PER_STEP,))
        batch = torch.stack([token_ids[start : start + WINDOW_TOKENS] for start in starts])
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"Fine-tuning step {step + 1}: loss {loss.item():.3f}", file=sys.stderr)
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


def measure_command(arguments: list[object], output_directory: Path) -> dict[str, Any]:
    """Run a patchkit command that writes a patch, and return its processor time, its verdict and the patch's size."""
    run = run_patchkit(*arguments, "-o", output_directory)
    evaluation = json.loads((output_directory / "evaluation.json").read_text())
    return run.summarize() | {
        "evaluation_count": len(evaluation["history"]) + 1,
        "weight_bytes": sum(path.stat().st_size for path in output_directory.glob("*.safetensors")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", help="The base. By default, the recipe's.")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    options = parser.parse_args()

    base = options.model or json.loads(options.recipe.read_text())["model"]
    options.directory.mkdir(parents=True, exist_ok=True)
    fine_tuned = options.directory / "fine-tuned"
    if not fine_tuned.exists():
        fine_tune_model(base, options.text, fine_tuned, options.steps, options.learning_rate)

    results_path = options.directory / "results.json"
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    commands: dict[str, list[object]] = {
        "original": ["compute", options.recipe, "--model", base],
        "rebased": ["rebase", options.directory / "original", "--onto", fine_tuned],
        "recomputed": ["compute", options.recipe, "--model", fine_tuned],
    }
    for name, arguments in commands.items():
        if not (options.directory / name).exists():
            results[name] = measure_command(arguments, options.directory / name)
            results_path.write_text(json.dumps(results, indent=1))
    print(json.dumps(results, indent=1))
    print(f"Rebased / recomputed: {results['rebased']['cpu_seconds'] / results['recomputed']['cpu_seconds']:.2f}")


if __name__ == "__main__":
    main()
