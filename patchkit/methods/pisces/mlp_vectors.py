"""The MLP vectors that PISCES edits: the weights with which each neuron of an MLP or an expert writes its output."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from patchkit.errors import InvalidInput
from patchkit.patch.edits import Edit
from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projection_hooks import ProjectionCall, register_projection_hooks
from patchkit.runtime.projections import Projection, ProjectionRole

# A tensor for each MLP output projection, usually with one row for each of its selected neurons.
TensorsByMlp = dict[Projection, Tensor]


def find_mlps(lm: LanguageModel) -> list[Projection]:
    """Return the output projection of each dense MLP, shared expert and routed expert."""
    mlps = get_layout(lm).find_projections(ProjectionRole.MLP_OUTPUT)
    if not mlps:
        raise InvalidInput(
            f"PISCES edits MLP vectors, and this model (model_type={lm.checkpoint.model_type!r}) has no MLP. "
            "Use `erase capability` or `erase text`, which adapt any linear layer."
        )
    return mlps


def group_by_layer(mlps: Sequence[Projection]) -> dict[int, list[Projection]]:
    groups = defaultdict(list)
    for mlp in mlps:
        groups[mlp.layer].append(mlp)
    return dict(groups)


def get_vectors(mlp: Projection) -> Tensor:
    """Return a view of the weight, (neurons, width)."""
    return mlp.weight.T


def add_vector_deltas(
    neurons: TensorsByMlp, compute_deltas: Callable[[Projection], Tensor]
) -> AbstractContextManager[None]:
    """Inside the block, compute as if `compute_deltas(mlp)` were added to the vectors of `neurons[mlp]`."""

    def compute_output_delta(mlp: Projection, call: ProjectionCall) -> Tensor:
        return call.inputs[..., neurons[mlp]].float() @ compute_deltas(mlp)

    return register_projection_hooks({mlp: mlp for mlp in neurons}, compute_output_delta)


def build_vector_edits(lm: LanguageModel, neurons: TensorsByMlp, deltas: TensorsByMlp) -> list[Edit]:
    """Return the edits that add `deltas[mlp][i]` to the vector of `neurons[mlp][i]`."""
    edits = (mlp.build_row_edit(indices, deltas[mlp]) for mlp, indices in neurons.items() if len(indices))
    return get_layout(lm).convert_edits(edits)
