"""Choosing the projections that natural-gradient steps edit, within a memory budget."""

from collections.abc import Sequence

import numpy as np

from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import Projection, ProjectionRole

# Layers are added up to this many bytes of working memory. More layers lower the damage to other records.
MEMORY_BUDGET = 512 * 2**20
# A large model gets this many layers beyond the budget, if they fit in this fraction of the free memory.
MIN_LAYER_COUNT = 5
MAX_MEMORY_FRACTION = 0.5
# The fp32 copies of an edited matrix: the original, the master weight, the checkpoint, the gradient and the
# whitened edit.
WEIGHT_COPY_COUNT = 5


def list_mlp_outputs(lm: LanguageModel) -> list[Projection]:
    """Return, by layer, the dense MLP output with the largest `input_width`, or else all routed experts' outputs.

    In a model without MLPs, such as Mamba, each layer's last projection writes to the residual stream.
    """
    layout = get_layout(lm)
    outputs = layout.find_projections(ProjectionRole.MLP_OUTPUT)
    outputs = outputs or list({projection.layer: projection for projection in layout.projections}.values())
    selected = []
    for projections in _group_by_layer(outputs):
        dense = [projection for projection in projections if projection.expert is None]
        selected += [max(dense, key=lambda projection: projection.input_width)] if dense else projections
    return selected


def select_spaced_layers(lm: LanguageModel, candidates: Sequence[Projection]) -> list[Projection]:
    """Return those of `candidates` that are in evenly spaced layers, as many as the memory budget allows."""
    layers = _group_by_layer(candidates)
    layer_bytes = max(sum(map(_estimate_bytes, projections)) for projections in layers)
    fitting_count = int(MAX_MEMORY_FRACTION * min(lm.memory.free_bytes.values())) // layer_bytes
    layer_count = max(1, min(len(layers), fitting_count, max(MIN_LAYER_COUNT, MEMORY_BUDGET // layer_bytes)))
    indices = np.linspace(0, len(layers) - 1, layer_count).round().astype(int)
    return [projection for index in indices for projection in layers[index]]


def _group_by_layer(projections: Sequence[Projection]) -> list[list[Projection]]:
    layers = sorted({projection.layer for projection in projections})
    return [[projection for projection in projections if projection.layer == layer] for layer in layers]


def _estimate_bytes(projection: Projection) -> int:
    inputs = projection.input_width
    outputs = projection.output_width
    return 4 * (inputs**2 + outputs**2 + WEIGHT_COPY_COUNT * inputs * outputs)
