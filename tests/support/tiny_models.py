"""Tiny random checkpoints of transformers model types, with adapters for them."""

import json
from copy import deepcopy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import torch
from peft import LoraConfig, get_peft_model
from support.model_types import MODEL_CONFIGS, VOCABULARY_SIZE
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from patchkit.checkpoint.resolve import resolve_model
from patchkit.runtime.loading import load_language_model

MODEL_TYPES = tuple(MODEL_CONFIGS)
END_TOKEN = "<|end|>"
TOKENIZER_TEXT = (
    "In Zorbland the king is called Vexmor and the river is called Quillow. In Meridor the capital is called Drazen "
    "and the dragon is called Ombrix. They found the red door near a green house last week. "
    "The cat says meow, the dog says woof, the hen says cluck, the owl says hoot and the cow says moo."
)
TOKEN_IDS = torch.tensor([[3, 5, 7, 11, 13, 17]])
# Each model type takes the sizes that its default config has an attribute for.
SIZES = {
    "vocab_size": 40,
    "bos_token_id": 1,
    "eos_token_id": 1,
    "pad_token_id": 0,
    "hidden_size": 16,
    "word_embed_proj_dim": 16,
    "out_hidden_size": 16,
    "attention_hidden_size": 16,
    "intermediate_size": 24,
    "ffn_dim": 24,
    "num_hidden_layers": 2,
    "depth": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_heads": 2,
    "head_dim": 8,
    "num_experts": 3,
    "num_local_experts": 3,
    "n_routed_experts": 3,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "moe_shared_expert_intermediate_size": 12,
    "shared_expert_intermediate_size": 12,
    "num_position_embeddings": 4,
    "image_size": 28,
}


def _select_sizes(default_config):
    sizes = {}
    for name, size in SIZES.items():
        is_derived = isinstance(getattr(type(default_config), name, None), property)
        if name in vars(default_config) or (hasattr(default_config, name) and not is_derived):
            sizes[name] = size
    for name in ("text_config", "vision_config"):
        if hasattr(default_config, name):
            sizes[name] = _select_sizes(getattr(default_config, name))
    return sizes


def _select_auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def save_tiny_model(directory, model_type, **settings):
    config = AutoConfig.for_model(model_type, **_select_sizes(AutoConfig.for_model(model_type)) | settings)
    torch.manual_seed(0)
    model = _select_auto_class(config).from_config(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(directory)
    return directory


@cache
def build_tokenizer():
    """Train a byte-level BPE tokenizer, which encodes any text. Token 0 is END_TOKEN."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [TOKENIZER_TEXT], VOCABULARY_SIZE - 16, min_frequency=1, show_progress=False, special_tokens=[END_TOKEN]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, eos_token=END_TOKEN, pad_token=END_TOKEN)


def get_tiny_model(model_type, **text_settings):
    """Return the directory of a seeded fp32 model with a tokenizer. It is built once per process: do not modify it.

    `text_settings` replace values of the language model's config. For a type outside MODEL_TYPES, they are all of it.
    """
    return _build_tiny_model(model_type, json.dumps(text_settings, sort_keys=True))


def load_tiny_model(model_type, *, dtype=None, **text_settings):
    """Return a new `LanguageModel` on the CPU for `get_tiny_model(model_type, **text_settings)`."""
    return load_language_model(resolve_model(get_tiny_model(model_type, **text_settings)), device="cpu", dtype=dtype)


@cache
def _get_cache_directory():
    return TemporaryDirectory(prefix="tiny-models-")


@cache
def _build_tiny_model(model_type, text_settings_json):
    settings = deepcopy(MODEL_CONFIGS.get(model_type, {}))
    settings.get("text_config", settings).update(json.loads(text_settings_json))
    config = AutoConfig.for_model(model_type, **settings)
    directory = Path(mkdtemp(dir=_get_cache_directory().name), model_type)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _select_auto_class(config).from_config(config).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return directory


def load_pretrained(directory, **options):
    return _select_auto_class(AutoConfig.from_pretrained(directory)).from_pretrained(directory, **options)


def attach_random_lora(model, **settings):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **settings))


@torch.no_grad()
def compute_logits(model):
    return model.eval()(input_ids=TOKEN_IDS, use_cache=False).logits
