"""Relating the names in a loaded model, which adapters use, to the tensors on disk, without importing transformers."""

import re
from collections.abc import Collection

from patchkit.patch.identity import get_canonical_name

# The entries of transformers' `conversion_mapping.py` that rename a weight which adapters target. They apply in order.
_RENAMINGS = (
    (r"^backbone\.", ""),
    (r"^embed_out\.", "lm_head."),
    (r"vision_tower\.vision_model\.", "vision_tower."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.(?:input_linear|experts\.fc1)\.weight$", ".mlp.experts.gate_up_proj"),
    (r"\.mlp\.(?:output_linear|experts\.fc2)\.weight$", ".mlp.experts.down_proj"),
    (r"\.mlp\.router\.(?:layer\.|gate\.)?", ".mlp.gate."),
    (r"\.mlp\.shared_(?:expert|mlp)\.", ".mlp.shared_experts."),
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
)
_PREDICTION_MODULE = re.compile(r"(?:^|\.)mtp(?:_layers)?\.")
_PREDICTION_LAYER = re.compile(r"(layers\.\d+\.)eh_proj\.weight")


def normalize_name(key: str) -> str:
    """Return one spelling for a tensor's key on disk and its name in a loaded model."""
    name = get_canonical_name(key)
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name


def find_multi_token_prediction_tensors(names: Collection[str]) -> set[str]:
    """Return the canonical `names` that belong to multi-token prediction, which transformers drops on loading.

    Qwen stores them under `mtp`. DeepSeek and GLM store them as additional layers that have an `eh_proj`.
    """
    matches = filter(None, map(_PREDICTION_LAYER.fullmatch, names))
    layer_prefixes = tuple(match[1] for match in matches)
    return {name for name in names if _PREDICTION_MODULE.search(name) or name.startswith(layer_prefixes)}
