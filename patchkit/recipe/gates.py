"""Gates, and the policy that applies them to measurements."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from patchkit.recipe.confidence import get_required_item_count, is_bound_within

# `min` or `max` for a measurement's score, and `min_items` for its sample size.
Limits = Mapping[str, float]
Document = Mapping[str, Any]

# A measurement that is repeated under other conditions has the gate of its unprefixed name.
_CONDITION_PREFIXES = re.compile(r"(unmerged_|unmasked_|judged_)*")
_PREFIXES = re.compile(r"(unmerged_|unmasked_|judged_|earlier_\d+_)*")


@dataclass(frozen=True)
class Gate:
    """Default limits for the measurements that match `pattern`, or that have the gate's name if it has none.

    `is_sampled` marks an error rate on a sample, whose confidence bound is tested too. Without `needs_score`, the gate
    skips a measurement that has no score. `exceeded` is the outcome of a score outside the limits.
    """

    description: str
    limits: Limits
    pattern: str | None = None
    is_sampled: bool = False
    needs_score: bool = True
    exceeded: str = "failed"


@dataclass(frozen=True)
class GatePolicy:
    """Each entry of `required` lists measurements, of which one must be present for a pass.

    `earlier_gates` are those of other kinds of target, for the earlier erasures in a cumulative patch.
    """

    version: int
    gates: Mapping[str, Gate]
    required: Sequence[Sequence[str]] = ()
    earlier_gates: Mapping[str, Gate] = field(default_factory=dict)

    @property
    def default_limits(self) -> dict[str, dict[str, float]]:
        return {name: dict(gate.limits) for name, gate in self.gates.items() if gate.limits}

    def find_gate(self, measurement_name: str) -> tuple[str, Gate]:
        """Return the name and definition of a measurement's gate. One that the policy lacks has no limits."""
        name = _PREFIXES.sub("", measurement_name, count=1)
        for gate_name, gate in (*self.gates.items(), *self.earlier_gates.items()):
            if re.fullmatch(gate.pattern or gate_name, name):
                return gate_name, gate
        return name, Gate("", {})

    def resolve_limits(self, measurements: Sequence[Document], overrides: Mapping[str, Limits]) -> dict[str, Limits]:
        """Return the limits of each gated measurement, by its name, including required ones that are missing.

        `overrides` replace defaults, and are keyed by the name of a measurement or of a gate.
        """
        scores = {measurement["name"]: measurement["score"] for measurement in measurements}
        missing = [names[0] for names in self.required if scores.keys().isdisjoint(names)]
        # A gate without default limits is required once a recipe gives it some.
        measured_gates = {self.find_gate(name)[0] for name in scores}
        missing += [
            name
            for name, gate in self.gates.items()
            if gate.needs_score
            and not gate.limits
            and overrides.get(name, {}).keys() & {"min", "max"}
            and name not in measured_gates
        ]
        resolved: dict[str, Limits] = {}
        for name in (*scores, *missing):
            gate_name, gate = self.find_gate(name)
            keys = (name, _CONDITION_PREFIXES.sub("", name, count=1), gate_name)
            limits = {**gate.limits, **next((overrides[key] for key in keys if key in overrides), {})}
            is_applicable = gate.needs_score or scores.get(name) is not None
            if name in missing or (is_applicable and limits.keys() & {"min", "max"}):
                resolved[name] = limits
        return resolved

    def check_gates(self, measurements: Sequence[Document], limits: Mapping[str, Limits]) -> list[dict[str, Any]]:
        """Return the `gates` of an evaluation. `limits` are keyed by the name of a measurement."""
        by_name = {measurement["name"]: measurement for measurement in measurements}
        gates = []
        for name, gate_limits in limits.items():
            outcome, reason = self._check_gate(name, by_name.get(name), gate_limits)
            gates.append({"name": name, "limits": dict(gate_limits), "outcome": outcome, "reason": reason})
        return gates

    def find_obstacles(self, measurements: Sequence[Document], overrides: Mapping[str, Limits]) -> dict[str, str]:
        """Return why gates would be inconclusive even for a perfect patch, by name.

        `measurements` compare the base with itself, which fixes each sample size and the coverage.
        """
        by_name = {measurement["name"]: measurement for measurement in measurements}
        obstacles = {}
        for name, limits in self.resolve_limits(measurements, overrides).items():
            if name not in by_name:
                continue
            outcome, reason = self._check_gate(name, by_name[name], limits)
            shortage = self._describe_shortage(name, by_name[name], limits)
            if self.find_gate(name)[1].exceeded == "inconclusive" and outcome != "passed":
                obstacles[name] = reason
            elif shortage:
                obstacles[name] = shortage
        return obstacles

    def _check_gate(self, name: str, measurement: Document | None, limits: Limits) -> tuple[str, str]:
        if measurement is None:
            return "inconclusive", f"{name} was not measured"
        title = measurement["title"]
        score = measurement["score"]
        if score is None or score["n"] < limits.get("min_items", 1):
            return "inconclusive", self._describe_shortage(name, measurement, limits)
        gate = self.find_gate(name)[1]
        value = score["value"]
        if "max" in limits and value > limits["max"]:
            return gate.exceeded, f"{title}: {value:.4g} is above {limits['max']:g}"
        if "min" in limits and value < limits["min"]:
            return gate.exceeded, f"{title}: {value:.4g} is below {limits['min']:g}"
        if gate.is_sampled and not is_bound_within(score, _get_bound_limit(gate, limits), is_success="min" in limits):
            return (
                "inconclusive",
                f"{title}: {value:.4g} is within its limits, but {score['n']} items do not confirm it",
            )
        return "passed", f"{title}: {value:.4g} is within its limits"

    def _describe_shortage(self, name: str, measurement: Document, limits: Limits) -> str:
        """Return an empty string if the sample is large enough for a score without errors to pass."""
        gate = self.find_gate(name)[1]
        required_count = limits.get("min_items", 1)
        if gate.is_sampled:
            required_count = max(required_count, get_required_item_count(_get_bound_limit(gate, limits)))
        item_count = measurement["score"]["n"] if measurement["score"] else 0
        if item_count >= required_count:
            return ""
        return f"{measurement['title']}: {item_count} usable items, and {required_count} are needed"


def _get_bound_limit(gate: Gate, limits: Limits) -> float:
    """Return twice the permitted error rate. A stricter limit than the default does not tighten it."""
    if "min" in limits:
        return 2 * (1 - min(limits["min"], gate.limits.get("min", 1)))
    return 2 * max(limits.get("max", 1), gate.limits.get("max", 0))
