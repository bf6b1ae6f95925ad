"""The model types whose layout cannot be inferred from their tensor names and shapes."""

import re

# Types whose layers have other names in transformers 5.23 than their tensor names suggest.
_RENAMED_MODEL_TYPES = """
    axk2 bailing_hybrid cosmos3_edge cosmos3_omni deepseek_v4 ernie4_5_vl_moe glm5_next hy_v3 hy_v4 idefics jetmoe
    kimi_k25 kimi_linear laguna lfm3 lfm3_vl minimax_m3_vl mistral_large4 molmo2 nemotron_h_omni step3p7
"""
RENAMED_MODEL_TYPES = frozenset(_RENAMED_MODEL_TYPES.split())
# Multimodal types whose `language_model` is a causal language model, with its own head.
NESTED_CAUSAL_MODEL_TYPES = frozenset({"llama4"})
# Multimodal types whose checkpoints may hold only the language model.
OPTIONAL_MODALITY_MODEL_TYPES = frozenset({"gemma3", "gemma4", "gemma4_unified"})
# Types whose experts module sets `is_transposed`, so that PEFT reads each matrix as (in, out).
TRANSPOSED_EXPERT_MODEL_TYPES = frozenset({"aria", "aria_text", "gpt_oss"})
# Types whose experts may be stored as (in, out), which transformers transposes on loading.
TRANSPOSED_STORAGE_MODEL_TYPES = frozenset({"qwen3_vl_moe", "qwen3_vl_moe_text"})
# Types whose output head has a name that the format cannot untie.
UNLISTED_HEAD_MODEL_TYPES = frozenset({"trocr", "whisper"})
# Types that transformers implements, although their published configs still name custom code.
REMOTE_CODE_MODEL_TYPES = frozenset({"falcon", "mpt", "phi", "phi3"})
_CONV1D_MODEL_TYPES = frozenset({"gpt2", "gpt-sw3", "imagegpt", "openai-gpt"})
_LAYER_WEIGHT = re.compile(r"(?:h|layers)\.\d+\..+\.weight")


def is_conv1d_weight(model_type: str, tensor: str) -> bool:
    """Whether `tensor` belongs to a Conv1D layer, which stores (in, out)."""
    return model_type in _CONV1D_MODEL_TYPES and _LAYER_WEIGHT.fullmatch(tensor) is not None
