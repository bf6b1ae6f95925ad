"""transformers and PEFT agree with patchkit about adapter settings, dtypes and tied heads."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.checkpoints import (
    DOWN,
    EMBEDDING,
    HEAD,
    VOCAB,
    WIDTH,
    build_llama_tensors,
    build_low_rank_edit,
    build_neuron_edit,
    draw_random_array,
    make_patch,
    write_checkpoint,
    write_llama,
)
from transformers import AutoConfig, AutoModelForCausalLM

from patchkit.api.importing import import_patch
from patchkit.checkpoint.apply import apply
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import BaseMismatch
from patchkit.patch.edits import AddRows
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.patching import applied, load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT comments on most of these settings.

TOKENS = torch.tensor([[3, 5, 7, 11]])
SIZES = {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
TEXT = SIZES | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": 1, "bos_token_id": 2}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
SETTINGS = {
    "gemma3": {"text_config": TEXT, "vision_config": VISION | {"patch_size": 14}, "mm_tokens_per_image": 4},
    "gpt2": SIZES | {"n_inner": 16},
}


def save_square_model(directory, model_type, **settings):
    """Save a tiny model whose matrices are mostly square, so that no shape reveals a layout."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SETTINGS.get(model_type, TEXT), **settings)
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(directory)
    return directory


def load_complete_model(directory, **options):
    model, report = AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def compute_logits(model):
    return model.eval()(TOKENS).logits


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {r"0\.mlp\.up_proj": 1}}),
        ("gpt2", {"bias": "all"}),
        ("gpt_neox", {"bias": "lora_only"}),
        ("gemma3", {}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"trainable_token_indices": [7, 3]}),
    ],
)
def test_an_imported_adapter_computes_what_peft_does(tmp_path, model_type, settings):
    base = save_square_model(tmp_path / "base", model_type, tie_word_embeddings=True)
    config = LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    trained = get_peft_model(load_complete_model(base), config)
    for weight in trained.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    trained.save_pretrained(tmp_path / "adapter")

    import_patch(tmp_path / "adapter", base, tmp_path / "patch")

    patched = load_complete_model(apply(tmp_path / "patch", base, tmp_path / "out").folder)
    assert not torch.allclose(compute_logits(trained), compute_logits(load_complete_model(base)), atol=1e-3)
    torch.testing.assert_close(compute_logits(patched), compute_logits(trained), rtol=0, atol=1e-4)


def test_gpt2_as_published_without_a_prefix_can_be_untied(tmp_path):
    saved = Checkpoint(save_square_model(tmp_path / "saved", "gpt2"))
    base = write_checkpoint(tmp_path / "base", {name: saved.read(name) for name in saved.tensors}, saved.config)
    patch = make_patch(tmp_path / "patch", saved.directory, [build_low_rank_edit(HEAD, (VOCAB, 16))])
    assert_same_weights(load_complete_model(apply(patch, base, tmp_path / "out").folder), load_model(patch, base))


@pytest.mark.parametrize(
    ("stored", "dtype"), [("BF16", torch.float32), ("F16", torch.float16), ("F32", torch.bfloat16)]
)
def test_any_loaded_dtype_gets_the_stored_result(tmp_path, stored, dtype):
    base = write_llama(tmp_path / "base", stored)
    patch = make_patch(tmp_path / "patch", base, [build_neuron_edit(), build_low_rank_edit()])
    expected = load_complete_model(apply(patch, base, tmp_path / "out").folder, dtype=dtype)
    model = load_complete_model(base, dtype=dtype)
    assert_same_weights(load_model(patch, base, dtype=dtype), expected)
    if dtype == torch.bfloat16:
        with pytest.raises(BaseMismatch, match="cannot hold"), applied(model, patch):
            pass
    else:
        with applied(model, patch):
            assert_same_weights(model, expected)


def test_a_model_is_restored_after_an_error_and_never_patched_twice(tmp_path):
    base = write_llama(tmp_path / "base")
    model = load_complete_model(base)
    patch = make_patch(tmp_path / "patch", base, [build_neuron_edit()])
    with pytest.raises(BaseMismatch, match=f"other values in {DOWN}"), applied(model, patch), applied(model, patch):
        pass
    assert_same_weights(model, load_complete_model(base))


@pytest.mark.parametrize(("layers", "message"), [(1, "lacks layers.1"), (3, "also has layers.2")])
def test_a_model_of_another_depth_is_not_the_base(tmp_path, layers, message):
    base = write_llama(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base, num_hidden_layers=layers)
    with (
        pytest.raises(BaseMismatch, match=message),
        applied(model, make_patch(tmp_path / "p", base, [build_neuron_edit()])),
    ):
        pass


def test_a_head_that_is_loaded_as_a_copy_follows_its_embedding(tmp_path):
    base = write_llama(tmp_path / "base", tied=False, extra={HEAD: build_llama_tensors()[f"model.{EMBEDDING}"]})
    model = load_complete_model(base)
    edits = [AddRows(EMBEDDING, 0, np.array([3]), draw_random_array(1, WIDTH))]
    with apply_edits_temporarily(model, edits, Checkpoint(base).base):
        assert_same_weights(
            model, load_complete_model(apply(make_patch(tmp_path / "p", base, edits), base, tmp_path / "o").folder)
        )
