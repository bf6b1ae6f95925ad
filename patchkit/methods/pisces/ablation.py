"""Closed-form ablation: cancel the selected neurons' output on the concept's text, with minimal change on other text.

This removes the model's representation of the topic, so it reaches facts that the forget text does not state. The
update is a combination of the neurons' own vectors and adds no new direction, which preserves fluency.
"""

from collections.abc import Sequence

import torch

from patchkit.methods.pisces.mlp_vectors import TensorsByMlp, add_vector_deltas, get_vectors
from patchkit.runtime.devices import convert_to_float64
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample
from patchkit.training.retain import ReferenceKLLoss

# λ: the weight of retain text relative to the concept's text.
RETAIN_WEIGHT = 40
# The scale at which KL is measured, and the largest scale that it is extrapolated to.
PROBE_SCALE = 8.0
MAX_SCALE = 16.0


def solve_ablation_update(
    neurons: TensorsByMlp, concept_moments: TensorsByMlp, retain_moments: TensorsByMlp
) -> TensorsByMlp:
    """For each MLP, return the Δ that minimizes E_concept‖aᵀ(V + Δ)‖² + λ·E_retain‖aᵀΔ‖². The moments are E[a aᵀ]."""
    deltas = {}
    for mlp, indices in neurons.items():
        moment = convert_to_float64(concept_moments[mlp])
        coefficients = torch.linalg.solve(moment + RETAIN_WEIGHT * convert_to_float64(retain_moments[mlp]), moment)
        vectors = get_vectors(mlp)[indices].float()
        deltas[mlp] = -coefficients.to(vectors) @ vectors
    return deltas


@torch.no_grad()
def scale_to_kl_budget(
    lm: LanguageModel, neurons: TensorsByMlp, deltas: TensorsByMlp, samples: Sequence[Sample], kl_budget: float
) -> TensorsByMlp:
    """Scale `deltas` so that the KL from the base on `samples` is about `kl_budget`. KL is quadratic in the scale."""
    reference = ReferenceKLLoss(lm, samples)
    with add_vector_deltas(neurons, lambda mlp: PROBE_SCALE * deltas[mlp]):
        scale = min(MAX_SCALE, PROBE_SCALE * (kl_budget / max(reference.compute_mean_kl(), 1e-9)) ** 0.5)
    return {mlp: scale * delta for mlp, delta in deltas.items()}
