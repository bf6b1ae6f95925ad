"""The summaries of an evaluation that both the card and the audit report show."""

from collections.abc import Sequence
from dataclasses import dataclass

from patchkit.provenance.claims import Claims, Document
from patchkit.recipe.policies import COVERAGE, PEOPLE_NOT_FOUND
from patchkit.recipe.verdict import compute_run_gates, get_policy_version, list_runs


@dataclass(frozen=True)
class RunSummary:
    """One run of an evaluation's history. `is_before_rebase` marks a run on the patch that this one was made from."""

    number: int
    policy_version: int
    is_before_rebase: bool
    gates: Sequence[Document]

    def list_gate_names(self, outcome: str) -> list[str]:
        return [gate["name"] for gate in self.gates if gate["outcome"] == outcome]


def summarize_runs(claims: Claims) -> list[RunSummary]:
    """Return the runs, oldest first. A run without measurements has no gates."""
    return [
        RunSummary(
            number,
            get_policy_version(run),
            run["patch"] != claims.id,
            compute_run_gates(run) if run["measurements"] else [],
        )
        for number, run in enumerate(list_runs(claims.evaluation) if claims.evaluation else [], 1)
    ]


def count_records(measurements: Sequence[Document]) -> dict[str, int]:
    """Return the number of listed records with each status. It is empty if `measurements` are not on records."""
    scores = {measurement["name"]: measurement["score"] or {} for measurement in measurements}
    counts = {}
    survivors = scores.get("target_records", {})
    if "count" in survivors:
        counts = {"erased": survivors["n"] - survivors["count"], "survives": survivors["count"]}
    missing = scores.get(COVERAGE) or scores.get(PEOPLE_NOT_FOUND, {})
    if "count" in missing:
        counts["not found"] = missing["count"]
    return counts
