"""Any task of EleutherAI's lm-evaluation-harness, run on the loaded model."""

import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from statistics import fmean
from typing import Any

from patchkit.errors import InvalidInput, format_truncated_list, require_extra
from patchkit.evaluation.measurement import Measurement, Role
from patchkit.evaluation.statistics import Estimate, estimate_mean, estimate_proportion
from patchkit.runtime.loading import LanguageModel

with require_extra("benchmarks"):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

BOOTSTRAP_ITERATIONS = 1000
CPU_BATCH_SIZE = 1
# An estimate, and each item's value if the estimate is their mean.
TaskResult = tuple[Estimate | None, list[float] | None]


class LmEvalMetric:
    """`names` are lm-eval's tasks, groups or tags, or YAML files that define tasks.

    A name does not pin its data, so these results are never cached.
    """

    role: Role = "general"

    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        self._names = list(names)
        self._limit = limit
        registered_names = [name for name in names if not Path(name).is_file()]
        self._manager = TaskManager(include_defaults=bool(registered_names))
        unknown = [name for name in registered_names if name not in self._manager.all_tasks]
        if unknown:
            raise InvalidInput(
                f"lm-eval has no task {format_truncated_list(unknown)}. `lm-eval ls tasks` lists those that it has."
            )

    def observe(self, lm: LanguageModel) -> dict[str, TaskResult]:
        # lm-eval gives the tokenizer a padding token.
        tokenizer = deepcopy(lm.tokenizer)
        # lm-eval's automatic batch size grows until an allocation fails, which on a CPU kills the process instead.
        batch_size = CPU_BATCH_SIZE if lm.device.type == "cpu" else "auto"
        model = HFLM(lm.model, tokenizer=tokenizer, batch_size=batch_size)
        try:
            with redirect_stdout(sys.stderr):
                output = simple_evaluate(
                    model,
                    tasks=self._names,
                    task_manager=self._manager,
                    limit=self._limit,
                    bootstrap_iters=BOOTSTRAP_ITERATIONS,
                )
        except Exception as error:  # A task runs its own code and downloads its own data, so it can raise anything.
            reason = str(error).strip().partition("\n")[0]
            raise InvalidInput(f"lm-eval could not run the tasks: {type(error).__name__}: {reason}") from error
        return dict(_iterate_results(output))

    def compare(self, base: dict[str, TaskResult], patched: dict[str, TaskResult]) -> list[Measurement]:
        measurements = []
        for label, (base_estimate, base_values) in base.items():
            if label not in patched:
                continue
            patched_estimate, patched_values = patched[label]
            change = None
            if base_values and patched_values:
                pairs = zip(base_values, patched_values, strict=True)
                change = estimate_mean([after - before for before, after in pairs])
            name = "lm_eval_" + re.sub("[^a-z0-9]+", "_", label.lower())
            title = f"lm-eval {label}, patched minus base"
            measurements.append(
                Measurement(name, title, self.role, "supplied", base_estimate, patched_estimate, change)
            )
        return measurements


def _iterate_results(output: Mapping[str, Any]) -> Iterator[tuple[str, TaskResult]]:
    def list_samples(task: str) -> list[dict[str, Any]]:
        if task in output["samples"]:
            return sorted(output["samples"][task], key=lambda sample: sample["doc_id"])
        return [sample for subtask in output["group_subtasks"].get(task, ()) for sample in list_samples(subtask)]

    for task, metrics in output["results"].items():
        for key, value in metrics.items():
            metric, _, filter_name = key.partition(",")
            if not filter_name or metric.endswith("_stderr") or not (_is_number(value) and math.isfinite(value)):
                continue
            items = [sample.get(metric) for sample in list_samples(task) if sample["filter"] == filter_name]
            title = f"{task} {metric}" if filter_name == "none" else f"{task} {metric} {filter_name}"
            yield title, _build_result(float(value), metrics.get(f"{metric}_stderr,{filter_name}"), items)


def _build_result(value: float, standard_error: Any, items: list[Any]) -> TaskResult:
    if items and all(map(_is_number, items)) and math.isclose(fmean(items), value, abs_tol=1e-9):
        values = [float(item) for item in items]
        if set(values) <= {0, 1}:
            return estimate_proportion([item == 1 for item in values]), values
        return estimate_mean(values), values
    estimate = Estimate(value=value, n=len(items))
    if _is_number(standard_error) and math.isfinite(standard_error):
        estimate["interval"] = [value - 1.96 * standard_error, value + 1.96 * standard_error]
    return estimate, None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
