"""Where llama.cpp's `convert_hf_to_gguf.py` stores each matrix of a model, and how it orders the matrix's rows."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

import gguf
import numpy as np
from gguf import MODEL_ARCH, MODEL_TENSOR

from patchkit.patch.manifest import Base


class RowOrder(Enum):
    """How the converter permutes the output rows of a matrix."""

    UNCHANGED = auto()
    # transformers rotates dimensions (i, i + head_dim / 2) of a head together, and these graphs rotate (2i, 2i + 1).
    ROTARY_PAIRS = auto()
    # GPT-NeoX stores (head, query/key/value, dimension), and llama.cpp stores (query/key/value, head, dimension).
    SPLIT_HEADS = auto()


@dataclass(frozen=True)
class GgufArchitecture:
    """`fused_order` is None unless the model's attention has one projection for queries, keys and values."""

    id: MODEL_ARCH
    query_key_order: RowOrder = RowOrder.UNCHANGED
    fused_order: RowOrder | None = None

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.id]


@dataclass(frozen=True)
class GgufMatrix:
    """The GGUF tensor that holds a stored matrix. `expert` is its index there, if the converter stacks experts."""

    name: str
    kind: MODEL_TENSOR
    row_order: RowOrder
    expert: int | None = None
    expert_count: int = 0


_LLAMA = GgufArchitecture(MODEL_ARCH.LLAMA, RowOrder.ROTARY_PAIRS)
# A wrong row order gives no error in llama.cpp, so check a new entry with benchmarks/gguf_adapters.py.
GGUF_ARCHITECTURES = {
    "cohere": GgufArchitecture(MODEL_ARCH.COMMAND_R),
    "gemma": GgufArchitecture(MODEL_ARCH.GEMMA),
    "gemma2": GgufArchitecture(MODEL_ARCH.GEMMA2),
    "gemma3": GgufArchitecture(MODEL_ARCH.GEMMA3),
    "gemma3_text": GgufArchitecture(MODEL_ARCH.GEMMA3),
    "gpt2": GgufArchitecture(MODEL_ARCH.GPT2, fused_order=RowOrder.UNCHANGED),
    "gpt_neox": GgufArchitecture(MODEL_ARCH.GPTNEOX, fused_order=RowOrder.SPLIT_HEADS),
    "granite": GgufArchitecture(MODEL_ARCH.GRANITE, RowOrder.ROTARY_PAIRS),
    "granitemoe": GgufArchitecture(MODEL_ARCH.GRANITE_MOE, RowOrder.ROTARY_PAIRS),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "olmo2": GgufArchitecture(MODEL_ARCH.OLMO2),
    "olmo3": GgufArchitecture(MODEL_ARCH.OLMO2),
    "olmoe": GgufArchitecture(MODEL_ARCH.OLMOE),
    "phi": GgufArchitecture(MODEL_ARCH.PHI2),
    "phi3": GgufArchitecture(MODEL_ARCH.PHI3, fused_order=RowOrder.UNCHANGED),
    "qwen2": GgufArchitecture(MODEL_ARCH.QWEN2),
    "qwen2_moe": GgufArchitecture(MODEL_ARCH.QWEN2MOE),
    "qwen3": GgufArchitecture(MODEL_ARCH.QWEN3),
    "qwen3_5": GgufArchitecture(MODEL_ARCH.QWEN35),
    "qwen3_5_text": GgufArchitecture(MODEL_ARCH.QWEN35),
    "qwen3_moe": GgufArchitecture(MODEL_ARCH.QWEN3MOE),
    "smollm3": GgufArchitecture(MODEL_ARCH.SMOLLM3, RowOrder.ROTARY_PAIRS),
    "starcoder2": GgufArchitecture(MODEL_ARCH.STARCODER2),
}

EXPERT_KINDS = frozenset({MODEL_TENSOR.FFN_GATE_EXP, MODEL_TENSOR.FFN_UP_EXP, MODEL_TENSOR.FFN_DOWN_EXP})
# llama.cpp adds an adapter's product to these, and the converter does not reorder their rows.
_UNCHANGED_KINDS = EXPERT_KINDS | {
    MODEL_TENSOR.TOKEN_EMBD,
    MODEL_TENSOR.OUTPUT,
    MODEL_TENSOR.ATTN_V,
    MODEL_TENSOR.ATTN_OUT,
    MODEL_TENSOR.FFN_GATE,
    MODEL_TENSOR.FFN_UP,
    MODEL_TENSOR.FFN_DOWN,
    MODEL_TENSOR.FFN_GATE_INP,
    MODEL_TENSOR.FFN_GATE_SHEXP,
    MODEL_TENSOR.FFN_UP_SHEXP,
    MODEL_TENSOR.FFN_DOWN_SHEXP,
}
_KEY_PREFIXES = ("model.", "transformer.", "gpt_neox.", "")
_EXPERT_WEIGHT = re.compile(r"(?P<stack>.+\.experts)\.(?P<index>\d+)\.(?P<projection>\w+)\.weight")
_BLOCK_INDEX = re.compile(r"(?:h|layers)\.(\d+)\.")


def find_gguf_matrix(base: Base, tensor: str) -> GgufMatrix | None:
    """Return where the converter puts the canonically named `tensor`, or None if llama.cpp cannot adapt it."""
    architecture = GGUF_ARCHITECTURES[base.model_type]
    module = tensor.removesuffix(".weight")
    expert = None
    expert_count = 0
    expert_match = _EXPERT_WEIGHT.fullmatch(tensor)
    if expert_match:
        stack = expert_match["stack"]
        projection = expert_match["projection"]
        module = f"{stack.replace('block_sparse_moe', 'feed_forward')}.{projection}"
        expert = int(expert_match["index"])
        while f"{stack}.{expert_count}.{projection}.weight" in base.tensors:
            expert_count += 1
    name_map = _get_name_map(architecture.id, _count_blocks(base))
    entry = next(filter(None, (name_map.mapping.get(prefix + module) for prefix in _KEY_PREFIXES)), None)
    if entry is None:
        return None
    kind, name = entry
    row_order = _get_row_order(architecture, kind)
    return GgufMatrix(f"{name}.weight", kind, row_order, expert, expert_count) if row_order else None


def compute_row_permutation(order: RowOrder, row_count: int, head_dim: int) -> np.ndarray:
    """Return the stored index of each GGUF row."""
    rows = np.arange(row_count)
    if order is RowOrder.ROTARY_PAIRS:
        return rows.reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()
    if order is RowOrder.SPLIT_HEADS:
        return rows.reshape(-1, 3, head_dim).swapaxes(0, 1).ravel()
    return rows


def _get_row_order(architecture: GgufArchitecture, kind: MODEL_TENSOR) -> RowOrder | None:
    if kind in (MODEL_TENSOR.ATTN_Q, MODEL_TENSOR.ATTN_K):
        return architecture.query_key_order
    if kind == MODEL_TENSOR.ATTN_QKV:
        return architecture.fused_order
    return RowOrder.UNCHANGED if kind in _UNCHANGED_KINDS else None


def _count_blocks(base: Base) -> int:
    return len({match[1] for match in map(_BLOCK_INDEX.match, base.tensors) if match})


@cache
def _get_name_map(architecture: MODEL_ARCH, block_count: int) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(architecture, block_count)
