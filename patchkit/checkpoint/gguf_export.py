"""Writing a patch's edits as a GGUF LoRA adapter, which llama.cpp adds to a base of any quantization."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from patchkit.checkpoint.architectures import is_conv1d_weight
from patchkit.checkpoint.gguf_layout import (
    EXPERT_KINDS,
    GGUF_ARCHITECTURES,
    GgufMatrix,
    RowOrder,
    compute_row_permutation,
    find_gguf_matrix,
)
from patchkit.checkpoint.peft_export import convert_to_low_rank
from patchkit.errors import InvalidInput, Refused
from patchkit.patch.edits import Edit, LowRank, Replace, Untie
from patchkit.patch.identity import HEADS
from patchkit.patch.manifest import Base, Patch


@dataclass(frozen=True)
class GgufAdapter:
    """`factors` maps a GGUF tensor's name to its `lora_a` and `lora_b`. `rank` is the largest, and is also alpha."""

    architecture: str
    rank: int
    factors: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(repr=False)


def requires_head_dim(patch: Patch) -> bool:
    """Return whether the patch edits a matrix whose rows the converter permutes within attention heads."""
    return any(_locate_edit(edit, patch.base).row_order is not RowOrder.UNCHANGED for edit in patch.edits)


def get_head_dim(config: Mapping[str, Any]) -> int:
    """Return the width of an attention head, given the contents of config.json."""
    match config:
        case {"head_dim": int(head_dim)}:
            return head_dim
        case {"hidden_size": int(hidden_size), "num_attention_heads": int(head_count)} if head_count > 0:
            return hidden_size // head_count
    raise InvalidInput("The base's config.json has neither head_dim nor hidden_size and num_attention_heads.")


def build_gguf_adapter(patch: Patch, head_dim: int | None) -> GgufAdapter:
    """Convert the edits to llama.cpp's names and layouts. `head_dim` is read only if `requires_head_dim(patch)`."""
    matrices: dict[str, GgufMatrix] = {}
    terms: dict[str, dict[int | None, list[LowRank]]] = defaultdict(lambda: defaultdict(list))
    for edit in patch.edits:
        matrix = _locate_edit(edit, patch.base)
        matrices[matrix.name] = matrix
        terms[matrix.name][matrix.expert].append(_convert_edit(edit, patch.base, matrix, head_dim))

    ranks = {
        name: max(sum(len(term.a) for term in expert_terms) for expert_terms in terms[name].values()) for name in terms
    }
    alpha = max(ranks.values())
    factors = {}
    for name in sorted(matrices):
        a, b = _stack_terms(terms[name], ranks[name], matrices[name].expert_count)
        # llama.cpp multiplies each tensor's product by alpha / rank, using that tensor's own rank.
        b = b * np.float32(ranks[name] / alpha)
        if matrices[name].kind == gguf.MODEL_TENSOR.TOKEN_EMBD:
            # An embedding is looked up in lora_a (vocabulary, rank), and then multiplied by lora_b (width, rank).
            factors[name] = (b, a.T)
        else:
            factors[name] = (a, b)
    return GgufAdapter(GGUF_ARCHITECTURES[patch.base.model_type].name, alpha, factors)


def write_gguf_adapter(adapter: GgufAdapter, patch: Patch, path: Path) -> None:
    """Write `adapter` in fp32. An audit compares the bytes, so this layout is part of export version 1."""
    writer = gguf.GGUFWriter(path, adapter.architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, adapter.rank)
    writer.add_name(patch.label)
    writer.add_string("patchkit.patch", patch.id)
    for name, (a, b) in adapter.factors.items():
        writer.add_tensor(f"{name}.lora_a", np.ascontiguousarray(a))
        writer.add_tensor(f"{name}.lora_b", np.ascontiguousarray(b))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _locate_edit(edit: Edit, base: Base) -> GgufMatrix:
    if base.model_type not in GGUF_ARCHITECTURES:
        raise _create_refusal(
            f"llama.cpp's layout of model_type {base.model_type!r} is unknown (known: {', '.join(GGUF_ARCHITECTURES)})"
        )
    if isinstance(edit, Untie):
        raise _create_refusal("it unties the output head from the embedding")
    if isinstance(edit, Replace):
        raise _create_refusal(f"it replaces values in {edit.tensor}, and LoRA can only add")
    matrix = find_gguf_matrix(base, edit.tensor)
    shape = base.tensors[edit.tensor].shape
    if matrix is None or len(shape) != (2 if edit.expert is None else 3):
        raise _create_refusal(f"llama.cpp cannot adapt {edit.tensor}")
    if edit.expert is not None:
        matrix = GgufMatrix(matrix.name, matrix.kind, matrix.row_order, edit.expert, shape[0])
    has_valid_expert = matrix.expert is not None and matrix.expert < matrix.expert_count
    if has_valid_expert != (matrix.kind in EXPERT_KINDS):
        raise _create_refusal(f"llama.cpp cannot adapt {edit.tensor}")
    if matrix.kind == gguf.MODEL_TENSOR.TOKEN_EMBD and base.tensors.keys().isdisjoint(HEADS):
        raise _create_refusal(
            f"llama.cpp cannot adapt {edit.tensor}, which is also the output head (settings.contrast.token_rows=0 "
            "erases a concept without editing it)"
        )
    return matrix


def _convert_edit(edit: Edit, base: Base, matrix: GgufMatrix, head_dim: int | None) -> LowRank:
    """Return factors whose product has llama.cpp's orientation, (out, in), and its row order."""
    assert not isinstance(edit, Replace | Untie)
    term = convert_to_low_rank(edit, base.tensors[edit.tensor].shape)
    term = term.with_layout(transposed=is_conv1d_weight(base.model_type, edit.tensor))
    if matrix.row_order is RowOrder.UNCHANGED:
        return term
    row_count = len(term.b)
    rows_per_head = 3 if matrix.row_order is RowOrder.SPLIT_HEADS else 1
    is_odd_rotary = matrix.row_order is RowOrder.ROTARY_PAIRS and (head_dim or 0) % 2
    if head_dim is None or head_dim < 1 or is_odd_rotary or row_count % (rows_per_head * head_dim):
        raise InvalidInput(f"head_dim={head_dim} does not fit the {row_count} rows of {edit.tensor}.")
    return LowRank(term.tensor, term.a, term.b[compute_row_permutation(matrix.row_order, row_count, head_dim)])


def _stack_terms(
    terms: Mapping[int | None, Sequence[LowRank]], rank: int, expert_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a: (rank, in) and b: (out, rank), padded with zeros, after a first axis of experts if there are any."""
    first_term = next(iter(terms.values()))[0]
    a = np.zeros((max(expert_count, 1), rank, first_term.a.shape[1]), np.float32)
    b = np.zeros((max(expert_count, 1), len(first_term.b), rank), np.float32)
    for expert, expert_terms in terms.items():
        used_rank = sum(len(term.a) for term in expert_terms)
        a[expert or 0, :used_rank] = np.vstack([term.a for term in expert_terms])
        b[expert or 0, :, :used_rank] = np.hstack([term.b for term in expert_terms])
    return (a, b) if expert_count else (a[0], b[0])


def _create_refusal(cause: str) -> Refused:
    return Refused(
        f"A GGUF adapter cannot express this patch: {cause}. Use `patchkit apply` to write a patched model, and "
        "convert that with llama.cpp's convert_hf_to_gguf.py."
    )
