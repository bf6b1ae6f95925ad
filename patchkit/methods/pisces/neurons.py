"""Selecting the neurons that are active on a concept's text and inactive on retain text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from patchkit.methods.pisces.mlp_vectors import TensorsByMlp, group_by_layer
from patchkit.runtime.activations import ActivationAverages
from patchkit.runtime.projections import Projection

# By default this fraction of all MLP vectors is edited, within these bounds.
VECTOR_FRACTION = 0.008
MIN_VECTORS = 256
MAX_VECTORS = 1024
# This fraction of the median is added to a neuron's retain activation, so that a near-zero one is not selective.
ACTIVATION_FLOOR = 0.05


@dataclass(frozen=True)
class NeuronSelection:
    """For each MLP: its selected neurons if any, and two statistics of general text.

    `median_squares` is the median of the neurons' mean squared activations. `output_scales` is the typical squared norm
    of the MLP output of the whole layer.
    """

    neurons: TensorsByMlp
    median_squares: dict[Projection, float]
    output_scales: dict[Projection, float]


def measure_activations(_: Projection, inputs: Tensor, outputs: Tensor) -> dict[str, Tensor]:
    """The `Measure` whose averages `select_neurons` takes."""
    return {
        "square": inputs.square().sum(0),
        "log_scale": outputs.square().sum(1).clamp(min=1e-12).log().sum(),
        "usage": inputs.new_full((), len(inputs)),
    }


def get_vector_count(squares: TensorsByMlp) -> int:
    """Return the default number of vectors to edit, for a model with these neurons."""
    return min(MAX_VECTORS, max(MIN_VECTORS, round(VECTOR_FRACTION * sum(map(len, squares.values())))))


def select_neurons(
    concept_squares: TensorsByMlp, other_averages: Sequence[ActivationAverages[Projection]], vector_count: int
) -> NeuronSelection:
    """Select by the ratio of mean squared activation on the concept to the largest on other text.

    The first of `other_averages` is on general text.
    """
    other_squares = [averages["square"] for averages in other_averages]
    max_squares = {mlp: torch.stack([squares[mlp] for squares in other_squares]).amax(0) for mlp in concept_squares}
    medians = _compute_medians(max_squares)
    device = next(iter(concept_squares.values())).device
    selectivity = torch.cat(
        [
            (squares / (max_squares[mlp] + (ACTIVATION_FLOOR * medians[mlp] + 1e-12))).to(device)
            for mlp, squares in concept_squares.items()
        ]
    )
    is_selected = torch.zeros_like(selectivity, dtype=torch.bool)
    is_selected[selectivity.topk(min(vector_count, len(selectivity))).indices] = True
    # An expert that the concept's text never reaches has nothing to cancel.
    masks = (is_selected & (selectivity > 0)).cpu().split([mlp.input_width for mlp in concept_squares])
    neurons = {
        mlp: mask.nonzero()[:, 0].to(mlp.parameter.device)
        for mlp, mask in zip(concept_squares, masks, strict=True)
        if mask.any()
    }
    general_medians = _compute_medians(other_squares[0])
    return NeuronSelection(
        neurons,
        {mlp: float(general_medians[mlp] + 1e-12) for mlp in neurons},
        _compute_output_scales(other_averages[0]),
    )


def _compute_medians(squares: TensorsByMlp) -> TensorsByMlp:
    """Return each MLP's median. The experts of a stack share the mean of theirs, since some receive few tokens."""
    medians_by_stack = defaultdict(list)
    for mlp, values in squares.items():
        medians_by_stack[mlp.parameter_name].append(values.median())
    means = {name: torch.stack(medians).mean() for name, medians in medians_by_stack.items()}
    return {mlp: means[mlp.parameter_name] for mlp in squares}


def _compute_output_scales(averages: ActivationAverages[Projection]) -> dict[Projection, float]:
    """Sum the squared output norms of each layer's MLPs. Means are geometric, since a few tokens have huge outputs."""
    usages = averages["usage"]
    log_scales = averages["log_scale"]
    scales: dict[Projection, float] = {}
    for mlps in group_by_layer(list(usages)).values():
        usage = torch.stack([usages[mlp] for mlp in mlps])
        log_scale = torch.stack([log_scales[mlp] for mlp in mlps])
        scales |= dict.fromkeys(mlps, float((usage * (log_scale / usage.clamp(min=1e-12)).exp()).sum()))
    return scales
