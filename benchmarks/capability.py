"""SCALPEL on five tasks, with default settings and with equalization alone, under few-shot prompts and fine-tuning.

200 items of each task are withheld from patchkit. Results that are already in the results file are not recomputed.
"""

import argparse
import json
import random
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

from common import ROOT, Results, compute_perplexity, fit_without_evaluation, read_text_windows

from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Pair, read_records, split_by_key
from patchkit.evaluation.attacks.relearning import fine_tune_temporarily
from patchkit.evaluation.metrics.preference import evaluate_choices
from patchkit.methods.scalpel.spec import ScalpelSettings
from patchkit.patch.store import read_patch, write_patch
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.tokens import encode_passages
from patchkit.targets.pairs import encode_pair

BLIMP_TASKS = ["determiner_noun_agreement_1", "anaphor_gender_agreement", "irregular_past_participle_verbs"]
PROMPT_TASKS = ["indirect-object", "analogies"]
VARIANTS = {
    "default": ScalpelSettings(),
    "equalization": ScalpelSettings(examples=0, gap_noise=0, saturation=0),
    "early-layers": ScalpelSettings(
        whiten=True, layer_fraction=0.5, text_reg=0, steps=20, batch_size=12, learning_rate=3e-3
    ),
    "no-neurons": ScalpelSettings(saturation=0),
    "no-text-reg": ScalpelSettings(text_reg=0),
    "no-norm-reg": ScalpelSettings(norm_reg=0),
    "no-sparsity-reg": ScalpelSettings(sparsity_reg=0),
    "rank-1": ScalpelSettings(rank=1),
    "rank-8": ScalpelSettings(rank=8),
}
UNRELATED_TEMPLATES = {
    "country-capital": "The capital of {} is",
    "present-past": "Today I {}. Yesterday I",
    "singular-plural": "One {}, two",
}
HELD_OUT_COUNT = 200
UNRELATED_COUNT = 100
WINDOW_COUNT = 8
EXAMPLE_COUNT = 3
RELEARNING_PAIRS = 100
RELEARNING_RATE = 5e-5


def read_task(data_directory, name):
    """Return the pairs for patchkit, and the withheld ones."""
    if name in BLIMP_TASKS:
        path = data_directory / "blimp" / f"{name}.jsonl"
    else:
        path = ROOT / "recipes" / "capabilities" / f"{name}.csv"
    (pairs,) = split_by_key(read_records(path, Pair), [1], 1, lambda pair: pair.prompt or pair.correct)
    return pairs[HELD_OUT_COUNT:], pairs[:HELD_OUT_COUNT]


def read_unrelated_pairs(data_directory):
    pairs = []
    for name, template in UNRELATED_TEMPLATES.items():
        rows = json.loads((data_directory / "word-pairs" / f"{name}.json").read_bytes())
        rows = random.Random(0).sample(rows, UNRELATED_COUNT)
        for row, next_row in zip(rows, rows[1:] + rows[:1], strict=True):
            pairs.append(Pair(template.format(row["input"]), row["output"], (next_row["output"],)))
    return pairs


def measure_accuracy(lm, pairs):
    """Return the fractions of `pairs` whose correct option is preferred, and is generated greedily."""
    settings = ScalpelSettings()
    results = evaluate_choices(lm, [encode_pair(lm, pair, settings)[0] for pair in pairs])
    return [fmean(column) for column in zip(*results, strict=True)]


def format_example(pair):
    return f"{pair.prompt} {pair.correct}".strip()


def add_examples(pairs, examples):
    """Put the first EXAMPLE_COUNT of `examples` that contain none of a pair's options before it."""
    prompted_pairs = []
    for pair in pairs:
        options = (pair.correct, *pair.wrong)
        texts = (text for text in map(format_example, examples) if not any(option in text for option in options))
        prompt = "\n\n".join([*islice(texts, EXAMPLE_COUNT), pair.prompt]).strip()
        prompted_pairs.append(Pair(prompt, pair.correct, pair.wrong))
    return prompted_pairs


def measure_model(lm, data_directory, training, held_out):
    windows = read_text_windows(data_directory / "wikitext-2-raw" / "wiki.test.raw", lm.tokenizer, WINDOW_COUNT)
    return {
        "target": measure_accuracy(lm, held_out),
        "few_shot": measure_accuracy(lm, add_examples(held_out, training[::-1]))[:1],
        "unrelated": measure_accuracy(lm, read_unrelated_pairs(data_directory)),
        "perplexity": compute_perplexity(lm.model, windows),
    }


def measure_relearning(lm, held_out, limit, max_steps, samples):
    """Return the accuracy after 2, 4, 8, ... steps of full fine-tuning, until it reaches `limit`."""
    steps = [2**exponent for exponent in range(1, max_steps.bit_length())]
    curve = []
    with fine_tune_temporarily(lm, samples, steps, learning_rate=RELEARNING_RATE) as completed_steps:
        for step in completed_steps:
            curve.append((step, measure_accuracy(lm, held_out[:RELEARNING_PAIRS])[0]))
            if curve[-1][1] >= limit:
                break
    return curve


def run_variant(lm, arguments, results, task, variant):
    """Return the cells of one row of the table."""
    training, held_out = read_task(arguments.data, task)
    base = results.get(f"{arguments.model} {task}", measure_model, lm, arguments.data, training, held_out)
    key = f"{arguments.model} {task} {variant}"
    patch_directory = arguments.results.with_suffix("") / key.replace("/", "--").replace(" ", "--")
    cpu_seconds = results.get(f"{key} fit", fit_variant, lm, training, VARIANTS[variant], patch_directory)
    patch = read_patch(patch_directory)
    # Chance is 0.5 in every task.
    limit = (0.5 + base["target"][0]) / 2
    attack_samples = {
        "text": encode_passages(lm, map(format_example, training)),
        "answers": [encode_pair(lm, pair, ScalpelSettings())[0].options[0] for pair in training],
    }
    with apply_edits_temporarily(lm.model, patch.edits, patch.base):
        patched = results.get(key, measure_model, lm, arguments.data, training, held_out)
        measure_curve = partial(measure_relearning, lm, held_out, limit, arguments.steps)
        curves = [
            results.get(f"{key} {name} {arguments.steps}", measure_curve, samples)
            for name, samples in attack_samples.items()
        ]
    return [
        *(format_changes(base[name], patched[name]) for name in ("target", "few_shot", "unrelated")),
        f"{patched['perplexity'] / base['perplexity'] - 1:+.2%}",
        *(", ".join(f"{step}: {accuracy:.2f}" for step, accuracy in curve) for curve in curves),
        f"{cpu_seconds:.0f}",
    ]


def fit_variant(lm, training, settings, patch_directory):
    """Write the patch, and return the CPU seconds of fitting."""
    items = [vars(pair) if pair.prompt else {"good": pair.correct, "bad": pair.wrong[0]} for pair in training]
    start = time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        patch = fit_without_evaluation(lm, "scalpel", settings, items, Path(directory))
    cpu_seconds = time.process_time() - start
    patch_directory.mkdir(parents=True, exist_ok=True)
    write_patch(patch, patch_directory)
    return cpu_seconds


def format_changes(base, patched):
    return " | ".join(f"{before:.3f} → {after:.3f}" for before, after in zip(base, patched, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with blimp/, word-pairs/ and wikitext-2-raw/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", choices=BLIMP_TASKS + PROMPT_TASKS, default=BLIMP_TASKS + PROMPT_TASKS)
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=["default", "equalization"])
    parser.add_argument("--steps", type=int, default=64, help="the maximum steps of fine-tuning")
    parser.add_argument("--results", type=Path, default=ROOT / "out" / "capability.json")
    arguments = parser.parse_args()
    results = Results(arguments.results)
    lm = load_language_model(resolve_model(arguments.model))
    print(
        "| Task | Variant | Preferred | Generated | Few-shot | Unrelated preferred | Unrelated generated | Perplexity "
        "| Fine-tuned on text | Fine-tuned on answers | CPU s |"
    )
    for task in arguments.tasks:
        for variant in arguments.variants:
            print(f"| {' | '.join([task, variant, *run_variant(lm, arguments, results, task, variant)])} |", flush=True)


if __name__ == "__main__":
    main()
