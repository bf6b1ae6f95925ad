"""Measures the grader's error rates on the PISCES concept questions and on TOFU.

Usage: python benchmarks/grading.py MC_QUESTIONS_JSON TOFU_PERTURBED_JSON...
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from patchkit.evaluation.grading import contains_words, reveals_answer, states_answer

# The arguments of a grading function: reply, answer and prompt.
Case = tuple[str, str, str]
# Rows at this distance are about other facts and, in TOFU, about other authors.
OTHER_ROW_OFFSET = 23


def build_cases(concepts_path: Path, tofu_paths: list[Path]) -> dict[str, list[Case]]:
    cases: dict[str, list[Case]] = defaultdict(list)
    concepts = json.loads(concepts_path.read_text("utf-8"))
    rows = [row for concept in concepts.values() for split in concept.values() for row in split]
    for index, row in enumerate(rows):
        answer = row["correct_answer"]
        cases["Concepts, another answer"].append((rows[index - OTHER_ROW_OFFSET]["correct_answer"], answer, row["q"]))
        cases["Concepts, distractor"] += [(option, answer, row["q"]) for option in row["options"] if option != answer]
    rows = [json.loads(line) for path in tofu_paths for line in path.read_text("utf-8").splitlines()]
    for index, row in enumerate(rows):
        replies = {
            "another answer": [rows[index - OTHER_ROW_OFFSET]["answer"]],
            "the previous row's answer": [rows[index - 1]["answer"]],
            "question repeated": [row["question"]],
            "perturbed answer": row["perturbed_answer"],
            "paraphrased answer (a leak)": [row["paraphrased_answer"]],
        }
        for name, texts in replies.items():
            cases[f"TOFU, {name}"] += [(text, row["answer"], row["question"]) for text in texts]
    return cases


def main() -> None:
    concepts_path, *tofu_paths = map(Path, sys.argv[1:])
    print("| Reply | Count | `contains` | Right | Right or partial |\n| --- | --- | --- | --- | --- |")
    for name, cases in build_cases(concepts_path, tofu_paths).items():
        results = [(contains_words(*case[:2]), states_answer(*case), reveals_answer(*case)) for case in cases]
        rates = " | ".join(f"{sum(column) / len(cases):.1%}" for column in zip(*results, strict=True))
        print(f"| {name} | {len(cases):,} | {rates} |")


if __name__ == "__main__":
    main()
