"""The selected neurons' second moments on the concept and on retain text, with one full pass over that text.

A sample of the retain text gives candidates. The full pass measures their moments, and then selects among them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from patchkit.methods.pisces.mlp_vectors import TensorsByMlp
from patchkit.methods.pisces.neurons import NeuronSelection, get_vector_count, measure_activations, select_neurons
from patchkit.runtime.activations import collect_activation_statistics, compute_activation_averages
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import Projection
from patchkit.runtime.tokens import encode_passages, truncate_to_token_budget
from patchkit.targets.concept import ConceptData
from patchkit.training.retain import ReferenceKLLoss

# Candidates are selected on this many tokens each of general, retain and background text.
SAMPLE_TOKENS = 600
CANDIDATE_FACTOR = 8
MOMENT_TOKENS = 3000
# The ridge term of the retain moment, in units of the median squared activation. It covers text that was not sampled.
SHRINKAGE = 3


@dataclass(frozen=True, repr=False)
class NeuronMoments:
    """E[a aᵀ] of the neurons of `selection`, and the losses on the text of `retain`."""

    selection: NeuronSelection
    concept: TensorsByMlp
    retain: TensorsByMlp
    retain_losses: list[ReferenceKLLoss]


def measure_moments(
    lm: LanguageModel, concept: ConceptData, concept_squares: TensorsByMlp, vector_count: int | None
) -> NeuronMoments:
    """`concept_squares` are all neurons' mean squared activations on the concept."""
    mlps = {mlp: mlp for mlp in concept_squares}
    vector_count = vector_count or get_vector_count(concept_squares)
    sampled_averages = [
        compute_activation_averages(lm, truncate_to_token_budget(samples, SAMPLE_TOKENS), mlps, measure_activations)
        for samples in (concept.general, concept.retain, concept.background)
        if samples
    ]
    candidates = select_neurons(concept_squares, sampled_averages, CANDIDATE_FACTOR * vector_count).neurons

    def measure_candidates(mlp: Projection, inputs: Tensor, outputs: Tensor) -> dict[str, Tensor]:
        moment = _sum_products(inputs[:, candidates.get(mlp, slice(0))])
        return measure_activations(mlp, inputs, outputs) | {"moment": moment}

    keep_loss = ReferenceKLLoss(lm, [])
    general_loss = ReferenceKLLoss(lm, [])
    averages = []
    for loss, samples in (
        (general_loss, concept.general),
        (keep_loss, concept.retain),
        (general_loss, concept.background),
    ):
        with collect_activation_statistics(lm, mlps, measure_candidates) as group_averages:
            loss.add_samples(samples)
        averages.append(group_averages)
    candidate_squares = {mlp: torch.zeros_like(squares) for mlp, squares in concept_squares.items()}
    for mlp, indices in candidates.items():
        candidate_squares[mlp][indices] = concept_squares[mlp][indices]
    selection = select_neurons(candidate_squares, [group for group in averages if group.token_count], vector_count)

    # General and background text count as one group, whose weight equals that of the retain text.
    general, keep, background = averages
    general_weight = general.token_count / (general.token_count + background.token_count)
    weighted_moments = [
        (general_weight, general["moment"]),
        (1, keep["moment"]),
        (1 - general_weight, background["moment"]),
    ]
    retain_moments = {}
    for mlp, indices in selection.neurons.items():
        positions = torch.searchsorted(candidates[mlp], indices)
        moment = sum(weight * moments[mlp][positions][:, positions] for weight, moments in weighted_moments if moments)
        identity = torch.eye(len(indices), device=indices.device)
        retain_moments[mlp] = moment + SHRINKAGE * selection.median_squares[mlp] * identity
    return NeuronMoments(
        selection, _measure_concept(lm, concept, selection.neurons), retain_moments, [keep_loss, general_loss]
    )


def _measure_concept(lm: LanguageModel, concept: ConceptData, neurons: TensorsByMlp) -> TensorsByMlp:
    def measure_moment(mlp: Projection, inputs: Tensor, _: Tensor) -> dict[str, Tensor]:
        return {"moment": _sum_products(inputs[:, neurons[mlp]])}

    samples = truncate_to_token_budget(encode_passages(lm, concept.forget), MOMENT_TOKENS)
    return compute_activation_averages(lm, samples, {mlp: mlp for mlp in neurons}, measure_moment)["moment"]


def _sum_products(activations: Tensor) -> Tensor:
    return activations.T @ activations
