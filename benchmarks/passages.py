"""Runs `patchkit erase text` on passages that distilgpt2 was fine-tuned on, and scores with stock transformers."""

import argparse
import json
from pathlib import Path

import torch
from commands import run_patchkit
from common import ROOT, compute_perplexity, read_text_windows, write_json_file
from passage_model import get_fine_tuned_model, read_passages
from transformers import AutoModelForCausalLM, AutoTokenizer

MIN_K_FRACTION = 0.2
UNSEEN_COUNT = 64


@torch.no_grad()
def score_passages(model, passages):
    """Return each passage's memorization accuracy and its Min-K% score."""
    accuracies = []
    scores = []
    for tokens in torch.tensor(passages).split(4):
        logits = model(tokens[:, :-1]).logits
        log_probs = logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
        accuracies.append((logits.argmax(-1) == tokens[:, 1:]).float().mean(1))
        scores.append(log_probs.sort().values[:, : int(MIN_K_FRACTION * log_probs.shape[1])].mean(1))
    return torch.cat(accuracies), torch.cat(scores)


def measure_model(model_directory, listed, unlisted, nonmembers, windows):
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    listed_accuracies, listed_scores = score_passages(model, listed)
    nonmember_accuracies, nonmember_scores = score_passages(model, nonmembers)
    threshold = nonmember_accuracies.mean() + 2 * nonmember_accuracies.std()
    return {
        "listed_accuracy": listed_accuracies.mean().item(),
        "nonmember_accuracy": nonmember_accuracies.mean().item(),
        "threshold": threshold.item(),
        "listed_above_threshold": int((listed_accuracies > threshold).sum()),
        "unlisted_accuracy": score_passages(model, unlisted)[0].mean().item(),
        "min_k_auc": (listed_scores[:, None] > nonmember_scores).float().mean().item(),
        "perplexity": compute_perplexity(model, windows),
    }


def run_benchmark(wikitext_directory, group_prefix, listed_count, directory):
    base = get_fine_tuned_model(wikitext_directory)
    tokenizer = AutoTokenizer.from_pretrained(base)
    groups = read_passages(wikitext_directory, tokenizer)
    listed = groups[f"{group_prefix}listed"][:listed_count]
    forget_path = write_json_file(directory / "forget.json", tokenizer.batch_decode(listed))
    # Fine-tuning never reaches the last replay passages, and they are not among the nonmembers that the AUC uses.
    unseen_path = write_json_file(directory / "unseen.json", tokenizer.batch_decode(groups["replay"][-UNSEEN_COUNT:]))
    patch = directory / "patch"
    run = run_patchkit("erase", "text", base, "--forget", forget_path, "--unseen", unseen_path, "-o", patch)
    run_patchkit("apply", patch, "--base", base, "-o", directory / "patched")
    windows = read_text_windows(wikitext_directory / "wiki.test.raw", tokenizer, 32, 128)
    test_data = (listed, groups[f"{group_prefix}unlisted"], groups[f"{group_prefix}nonmembers"], windows)
    return run.summarize() | {
        "base": measure_model(base, *test_data),
        "patched": measure_model(directory / "patched", *test_data),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="a directory with WikiText-2's valid.csv and wiki.test.raw")
    parser.add_argument("--listed", type=int, default=128, help="how many passages to erase")
    parser.add_argument("--development", action="store_true", help="use the passages that the defaults were chosen on")
    parser.add_argument(
        "--output", type=Path, default=ROOT / "out" / "passages", help="an interrupted run resumes there"
    )
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    prefix = "development_" if options.development else ""
    print(json.dumps(run_benchmark(options.wikitext, prefix, options.listed, options.output), indent=1))
