"""The arithmetic in torch gives the format's bytes. It runs only on CUDA in the product, and on the CPU here too."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from support.arithmetic import apply_definition, build_low_rank, draw_weight_and_edits
from support.checkpoints import draw_random_array
from support.devices import DEVICES
from transformers import LlamaConfig, LlamaForCausalLM

import patchkit
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.resolve import resolve_model
from patchkit.errors import InvalidInput
from patchkit.patch.edits import FLOATS, AddRows
from patchkit.patch.low_rank import round_factors
from patchkit.patch.store import write_patch
from patchkit.patch.tensorfile import get_dtype_code
from patchkit.runtime import device_arithmetic, editing
from patchkit.runtime.device_arithmetic import compute_edited_values
from patchkit.runtime.editing import convert_to_numpy, convert_to_torch

pytestmark = pytest.mark.parametrize("device", DEVICES)


def assert_defined_bytes(weight, edits, device):
    dtype = get_dtype_code(weight)
    result = compute_edited_values(convert_to_torch(weight).to(device), dtype, edits)
    assert result.device.type == device
    assert convert_to_numpy(result, dtype).tobytes() == apply_definition(weight, edits).tobytes()


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(case=draw_weight_and_edits())
def test_every_kind_of_edit_gives_the_defined_bytes(device, case):
    assert_defined_bytes(*case, device)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale", [1, 1e-3, 1e-20])
def test_high_ranks_and_subnormal_numbers_give_the_defined_bytes(monkeypatch, device, dtype, scale):
    monkeypatch.setattr(device_arithmetic, "BLOCK_ELEMENTS", 2**14)
    values = draw_random_array(150, 300) * np.float32(scale**2)
    weight = values.astype(draw_random_array(1, dtype=dtype).dtype)
    rows = AddRows("w", 0, np.array([3, 99]), values[:2])
    assert_defined_bytes(weight, [build_low_rank(weight.shape, 64, a_scale=scale, b_scale=scale), rows], device)


def test_a_result_that_overflows_is_an_error(device):
    weight = convert_to_torch(draw_random_array(4, 4, dtype="F16")).to(device)
    with pytest.raises(InvalidInput, match="NaN or infinity in F16"):
        compute_edited_values(weight, "F16", [build_low_rank((4, 4), 2, a_scale=1e4, b_scale=1e4)])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_model_edited_on_its_device_holds_the_bytes_that_apply_writes(monkeypatch, tmp_path, device, dtype):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)).bfloat16().save_pretrained(tmp_path / "base")
    checkpoint = resolve_model(tmp_path / "base")
    prefix = "layers.0.mlp"
    edits = [
        replace(build_low_rank((96, 64), 64), tensor=f"{prefix}.up_proj.weight"),
        replace(round_factors(build_low_rank((96, 64), 8)), tensor=f"{prefix}.gate_proj.weight"),
        AddRows(f"{prefix}.down_proj.weight", 1, np.array([5, 90]), draw_random_array(2, 64)),
    ]
    (tmp_path / "patch").mkdir()
    write_patch(build_patch(checkpoint, "Three edits", edits), tmp_path / "patch")
    patchkit.apply([tmp_path / "patch"], tmp_path / "base", tmp_path / "patched")

    def load_model(name):
        return LlamaForCausalLM.from_pretrained(tmp_path / name, dtype=getattr(torch, dtype)).to(device)

    def read_bytes(model):
        return [convert_to_numpy(weight, "F32").tobytes() for weight in model.parameters()]

    monkeypatch.setattr(editing, "EXACT_DEVICE_TYPES", editing.EXACT_DEVICE_TYPES | {"cpu"})
    monkeypatch.setattr(editing.arithmetic, "apply_edits", lambda *_: pytest.fail("The weights went through the host."))
    model = load_model("base")
    original = read_bytes(model)
    with editing.apply_edits_temporarily(model, edits, checkpoint.base):
        assert original != read_bytes(model) == read_bytes(load_model("patched"))
    assert read_bytes(model) == original
