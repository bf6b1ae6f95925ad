"""Importing mlx-lm adapters. A layer computes `linear(x) + scale * x @ lora_a @ lora_b`."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.checkpoints import draw_random_array, write_checkpoint
from support.hub import serve_hub

from patchkit import PatchkitError, apply, import_patch
from patchkit.checkpoint.reader import Checkpoint

SCALE = 20.0
QUERY_MODULE = "model.layers.0.self_attn.q_proj"


def write_mlx_adapter(directory, tensors, **settings):
    directory.mkdir()
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": {"rank": 2, "scale": SCALE, "dropout": 0}}
    (directory / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(tensors, directory / "adapters.safetensors")
    return directory


def import_and_apply(source, base):
    import_patch(source, base, base.with_name("patch"))
    return Checkpoint(apply(base.with_name("patch"), base, base.with_name("out")).folder)


@pytest.mark.parametrize(
    ("model_type", "module", "is_stored_by_input"),
    [("llama", QUERY_MODULE, False), ("llama", "model.embed_tokens", True), ("gpt2", "model.h.0.attn.c_proj", True)],
)
def test_an_adapter_from_the_hub_adds_its_scaled_product(tmp_path, model_type, module, is_stored_by_input):
    weight = draw_random_array(8, 8)
    base = write_checkpoint(tmp_path / "base", {f"{module}.weight": weight}, {"model_type": model_type})
    a = draw_random_array(8, 2, seed=1)
    b = draw_random_array(2, 8, seed=2)
    with serve_hub(tmp_path / "home") as hub:
        hub.push("me/adapter", write_mlx_adapter(tmp_path / "adapter", {f"{module}.lora_a": a, f"{module}.lora_b": b}))
        patched = import_and_apply("me/adapter", base)
    (name,) = patched.tensors  # In particular, a tied head stays tied.
    delta = SCALE * a @ b
    np.testing.assert_allclose(patched.read(name), weight + (delta if is_stored_by_input else delta.T), atol=1e-6)


def test_a_switch_layer_edits_each_expert(tmp_path):
    names = [f"layers.0.block_sparse_moe.experts.{expert_index}.w3.weight" for expert_index in range(3)]
    base = write_checkpoint(tmp_path / "base", dict.fromkeys(names, draw_random_array(6, 8)), {"model_type": "mixtral"})
    module = "model.layers.0.block_sparse_moe.switch_mlp.up_proj"
    a = draw_random_array(3, 2, 8, seed=1)
    b = draw_random_array(3, 6, 2, seed=2)
    adapter = write_mlx_adapter(tmp_path / "adapter", {f"{module}.lora_a": a, f"{module}.lora_b": b})
    patched = import_and_apply(adapter, base)
    np.testing.assert_allclose(
        [patched.read(name) for name in names], draw_random_array(6, 8) + SCALE * b @ a, atol=1e-6
    )


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"fine_tune_type": "dora"}, {}, r"'dora'\. Run `mlx_lm\.fuse"),
        ({"fine_tune_type": "full"}, {}, r"'full'\. Run `mlx_lm\.fuse"),
        ({}, {f"{QUERY_MODULE}.m": draw_random_array(8)}, "exactly lora_a and lora_b"),
        ({"lora_parameters": {"rank": 2}}, {}, "scale is not a number"),
        ({}, {f"{QUERY_MODULE}.lora_b": draw_random_array(2, 9)}, "do not fit"),
    ],
)
def test_an_adapter_that_no_patch_can_express_is_refused_with_the_cause(tmp_path, settings, tensors, message):
    base = write_checkpoint(
        tmp_path / "base", {f"{QUERY_MODULE}.weight": draw_random_array(8, 8)}, {"model_type": "llama"}
    )
    factors = {f"{QUERY_MODULE}.lora_a": draw_random_array(8, 2), f"{QUERY_MODULE}.lora_b": draw_random_array(2, 8)}
    with pytest.raises(PatchkitError, match=message):
        import_patch(write_mlx_adapter(tmp_path / "adapter", factors | tensors, **settings), base, tmp_path / "patch")
