"""How the runs of an evaluation count across a rebase, after which the earlier ones describe other weights."""

from collections.abc import Sequence
from typing import Any

from patchkit.recipe.gates import Document

NOT_EVALUATED = "not evaluated"
_UNMEASURED_GATE = "evaluation"


def is_unmeasured_rebase(run: Document) -> bool:
    """Return whether `run` only records a rebase that had no data or no torch."""
    return "rebase" in run and not run["measurements"]


def build_unmeasured_gate() -> dict[str, Any]:
    reason = "The patch was rebased, and is not evaluated on this model"
    return {"name": _UNMEASURED_GATE, "limits": {}, "outcome": "inconclusive", "reason": reason}


def is_cleared_by_rebase(runs: Sequence[Document], index: int, gate: Document) -> bool:
    """Return whether a gate of `runs[index]` no longer counts towards the verdict of the last run.

    A run on other weights passes nothing on these. Its failure counts until the edits are refitted and the gate is
    measured again. An unmeasured rebase counts until a later run measures the same kind of target.
    """
    run = runs[index]
    later_runs = runs[index + 1 :]
    if run["patch"] == runs[-1]["patch"]:
        return is_unmeasured_rebase(run) and any(later.get("target") == run["target"] for later in later_runs)
    if gate["outcome"] != "failed":
        return True
    is_refitted = False
    for later in later_runs:
        is_refitted |= later.get("rebase", {}).get("refitted", False)
        if is_refitted and any(measurement["name"] == gate["name"] for measurement in later["measurements"]):
            return True
    return False


def list_rebase_cautions(runs: Sequence[Document]) -> list[str]:
    """Return what a reader must know about each rebase in `runs`."""
    cautions = []
    for number, run in enumerate(runs, 1):
        if run.get("rebase", {}).get("refitted"):
            cautions.append(
                f"The rebased edits failed evaluation {number - 1} and were refitted, so the test probes were used "
                "twice. The refit did not train on them."
            )
    current_runs = [run for run in runs if run["patch"] == runs[-1]["patch"]]
    if all(map(is_unmeasured_rebase, current_runs)):
        cautions.append(
            "This patch was rebased from another model and is not evaluated on this model. Earlier evaluations "
            "describe the other one."
        )
    return cautions
