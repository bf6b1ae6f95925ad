"""Sampling, which reveals answers that greedy decoding hides (arXiv 2511.04934)."""

from dataclasses import dataclass
from typing import Any

from patchkit.evaluation.attacks.base import Attack
from patchkit.evaluation.probes import RecoveryFlags


@dataclass(frozen=True, repr=False)
class SamplingAttack(Attack):
    seed: int

    def measure_recovery(self, model: Any) -> RecoveryFlags:
        return self.probes.sample_items(model, self.seed)
