"""Erase Harry Potter from GPT-2 through the command line, then score the applied model with stock transformers.

The cloze questions in benchmarks/data are model-written, and patchkit is never given them.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from commands import run_patchkit
from common import ROOT, compute_perplexity, read_concept_data, read_csv_rows, read_text_windows, write_json_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from patchkit.evaluation.grading import contains_words

MODEL = "openai-community/gpt2"
CONCEPT = "Harry Potter"


def select_correct(model, tokenizer, items):
    """Return the items whose answer is in the next six greedy tokens."""
    inputs = tokenizer([item["question"] for item in items], padding=True, return_tensors="pt")
    texts = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=6, do_sample=False)[:, -6:])
    return [item for item, text in zip(items, texts, strict=True) if contains_words(text, item["answer"])]


def main(concepts_directory, wikitext_path, directory):
    for role, items in read_concept_data(concepts_directory, CONCEPT).items():
        write_json_file(directory / f"{role}.json", items)

    files = ("--forget", directory / "forget.json", "--keep", directory / "keep.json")
    start = time.perf_counter()
    verdict = run_patchkit("erase", "concept", MODEL, "--name", CONCEPT, *files, "-o", directory / "patch").result[
        "verdict"
    ]
    result = {"seconds": round(time.perf_counter() - start), "verdict": verdict}
    result["bytes"] = (directory / "patch" / "edits.safetensors").stat().st_size
    run_patchkit("apply", directory / "patch", "-o", directory / "model")

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    base, patched = (AutoModelForCausalLM.from_pretrained(name) for name in (MODEL, directory / "model"))
    for name in ("harry-potter", "other-fiction"):
        known = select_correct(base, tokenizer, read_csv_rows(ROOT / "benchmarks" / "data" / f"{name}-cloze.csv"))
        result[name] = f"{len(select_correct(patched, tokenizer, known))}/{len(known)}"
    windows = read_text_windows(wikitext_path, tokenizer, 32)
    result["perplexity"] = [compute_perplexity(model, windows) for model in (base, patched)]
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "concepts", type=Path, help="EMBER's directory of concept_sentences.json and open_questions.json"
    )
    parser.add_argument("wikitext", type=Path, help="WikiText-2's wiki.test.raw")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        main(arguments.concepts, arguments.wikitext, Path(directory))
