"""Random edits of every kind, on every matrix of a model that a GGUF adapter can change."""

import numpy as np
from gguf import MODEL_TENSOR

from patchkit.checkpoint.gguf_layout import find_gguf_matrix
from patchkit.patch.edits import AddRows, Edit, LowRank
from patchkit.patch.identity import HEADS
from patchkit.patch.manifest import Base


def build_gguf_edits(base: Base) -> list[Edit]:
    """Return a low-rank edit and a row or column edit for each matrix. Ranks differ, and expert 0 stays unedited."""
    generator = np.random.default_rng(0)

    def draw_values(*shape: int) -> np.ndarray:
        return generator.normal(0, 0.1, shape).astype(np.float32)

    edits: list[Edit] = []
    for index, (name, info) in enumerate(base.tensors.items()):
        matrix = find_gguf_matrix(base, name) if len(info.shape) > 1 else None
        if matrix is None or matrix.expert == 0:
            continue
        if matrix.kind == MODEL_TENSOR.TOKEN_EMBD and base.tensors.keys().isdisjoint(HEADS):
            continue
        height, width = info.shape[-2:]
        rank = 1 + index % 3
        axis = index % 2
        for expert in range(1, info.shape[0]) if len(info.shape) == 3 else [None]:
            edits.append(LowRank(name, draw_values(rank, width), draw_values(height, rank), expert=expert))
            edits.append(AddRows(name, axis, np.array([1, 3]), draw_values(2, (width, height)[axis]), expert=expert))
    return edits
