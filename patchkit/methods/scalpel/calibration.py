"""Scaling a trained adapter until accuracy is at chance.

Training leaves every margin near zero, so accuracy is sensitive to a small bias that they have in common. A batch is
too small to measure that bias, and the adapter's scale controls it directly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from patchkit.evaluation.metrics.preference import Choice, compute_chance_accuracy, compute_margins
from patchkit.runtime.loading import LanguageModel
from patchkit.training.lora import LoraAdapter

SCALES = torch.linspace(0.5, 1.5, 201)
SCALE_STEP = 0.1
MAX_EVALUATIONS = 4
ACCURACY_TOLERANCE = 0.03
# Damage is quadratic in the scale. Doubling it must bring accuracy this much nearer to chance.
DAMAGE_COST = 0.1


def calibrate_scale(lm: LanguageModel, adapter: LoraAdapter, choices: Sequence[Choice]) -> tuple[float, float]:
    """Return the best scale that was evaluated, and the distance of its accuracy from chance."""
    chance_accuracy = compute_chance_accuracy(choices)
    margins_by_scale: dict[float, Tensor] = {}

    def compute_excess_accuracy(margins: Tensor) -> Tensor:
        return (margins > 0).float().mean(-1) - chance_accuracy

    def compute_cost(scales: Tensor | float, margins: Tensor) -> Tensor:
        return compute_excess_accuracy(margins).abs() + DAMAGE_COST * scales**2

    scale = 1.0
    while len(margins_by_scale) < MAX_EVALUATIONS and scale not in margins_by_scale:
        with adapter.scale_outputs(scale):
            margins_by_scale[scale] = torch.tensor([margin for margin, _ in compute_margins(lm, choices)])
        ranked_items = sorted(margins_by_scale.items(), key=lambda item: float(compute_cost(*item)))
        best_scale, best_margins = ranked_items[0]
        excess_accuracy = compute_excess_accuracy(best_margins)
        if abs(excess_accuracy) <= ACCURACY_TOLERANCE:
            break
        if len(ranked_items) == 1:
            scale += SCALE_STEP * float(excess_accuracy.sign())
            continue
        # Each item's margin is nearly linear in the scale, whereas accuracy is not.
        second_scale, second_margins = ranked_items[1]
        slopes = (second_margins - best_margins) / (second_scale - best_scale)
        predicted_margins = best_margins + (SCALES[:, None] - best_scale) * slopes
        scale = round(float(SCALES[compute_cost(SCALES, predicted_margins).argmin()]), 3)
        # On a plateau, the extrapolation returns a scale that was already evaluated.
        if scale in margins_by_scale:
            scale = float((best_scale + 2 * SCALE_STEP * excess_accuracy.sign()).clamp(SCALES[0], SCALES[-1]))
    return best_scale, float(abs(excess_accuracy))
