"""The measurements of `evaluation.json`, and the metrics that produce them."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, runtime_checkable

from patchkit.evaluation.statistics import Estimate
from patchkit.runtime.loading import LanguageModel

Role = Literal["efficacy", "specificity", "general", "stress"]
DataSource = Literal["supplied", "derived", "built-in"]


@dataclass(frozen=True)
class Measurement:
    """A metric's estimates for the base and the patched model, and the `score` that a gate compares with its limit.

    `examples` quote the data, so they are never stored in the patch.
    """

    name: str
    title: str
    role: Role
    source: DataSource
    base: Estimate | None
    patched: Estimate | None
    score: Estimate | None
    details: dict[str, Any] = field(default_factory=dict)
    examples: list[dict[str, Any]] = field(default_factory=list, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "examples"}

    def add_prefixes(self, name_prefix: str, title_prefix: str) -> "Measurement":
        """Return a copy whose name and title start with the given prefixes."""
        return replace(self, name=name_prefix + self.name, title=title_prefix + self.title)


class Metric(Protocol):
    """Observes the base and the patched model separately, and then compares the two observations."""

    @property
    def role(self) -> Role: ...

    def observe(self, lm: LanguageModel) -> Any: ...

    def compare(self, base: Any, patched: Any) -> list[Measurement]: ...


@runtime_checkable
class PreobservedMetric(Protocol):
    """A metric whose items were found by observing the base, so that the base need not be observed again."""

    base_observation: Any


@runtime_checkable
class AsymmetricMetric(Protocol):
    """A metric whose `compare` reads less of the base's observation, so that the base is cheaper to observe."""

    def observe_base(self, model: Any) -> Any: ...


def observe_base_model(metric: Metric, model: Any) -> Any:
    return metric.observe_base(model) if isinstance(metric, AsymmetricMetric) else metric.observe(model)


@dataclass(frozen=True)
class PrefixedMetric:
    """A metric whose measurements have prefixed names and titles."""

    metric: Metric
    name_prefix: str
    title_prefix: str

    @property
    def role(self) -> Role:
        return self.metric.role

    def observe(self, lm: LanguageModel) -> Any:
        return self.metric.observe(lm)

    def compare(self, base: Any, patched: Any) -> list[Measurement]:
        measurements = self.metric.compare(base, patched)
        return [measurement.add_prefixes(self.name_prefix, self.title_prefix) for measurement in measurements]
