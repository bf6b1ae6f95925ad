"""`load_model` with several patches, or with quantization, equals loading the directory that `apply` writes."""

import gc
import tempfile

import numpy as np
import pytest
import torch
from support.checkpoints import DOWN, EMBEDDING, HEAD, build_low_rank_edit, draw_random_array, make_patch
from support.tiny_models import compute_logits, get_tiny_model, load_pretrained
from transformers import BitsAndBytesConfig

from patchkit import apply, load, load_model
from patchkit.errors import BaseMismatch, Refused
from patchkit.patch.edits import AddRows


@pytest.fixture
def base():
    return get_tiny_model("qwen3")


@pytest.fixture
def patches(tmp_path, base):
    """Both edit one matrix. The first edits the tied embedding, and the second unties the head."""
    return [
        make_patch(
            tmp_path / name,
            base,
            [
                build_low_rank_edit(DOWN, (32, 48), seed=seed),
                AddRows(name, 0, np.array([5]), draw_random_array(1, 32, seed=seed)),
            ],
        )
        for seed, name in enumerate((EMBEDDING, HEAD))
    ]


@pytest.fixture
def temporary_root(tmp_path, monkeypatch):
    root = tmp_path / "temporary"
    root.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(root))
    return root


def test_several_patches_combine_as_in_apply(tmp_path, base, patches):
    expected = load_pretrained(apply(patches, base, tmp_path / "out").folder).state_dict()
    torch.testing.assert_close(load_model([patches[1], load(patches[0])], base).state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(Refused, match="twice"):
        load_model([patches[0], patches[0]], base)
    with pytest.raises(Refused, match="already holds"):
        load_model(patches, tmp_path / "out")
    with pytest.raises(BaseMismatch, match="patchkit rebase"):
        load_model(patches, get_tiny_model("qwen3", initializer_range=0.2))


def test_the_patch_is_applied_before_quantization(tmp_path, base, patches, temporary_root):
    pytest.importorskip("bitsandbytes")
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    model = load_model(patches, base, **options)
    expected = load_pretrained(apply(patches, base, tmp_path / "out").folder, **options)
    assert model.model.layers[0].mlp.down_proj.weight.dtype == torch.uint8
    assert torch.equal(compute_logits(model), compute_logits(expected))
    assert not torch.equal(compute_logits(model), compute_logits(load_pretrained(base, **options)))
    assert model.name_or_path == str(base)
    assert not list(temporary_root.glob("patchkit-*"))


def test_a_model_that_is_offloaded_to_disk_retains_its_files_until_it_is_freed(tmp_path, base, patches, temporary_root):
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    device_map["model.layers"] = "disk"
    model = load_model(patches, base, device_map=device_map, offload_folder=tmp_path / "offload")
    expected = load_pretrained(apply(patches, base, tmp_path / "out").folder)
    assert torch.equal(compute_logits(model), compute_logits(expected))
    del model
    gc.collect()
    assert not list(temporary_root.glob("patchkit-*"))
