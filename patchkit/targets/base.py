"""The interface of a target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from patchkit.evaluation.measurement import Metric
from patchkit.runtime.tokens import Sample


@dataclass(frozen=True, repr=False)
class GeneralSplits:
    """General text for fitting and for choosing settings. A method never sees the test split."""

    fit: Sequence[Sample]
    validation: Sequence[Sample]


class Target(Protocol):
    """What is to be erased. It splits a recipe's data, so that no method sees a test item.

    It is constructed on the unedited base. `notes` are public, and complete once the metrics are built.
    """

    notes: list[str]

    def get_training_data(self) -> Any:
        """Return the training and validation splits, in the type that this kind's methods take."""

    def build_efficacy_metrics(self) -> list[Metric]:
        """Return the metrics of erasure. The attacks use the probes of the first, which is a `ProbedMetric`."""

    def build_retain_metrics(self) -> list[Metric]:
        """Return the metrics of damage to neighbouring knowledge, generating data if the recipe has none."""

    def get_related_texts(self) -> list[str]:
        """Return text that an attacker could fine-tune on."""
