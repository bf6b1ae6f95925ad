"""Multiple choice beside lm-eval: whether the predictions agree item by item, and each one's CPU time, in fp32.

    python benchmarks/choices.py --mmlu MMLU_DIRECTORY --arc ARC-Easy-Dev.jsonl

lm-eval builds its prompts from its own task definitions, pointed at the same items. Only its scoring is timed.
"""

import argparse
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import lm_eval
import numpy as np
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.multiple_choice import read_multiple_choice
from patchkit.evaluation.metrics.multiple_choice import predict_options
from patchkit.runtime.loading import load_language_model

TASK_DIRECTORY = Path(lm_eval.__file__).parent / "tasks"


class TimedHarnessModel(HFLM):
    seconds = 0.0

    def loglikelihood(self, requests, **options):
        start = time.process_time()
        results = super().loglikelihood(requests, disable_tqdm=True)
        self.seconds += time.process_time() - start
        return results


def format_hub_row(item):
    if item.lettered:
        return {"question": item.question, "choices": item.options, "answer": item.correct}
    labels = list("ABCDE"[: len(item.options)])
    choices = {"text": item.options, "label": labels}
    return {"question": item.question, "choices": choices, "answerKey": labels[item.correct]}


def write_tasks(items, directory):
    """Write lm-eval's task definition for each subject, with only the data path changed. Return the task names."""
    names = []
    for subject in dict.fromkeys(item.subject for item in items):
        name = f"local_{subject or 'arc'}"
        names.append(name)
        data = directory / f"{name}.jsonl"
        data.write_text("\n".join(json.dumps(format_hub_row(item)) for item in items if item.subject == subject))
        config = {
            "include": str(TASK_DIRECTORY / (f"mmlu/default/mmlu_{subject}.yaml" if subject else "arc/arc_easy.yaml")),
            "task": name,
            "tag": [],
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": dict.fromkeys(("train", "validation", "dev", "test"), str(data))},
        }
        (directory / f"{name}.yaml").write_text(json.dumps(config))
    return names


def compare_scoring(lm, harness_model, items, batch_sizes):
    start = time.process_time()
    predictions = predict_options(lm, items)
    patchkit_seconds = time.process_time() - start
    seconds = {}
    with TemporaryDirectory() as directory:
        names = write_tasks(items, Path(directory))
        manager = TaskManager(include_path=directory, include_defaults=False)
        for batch_size in batch_sizes:
            harness_model.batch_size_per_gpu = batch_size
            harness_model.seconds = 0.0
            results = lm_eval.simple_evaluate(harness_model, tasks=names, task_manager=manager, bootstrap_iters=0)
            seconds[batch_size] = round(harness_model.seconds, 2)
    samples = [
        sample for name in names for sample in sorted(results["samples"][name], key=lambda sample: sample["doc_id"])
    ]
    rows = [([score for score, _ in sample["filtered_resps"]], sample) for sample in samples]
    pairs = list(zip(predictions, items, rows, strict=True))
    return {
        "items": len(items),
        "same_prediction": sum(prediction.best == int(np.argmax(scores)) for prediction, _, (scores, _) in pairs),
        "same_acc_norm": sum(
            (prediction.best_normalized == item.correct) == bool(sample.get("acc_norm", sample["acc"]))
            for prediction, item, (_, sample) in pairs
        ),
        "largest_difference": max(
            np.abs(np.subtract(prediction.scores, scores)).max() for prediction, _, (scores, _) in pairs
        ),
        "patchkit_seconds": round(patchkit_seconds, 2),
        "lm_eval_seconds_by_batch_size": seconds,
        "speed_up": round(min(seconds.values()) / patchkit_seconds, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mmlu", type=Path, help="The directory of SUBJECT_test.csv files")
    parser.add_argument("--arc", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--subjects", type=int, default=6, help="How many of MMLU's subjects, evenly spaced")
    parser.add_argument("--items", type=int, default=60, help="How many of ARC's first items")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16])
    arguments = parser.parse_args()

    item_sets = {}
    if arguments.mmlu:
        files = sorted(arguments.mmlu.glob("*_test.csv"))
        selected_files = files[:: max(1, len(files) // arguments.subjects)][: arguments.subjects]
        item_sets["MMLU"] = [item for file in selected_files for item in read_multiple_choice(file)]
    if arguments.arc:
        item_sets["ARC"] = read_multiple_choice(arguments.arc)[: arguments.items]
    checkpoint = resolve_model(arguments.model)
    lm = load_language_model(checkpoint, device="cpu", dtype="float32")
    harness_model = TimedHarnessModel(str(checkpoint.directory), device="cpu", dtype="float32")
    for name, items in item_sets.items():
        # Both read their weights from disk once before they are timed.
        predict_options(lm, items[:1])
        harness_model.model(lm.tokenizer("Warm up", return_tensors="pt").input_ids.to(lm.device))
        print(
            name,
            json.dumps(compare_scoring(lm, harness_model, items, arguments.batch_sizes), default=float),
            flush=True,
        )


if __name__ == "__main__":
    main()
