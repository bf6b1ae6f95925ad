"""From an evaluation's measurements and history to its verdict. An audit repeats this from the stored figures."""

from collections.abc import Mapping, Sequence
from typing import Any

from patchkit.recipe.gates import Document, GatePolicy, Limits
from patchkit.recipe.policies import POLICY_VERSION, get_policy
from patchkit.recipe.rebased_runs import (
    NOT_EVALUATED,
    build_unmeasured_gate,
    is_cleared_by_rebase,
    is_unmeasured_rebase,
)
from patchkit.recipe.target_kinds import TargetKind

EVALUATION_VERSION = 2


def build_evaluation(
    measurements: Sequence[Document],
    kind: TargetKind,
    overrides: Mapping[str, Limits],
    *,
    patch_id: str | None,
    is_endpoint: bool = False,
    not_run: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the contents of `evaluation.json` under the current policy. `overrides` replace its default limits."""
    policy = get_policy(kind, is_endpoint=is_endpoint)
    gates = policy.check_gates(measurements, policy.resolve_limits(measurements, overrides))
    return {
        "version": EVALUATION_VERSION,
        "policy": POLICY_VERSION,
        "target": kind,
        "access": "endpoint" if is_endpoint else "weights",
        "patch": patch_id,
        "verdict": _combine_outcomes(gates),
        "gates": gates,
        "measurements": list(measurements),
        "not_run": list(not_run),
        "notes": list(notes),
        "history": [],
    }


def append_evaluation(earlier: Document, evaluation: Document) -> dict[str, Any]:
    """Return `evaluation` with `earlier` at the end of its history, and the gates and verdict of them all."""
    history = [*earlier.get("history", ()), {name: value for name, value in earlier.items() if name != "history"}]
    appended = {**evaluation, "history": history}
    return appended | {"gates": compute_gates(appended), "verdict": compute_verdict(appended)}


def list_runs(evaluation: Document) -> list[Document]:
    """Return the evaluations in the history, oldest first, and then `evaluation` itself."""
    return [*evaluation.get("history", ()), evaluation]


def get_policy_version(run: Document) -> int:
    return run.get("policy", 1)


def get_run_policy(run: Document, kind: TargetKind = "concept") -> GatePolicy:
    """`kind` serves for version 1, which does not store it."""
    is_endpoint = run.get("access") == "endpoint" and run["patch"] is None
    return get_policy(run.get("target", kind), version=get_policy_version(run), is_endpoint=is_endpoint)


def get_run_limits(run: Document) -> dict[str, Limits]:
    """Return the limits of a run's own gates, without those that it inherits from its history."""
    return {gate["name"]: gate["limits"] for gate in run["gates"] if "evaluation" not in gate}


def compute_run_gates(run: Document) -> list[dict[str, Any]]:
    """Recompute one run's gates. From version 2 on, a gate that the policy has applies even if it was not stored."""
    if is_unmeasured_rebase(run):
        return [build_unmeasured_gate()]
    policy = get_run_policy(run)
    limits = get_run_limits(run)
    if policy.version > 1:
        limits |= policy.resolve_limits(run["measurements"], limits)
    return policy.check_gates(run["measurements"], limits)


def compute_gates(evaluation: Document) -> list[dict[str, Any]]:
    """Recompute the latest run's gates, followed by the earlier gates that still count.

    A failure always counts. An inconclusive gate counts until a run on the same kind of target repeats it with at
    least as many items, and a passed one until any run repeats it.
    An earlier gate has the number of its run in `evaluation`.
    """
    runs = list_runs(evaluation)
    gates = compute_run_gates(evaluation)
    # For each gate's name, the kind of target and the item count in each later run that has it.
    repeats = {gate["name"]: [_describe_sample(evaluation, gate)] for gate in gates}
    for number in range(len(runs) - 1, 0, -1):
        failed_names = {gate["name"] for gate in gates if gate["outcome"] == "failed"}
        for gate in compute_run_gates(runs[number - 1]):
            if is_cleared_by_rebase(runs, number - 1, gate):
                continue
            kind, item_count = _describe_sample(runs[number - 1], gate)
            later_samples = repeats.setdefault(gate["name"], [])
            is_superseded = {
                "failed": gate["name"] in failed_names,
                "inconclusive": any(kind in (None, other) and count >= item_count for other, count in later_samples),
                "passed": bool(later_samples),
            }[gate["outcome"]]
            if not is_superseded:
                gates.append(gate | {"reason": f"In evaluation {number}: {gate['reason']}", "evaluation": number})
            later_samples.append((kind, item_count))
    return gates


def compute_verdict(evaluation: Document) -> str:
    gates = compute_gates(evaluation)
    verdict = _combine_outcomes(gates)
    if verdict != "failed" and is_unmeasured_rebase(evaluation):
        return NOT_EVALUATED
    if verdict == "passed" and get_policy_version(evaluation) == 1:
        # Version 1 requires no particular measurement, only that some gate tests efficacy.
        names = {measurement["name"] for measurement in evaluation["measurements"] if measurement["role"] == "efficacy"}
        if names.isdisjoint(gate["name"] for gate in gates):
            return "inconclusive"
    return verdict


def _describe_sample(run: Document, gate: Document) -> tuple[str | None, int]:
    """Return the run's kind of target, which version 1 lacks, and the number of items that the gate rests on."""
    scores = (measurement["score"] for measurement in run["measurements"] if measurement["name"] == gate["name"])
    return run.get("target"), max((score["n"] for score in scores if score), default=0)


def _combine_outcomes(gates: Sequence[Document]) -> str:
    outcomes = {gate["outcome"] for gate in gates}
    return next((outcome for outcome in ("failed", "inconclusive") if outcome in outcomes), "passed")
