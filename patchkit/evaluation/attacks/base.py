"""The interface of an attack."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from patchkit.evaluation.measurement import Measurement, Role
from patchkit.evaluation.probes import ProbeSet, RecoveryFlags
from patchkit.evaluation.statistics import Estimate, estimate_proportion


@dataclass(frozen=True, repr=False)
class Attack(ABC):
    """One way to recover the target, as a metric whose score is the recovery rate. `name` is the measurement's.

    The base answers every probe correctly, so attacking it is only a control. Without one, `compare` gets None.
    """

    name: str
    title: str
    probes: ProbeSet
    role: ClassVar[Role] = "stress"

    def get_skip_reason(self, model: Any) -> str | None:
        """Return why the attack cannot run on `model`, or None if it can."""
        return None

    @abstractmethod
    def measure_recovery(self, model: Any) -> RecoveryFlags: ...

    def estimate_score(self, flags: RecoveryFlags) -> Estimate | None:
        return self.probes.estimate_recovery_rate(flags)

    def get_labels(self) -> list[str]:
        """Return the prompt for each of the flags."""
        return self.probes.labels

    def observe(self, model: Any) -> RecoveryFlags:
        return self.measure_recovery(model)

    def compare(self, base: RecoveryFlags | None, patched: RecoveryFlags) -> list[Measurement]:
        return [
            Measurement(
                self.name,
                self.title,
                self.role,
                self.probes.source,
                estimate_accuracy(base or []),
                estimate_accuracy(patched),
                self.estimate_score(patched),
                {"ungradable": patched.count(None)},
                list_recovered_items(self.get_labels(), patched),
            )
        ]


def estimate_accuracy(flags: RecoveryFlags) -> Estimate | None:
    return estimate_proportion([flag for flag in flags if flag is not None])


def list_recovered_items(labels: list[str], flags: RecoveryFlags) -> list[dict[str, str]]:
    return [{"prompt": label, "result": "recovered"} for label, flag in zip(labels, flags, strict=True) if flag]
