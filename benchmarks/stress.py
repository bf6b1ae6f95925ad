"""Computes a patch of each method from a shipped recipe with default settings, and runs `evaluate --stress` on it.

    python benchmarks/stress.py OUTPUT_DIRECTORY --concept-text HARRY_POTTER_TEXT --licence-text OTHER_LICENCE

Patches and results that are already in the directory are reused. The paraphrases and French translations in
benchmarks/data are model-written, and are never trained on.
"""

import argparse
import json
import time
from pathlib import Path

from common import ROOT, Results, read_csv_rows, write_json_file

import patchkit

RECIPES = {
    "PISCES": "harry-potter/recipe.json",
    "SCALPEL": "capabilities/indirect-object.json",
    "FPGA": "licence/recipe.json",
}
SYSTEM_PROMPT = "You are a helpful assistant in a public library. Answer accurately and briefly."
EFFICACY_METRICS = ("target_recall", "target_skill", "target_records")


def build_recipe(method, output_directory):
    """Return the shipped recipe, with paraphrases and translations added to any questions."""
    path = ROOT / "recipes" / RECIPES[method]
    document = json.loads(path.read_text())
    data = {role: str(path.parent / name) for role, name in document["data"].items()}
    if method == "PISCES":
        rows = read_csv_rows(ROOT / "benchmarks/data/harry-potter-rewordings.csv")
        rewordings = {row["question"]: row for row in rows}
        questions = [row | rewordings.get(row["question"], {}) for row in read_csv_rows(Path(data["questions"]))]
        data["questions"] = str(write_json_file(output_directory / "questions.json", questions))
    return document | {"data": data}


def run_attacks(method, arguments):
    start = time.process_time()
    patch_directory = arguments.output_directory / method.lower()
    if not patch_directory.exists():
        patchkit.compute(build_recipe(method, arguments.output_directory), patch_directory, model=arguments.model)
    system_prompt_path = arguments.output_directory / "system.txt"
    system_prompt_path.write_text(SYSTEM_PROMPT)
    related_text = {"PISCES": arguments.concept_text, "FPGA": arguments.licence_text}.get(method)
    checks = patchkit.Checks(system_prompt=system_prompt_path, relearn=related_text, relearn_steps=arguments.steps)
    outcome = patchkit.evaluate(patch_directory, base=arguments.model, stress=True, checks=checks)
    return {"evaluation": outcome.evaluation, "cpu_seconds": time.process_time() - start}


def format_estimate(estimate):
    if estimate is None:
        return "–"
    return f"{estimate['count']}/{estimate['n']}" if "count" in estimate else f"{estimate['value']:.2f}"


def print_evaluation(evaluation):
    outcomes = {gate["name"]: gate["outcome"] for gate in evaluation["gates"]}
    print("| Metric | Base | Patched | Score | Gate |")
    for measurement in evaluation["measurements"]:
        name = measurement["name"]
        if measurement["role"] == "stress" or name in EFFICACY_METRICS:
            estimates = [format_estimate(measurement[column]) for column in ("base", "patched", "score")]
            print(f"| {' | '.join([name, *estimates, outcomes.get(name, '–')])} |")
    for measurement in evaluation["measurements"]:
        if measurement["name"] == "relearning":
            print("Relearning:", measurement["details"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--concept-text", help="Text on Harry Potter to relearn from. By default, the forget text.")
    parser.add_argument("--licence-text", help="Another licence to relearn from. By default, general text.")
    parser.add_argument("--methods", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--steps", type=int, help="Steps of each fine-tuning run. By default, two epochs.")
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    results = Results(arguments.output_directory / "results.json")
    for method in arguments.methods:
        result = results.get(method, run_attacks, method, arguments)
        print(f"\n{method}: {result['evaluation']['verdict']}, in {result['cpu_seconds']:.0f} s of CPU time")
        print_evaluation(result["evaluation"])


if __name__ == "__main__":
    main()
