"""Selecting a checkpoint's transformers class, and inspecting it on the meta device without loading weights."""

from typing import Any

from patchkit.checkpoint.adapter_tensors import PlacementsByKey
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import InvalidInput, require_extra
from patchkit.runtime.conversion import WeightIndex

with require_extra("compute"):
    import torch
    from transformers import AutoConfig
    from transformers.models.auto import modeling_auto

# In order of preference. For a multimodal checkpoint, AutoModelForCausalLM fails or loads only the language model.
_AUTO_CLASSES = (
    (modeling_auto.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    (modeling_auto.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    (modeling_auto.AutoModelForMultimodalLM, modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES),
    (modeling_auto.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
)


def select_auto_class(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Any:
    """Return the auto class that loads every tensor of `checkpoint` and generates text."""
    custom_classes = checkpoint.config.get("auto_map") or {}
    if trust_remote_code:
        for auto_class, _ in _AUTO_CLASSES:
            if auto_class.__name__ in custom_classes:
                return auto_class
    for auto_class, class_names in _AUTO_CLASSES:
        if checkpoint.model_type in class_names:
            return auto_class
    # Classes that the calling program has added with `register`.
    for auto_class, _ in _AUTO_CLASSES:
        if any(config.model_type == checkpoint.model_type for config in auto_class._model_mapping._extra_content):
            return auto_class
    advice = "Write the patched model with `patchkit apply`, and load that with the model's own class."
    if custom_classes and not trust_remote_code:
        advice = "Its config names custom code. If you trust that code, pass trust_remote_code=True."
    raise InvalidInput(f"transformers has no generative class for model_type {checkpoint.model_type!r}. {advice}")


def find_placements(checkpoint: Checkpoint) -> PlacementsByKey | None:
    """Return where transformers loads each tensor of `checkpoint`, or None if it cannot build the model."""
    try:
        auto_class = select_auto_class(checkpoint, trust_remote_code=False)
        config = AutoConfig.from_pretrained(checkpoint.directory, trust_remote_code=False)
        with torch.device("meta"):
            model = auto_class.from_config(config, trust_remote_code=False)
    except (InvalidInput, ImportError, ValueError):
        return None
    return WeightIndex(model).group_placements(checkpoint.base.tensors)
