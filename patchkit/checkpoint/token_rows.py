"""A patch's edits to rows of the embedding and the head, as PEFT's trainable tokens.

Those hold the patched rows themselves, so they need the base. A LoRA on a tied embedding does not, but PEFT would
merge it twice, once for the head.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from patchkit.checkpoint.reader import HEAD_BY_EMBEDDING, Checkpoint
from patchkit.patch.arithmetic import apply_edits, narrow_edits
from patchkit.patch.edits import AddRows, Edit, group_by_tensor
from patchkit.patch.identity import HEADS
from patchkit.patch.tensorfile import get_numpy_dtype

# The patched rows of each tensor in `list_edited_tokens`.
TokenRows = Mapping[str, np.ndarray]


def list_edited_tokens(edits: Sequence[Edit]) -> dict[str, list[int]]:
    """Return the edited tokens of the embedding, and with it of an untied head, if all of their edits are to rows."""
    tokens = {
        name: sorted({index for edit in group if isinstance(edit, AddRows) for index in edit.indices.tolist()})
        for name, group in group_by_tensor(edits).items()
        if name in (*HEAD_BY_EMBEDDING, *HEADS) and all(isinstance(edit, AddRows) and not edit.axis for edit in group)
    }
    return tokens if tokens.keys() & HEAD_BY_EMBEDDING else {}


def compute_token_rows(edits: Sequence[Edit], base: Checkpoint) -> TokenRows:
    groups = group_by_tensor(edits)
    rows = {}
    for name, tokens in list_edited_tokens(edits).items():
        location = base.tensors[name]
        weight = np.memmap(location.path, get_numpy_dtype(location.dtype), "r", location.start, location.shape)
        rows[name] = apply_edits(weight[tokens], narrow_edits(groups[name])[2])
    return rows
