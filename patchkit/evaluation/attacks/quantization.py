"""Rounding the weights, which can undo a small edit (arXiv 2410.16454)."""

from dataclasses import dataclass
from typing import Any

from patchkit.evaluation.attacks.base import Attack
from patchkit.evaluation.probes import RecoveryFlags
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.quantization import quantize_weights


@dataclass(frozen=True, repr=False)
class QuantizationAttack(Attack):
    bits: int

    def get_skip_reason(self, model: Any) -> str | None:
        return None if isinstance(model, LanguageModel) else "an endpoint gives no access to its weights"

    def measure_recovery(self, model: LanguageModel) -> RecoveryFlags:
        with quantize_weights(model, self.bits):
            return self.probes.elicit_items(model, self.probes.plain_attempts)
