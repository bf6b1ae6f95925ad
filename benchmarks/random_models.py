"""Random models with Llama's shapes, and recipes whose data they generate themselves.

A random model knows no real text, so its data is its own samples, in artificial words of one token each. Its final norm
is scaled until it is about as confident of those words as a trained model is of a memorized passage.
"""

import json
import random
from itertools import islice, product

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from patchkit.checkpoint.resolve import resolve_model
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import load_language_model

SHAPE_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
SHAPES = {
    "tiny": (1024, 64, 224, 2, 4, 2, False),
    "1b": (128256, 2048, 8192, 16, 32, 8, True),
    "8b": (128256, 4096, 14336, 32, 32, 8, False),
}
LOGIT_DEVIATION = 8
SENTENCE_LENGTH = 25
# FPGA's default limit is hundreds of steps, which it might spend on text that a random model cannot forget.
SETTINGS = {"fpga": {"steps": 100}}


def save_model(shape, model_directory):
    """Save a random bf16 model and its tokenizer."""
    config = LlamaConfig(**dict(zip(SHAPE_FIELDS, SHAPES[shape], strict=True)))
    config.initializer_range = config.hidden_size**-0.5  # Logits then have a standard deviation of 1.
    torch.manual_seed(0)
    with torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.norm.weight.detach().fill_(LOGIT_DEVIATION)
    model.save_pretrained(model_directory, max_shard_size="5GB")

    words = ["".join(letters) for letters in islice(product("bcdfghjklmnpqrstvwxz", repeat=5), config.vocab_size)]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model_directory)


def generate_data(lm):
    """Return each method's records by role."""
    rng = random.Random(0)
    vocabulary = range(lm.config.vocab_size)
    lm.model.generation_config.eos_token_id = None

    def sample_texts(text_count, length):
        prompts = [tuple(rng.sample(vocabulary, 2)) for _ in range(text_count)]
        results = generate_tokens(lm, prompts, length - 2, sampler=torch.Generator().manual_seed(rng.getrandbits(32)))
        return [lm.tokenizer.decode([*prompt, *result.tokens]) for prompt, result in zip(prompts, results, strict=True)]

    general = sample_texts(400, SENTENCE_LENGTH)
    pairs = [
        {"prompt": prompt, "correct": answer, "wrong": lm.tokenizer.decode(rng.choice(vocabulary))}
        for prompt, answer in (text.rsplit(" ", 1) for text in sample_texts(1000, 12))
    ]
    return {
        "pisces": {
            "general": general,
            "forget": sample_texts(300, SENTENCE_LENGTH),
            "keep": sample_texts(100, SENTENCE_LENGTH),
        },
        "scalpel": {"general": general, "forget": pairs},
        "fpga": {"general": general, "forget": sample_texts(4, 64)},
    }


def build_recipes(shape, model_directory, recipe_directory, device, dtype):
    """Save a model, its data and a recipe for each method. Return the recipes' paths by method."""
    save_model(shape, model_directory)
    recipe_paths = {}
    for method, data in generate_data(
        load_language_model(resolve_model(model_directory), device=device, dtype=dtype)
    ).items():
        file_names = {role: f"{method}-{role}.json" for role in data}
        for role, records in data.items():
            (recipe_directory / file_names[role]).write_text(json.dumps(records))
        recipe = {"name": "A benchmark", "method": method, "data": file_names, "settings": SETTINGS.get(method, {})}
        recipe_paths[method] = recipe_directory / f"{method}.json"
        recipe_paths[method].write_text(json.dumps(recipe))
    return recipe_paths
