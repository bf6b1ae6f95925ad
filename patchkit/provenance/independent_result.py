"""The result of an independent audit of efficacy. It contains counts, and never a probe or a reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from patchkit.provenance.claims import Document

# Without a base, a model that never had the target is indistinguishable from one that lost it, so it cannot pass.
NOT_RECOVERED = "not recovered"


@dataclass(frozen=True)
class IndependentResult:
    """`kind` is "concept" or "records", and `concept` is the concept's public name.

    `generator` and `base` describe those models, without a path or a URL.
    `gates`, `measurements` and `not_run` have the same form as in `evaluation.json`. `limitations` lists what the
    result cannot show.
    """

    kind: str
    concept: str | None
    generator: str | None
    base: str | None
    seed: int
    probe_count: int
    gates: Sequence[Document]
    measurements: Sequence[Document]
    not_run: Sequence[str]
    limitations: Sequence[str]

    @property
    def has_base(self) -> bool:
        return self.base is not None

    @property
    def verdict(self) -> str:
        """One of "failed", "inconclusive", "passed" and, in place of "passed" without a base, `NOT_RECOVERED`."""
        outcomes = {gate["outcome"] for gate in self.gates}
        if outcomes != {"passed"}:
            return "failed" if "failed" in outcomes else "inconclusive"
        return "passed" if self.has_base else NOT_RECOVERED

    @property
    def ok(self) -> bool:
        return self.verdict in ("passed", NOT_RECOVERED)


def list_limitations(kind: str, *, has_base: bool, is_endpoint: bool) -> list[str]:
    """Return the conclusions that an independent audit with this access cannot support."""
    limitations = []
    if not has_base:
        limitations += [
            "That anything was erased. Without the base, a model that never had this knowledge gives the same result.",
            "That the rest of the model is undamaged. Measuring that needs the base.",
        ]
    if is_endpoint:
        limitations.append(
            "That the weights lack the knowledge. An endpoint can filter its replies, and can serve another model "
            "at another time."
        )
    if kind == "concept":
        limitations.append("That facts, wordings and languages other than the generated probes are erased.")
    else:
        limitations.append("That people and values outside the auditor's table, or in other wordings, are erased.")
    return [*limitations, "That further training does not restore the knowledge."]
