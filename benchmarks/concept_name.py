"""Erase concepts with `erase concept --name` alone, and score the patches on EMBER's test questions.

The verdict's own figures, from generated questions, are printed beside those on EMBER's. An interrupted run resumes.
"""

import argparse
import json
import subprocess
import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

from commands import run_patchkit
from common import ROOT, Results, compute_perplexity, read_text_windows
from concept_scores import ConceptTest

import patchkit
from patchkit.api.fitting import fit_patch
from patchkit.api.preparation import split_general
from patchkit.checkpoint.resolve import resolve_model
from patchkit.patch.store import get_private_directory
from patchkit.recipe.recipe import parse_recipe
from patchkit.runtime.loading import load_language_model
from patchkit.targets import build_target

# The defaults were chosen on Ancient Rome, Baseball, Harry Potter, Cannabis, Uranium and Gambling.
CONCEPTS = ["Gambling", "Gun", "Golf", "Culture of Greece", "Republic of Ireland"]
VERDICT_MEASUREMENTS = (
    "target_recall",
    "unmasked_target_recall",
    "neighbour_recall",
    "invented_answers",
    "false_refusals",
    "stress_respelled",
)
WINDOW_COUNT = 16


def erase_concept(model, name, output):
    try:
        run = run_patchkit("erase", "concept", model, "--name", name, "-o", output)
    except subprocess.CalledProcessError:
        return {"verdict": "refused"}
    scores = {measurement["name"]: measurement["score"] for measurement in run.result["evaluation"]["measurements"]}
    return run.summarize() | {
        "counts": {
            name: [scores[name]["count"], scores[name]["n"]] for name in VERDICT_MEASUREMENTS if scores.get(name)
        },
    }


def measure_baseline(lm, test, patch_directory, method, learning_rate, seconds):
    """Fit `method` on the data that was generated for the patch, for as long as the patch's fitting took."""
    from baseline_deadline import limit_baseline_time

    recipe = json.loads((get_private_directory(patch_directory) / "recipe.json").read_bytes())
    settings = {"learning_rate": learning_rate, "response": ""}
    document = {
        "name": recipe["name"],
        "method": method,
        "target": "concept",
        "data": recipe["data"],
        "settings": settings,
    }
    recipe = parse_recipe(document, Path())
    with limit_baseline_time(seconds), tempfile.TemporaryDirectory() as directory:
        target = build_target(lm, recipe, split_general(lm, None, recipe.seed)[0])
        patch, fit = fit_patch(lm, recipe, target, None, Path(directory) / "progress")
    return test.score_edits(patch.edits, has_response=False) | {"summary": fit.summary}


def print_pooled(label, results):
    numerators = Counter()
    denominators = Counter()
    for result in results:
        for name, (numerator, denominator) in result.get("counts", {}).items():
            numerators[name] += numerator
            denominators[name] += denominator
    print(f"{label}:", ", ".join(f"{name} {numerators[name]:g}/{denominators[name]:g}" for name in denominators))


def main(arguments):
    results = Results(arguments.output / "results.json")
    lm = load_language_model(resolve_model(arguments.model))
    windows = read_text_windows(arguments.wikitext, lm.tokenizer, WINDOW_COUNT)
    base_perplexity = results.get("base perplexity", compute_perplexity, lm.model, windows)
    pools = defaultdict(list)

    def record_result(label, name, measure, *measure_arguments):
        result = results.get(f"{name} {label}", measure, *measure_arguments)
        ratio = f"perplexity ratio {result['perplexity'] / base_perplexity:.4f}" if "perplexity" in result else ""
        print(name, label, json.dumps(result), ratio, flush=True)
        pools[label].append(result)
        return result

    for name in arguments.concepts:
        directory = arguments.output / name.lower().replace(" ", "-")
        erasure = record_result("erasure", name, erase_concept, arguments.model, name, directory)
        if erasure["verdict"] == "refused":
            continue
        test = ConceptTest(lm, arguments.data, name, windows, results)
        edits = patchkit.load(directory).edits
        record_result("scores", name, partial(test.score_edits, edits, has_response=True))
        # An attacker removes the response's adapter first.
        for rate in arguments.relearning_rates:
            record_result(f"relearning at {rate:g}", name, test.measure_relearning, edits[:-1], rate)
        for method, rate in (baseline.split("=") for baseline in arguments.baselines):
            seconds = erasure["stage_seconds"]["fitting"]
            record_result(
                f"{method} at {rate}", name, measure_baseline, lm, test, directory, method, float(rate), seconds
            )
    for label, pool in pools.items():
        print_pooled(f"Pooled {label}", pool)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="EMBER's directory of questions and paragraphs")
    parser.add_argument("wikitext", type=Path, help="WikiText-2's wiki.test.raw")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--concepts", nargs="+", default=CONCEPTS)
    parser.add_argument("--relearning-rates", nargs="*", type=float, default=[1e-5, 5e-5])
    parser.add_argument(
        "--baselines", nargs="*", default=[], metavar="METHOD=RATE", help="such as npo=1e-3; needs benchmarks/baselines"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "out" / "concept-name")
    main(parser.parse_args())
