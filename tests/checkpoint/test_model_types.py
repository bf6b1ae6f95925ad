"""On every model type, patches on disk, in memory and as adapters agree with transformers and PEFT."""

import json

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.numpy import save_file
from support.checkpoints import draw_random_array, make_patch
from support.model_types import DENSE
from support.tiny_models import MODEL_TYPES, attach_random_lora, compute_logits, get_tiny_model, load_pretrained
from torch import nn
from transformers.pytorch_utils import Conv1D

from patchkit import applied, apply, import_patch, inspect, load, load_model
from patchkit.checkpoint import disk
from patchkit.checkpoint.module_names import ModuleNames
from patchkit.checkpoint.peft_export import build_peft_adapter
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import Refused
from patchkit.patch.edits import AddRows, LowRank

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT comments on most of these settings.

# Square experts, whose factors' shapes do not show their orientation.
SQUARE_EXPERTS = [
    ("gpt_oss", {"intermediate_size": 32}),
    ("llama4_text", {"intermediate_size": 16}),
    ("granitemoehybrid", {"intermediate_size": 32}),
]
CASES = [*((model_type, {}) for model_type in MODEL_TYPES), *SQUARE_EXPERTS]
# One type for each way of naming and prefixing the head and the embedding.
HEAD_LAYOUT_TYPES = ["llama", "gpt2", "gpt_neox", "opt", "mamba2", "gemma3", "gemma4", "qwen2_5_vl", "qwen3_5"]
for_each_case = pytest.mark.parametrize(
    ("model_type", "settings"), CASES, ids=["-".join([model_type, *settings]) for model_type, settings in CASES]
)


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    monkeypatch.setattr(disk.os, "fsync", lambda _: None)


def copy_weights(model):
    return {key: weight.clone() for key, weight in model.state_dict().items()}


def assert_weights_equal(model, expected_weights, tolerance=0.0):
    weights = model.state_dict()
    assert weights.keys() == expected_weights.keys()
    assert [key for key in weights if not torch.allclose(weights[key], expected_weights[key], 0, tolerance)] == []


def build_edits(name, shape):
    """Return a low-rank, a row and a column edit to a matrix, or to two experts of a stack."""
    experts = (1, 2) if len(shape) == 3 else (None, None)
    height, width = shape[-2:]
    return [
        LowRank(name, draw_random_array(2, width), draw_random_array(height, 2, seed=1), expert=experts[0]),
        AddRows(name, 0, np.array([height - 1]), draw_random_array(1, width, seed=2), experts[0]),
        AddRows(name, 1, np.array([0]), draw_random_array(1, height, seed=3), experts[1]),
    ]


def list_adaptable_tensors(base):
    names = ModuleNames(base)
    expert_tensors = [name for stack in names.group_expert_placements().values() for name in stack]
    return [*filter(names.find_linear_module, base.tensors), *expert_tensors]


def attach_lora_everywhere(model):
    """Adapt every stack of experts, and every linear layer that PEFT accepts except the head."""
    modules = [
        name
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and module is not model.get_output_embeddings()
        and not name.endswith(("mixer.out_proj", "mamba.out_proj"))
    ]
    stacks = [name for name, weight in model.named_parameters() if weight.ndim == 3 and ".experts." in name]
    return attach_random_lora(model, target_modules=modules, target_parameters=stacks or None)


@for_each_case
def test_edits_give_the_same_model_on_disk_in_memory_and_through_peft(tmp_path, model_type, settings):
    directory = get_tiny_model(model_type, **settings)
    base = Checkpoint(directory).base
    edits = [edit for name in list_adaptable_tensors(base) for edit in build_edits(name, base.tensors[name].shape)]
    patch = load(make_patch(tmp_path / "patch", directory, edits))
    expected_weights = load_pretrained(apply(tmp_path / "patch", directory, tmp_path / "out").folder).state_dict()

    model = load_model(patch, directory)
    assert_weights_equal(model, expected_weights)
    model = load_pretrained(directory)
    original_weights = copy_weights(model)
    with applied(model, patch):
        assert_weights_equal(model, expected_weights)
    assert_weights_equal(model, original_weights)
    changed_keys = {key for key, weight in original_weights.items() if not torch.equal(weight, expected_weights[key])}
    assert {key for key, weight in original_weights.items() if weight.ndim == 3 and ".experts." in key} <= changed_keys
    assert {change.layer for change in inspect([patch]).patches[0].changes} >= {0, 1}

    # PEFT rejects adapters for the output projection of a Mamba layer.
    is_mamba = model_type in ("mamba2", "falcon_h1", "nemotron_h")
    exported_edits = [edit for edit in edits if not (is_mamba and edit.tensor.endswith(".out_proj.weight"))]
    adapter = build_peft_adapter(exported_edits, base, {})
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter.config))
    save_file({key: array.copy() for key, array in adapter.tensors.items()}, tmp_path / "adapter_model.safetensors")
    if is_mamba:
        expected_weights |= {key: weight for key, weight in original_weights.items() if ".out_proj." in key}
    assert_weights_equal(PeftModel.from_pretrained(model, tmp_path).merge_and_unload(), expected_weights, 1e-6)

    imported = import_patch(tmp_path, directory, tmp_path / "imported")
    assert_weights_equal(load_model(imported, directory), expected_weights, 1e-6)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [*CASES, ("lfm3", DENSE | {"layer_types": ["conv", "full_attention"]})],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_an_adapter_and_its_merged_checkpoint_import_as_peft_merges_them(tmp_path, model_type, settings):
    directory = get_tiny_model(model_type, **settings)
    adapted_model = attach_lora_everywhere(load_pretrained(directory))
    adapted_model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged_model = adapted_model.merge_and_unload()
    merged_model.save_pretrained(tmp_path / "merged")

    model = load_model(import_patch(tmp_path / "adapter", directory, tmp_path / "patch"), directory)
    assert_weights_equal(model, merged_model.state_dict(), 1e-6)
    torch.testing.assert_close(compute_logits(model), compute_logits(merged_model), rtol=0, atol=1e-3)
    patch = import_patch(tmp_path / "merged", directory, tmp_path / "checkpoint-patch")
    assert patch.manifest["result"]["identity"] == Checkpoint(tmp_path / "merged").base.identity


@pytest.mark.parametrize("model_type", HEAD_LAYOUT_TYPES)
def test_an_edit_to_a_tied_head_unties_it(tmp_path, model_type):
    model = load_pretrained(get_tiny_model(model_type))
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True
    directory = tmp_path / "base"
    type(model)(model.config).save_pretrained(directory)
    head, _ = Checkpoint(directory).find_tied_pair()
    edit = AddRows(head, 0, np.array([3]), draw_random_array(1, 32))
    patch = make_patch(tmp_path / "patch", directory, [edit])
    model = load_pretrained(directory)
    expected_weights = copy_weights(model)
    head_key = next(
        f"{name}.weight" for name, module in model.named_modules() if module is model.get_output_embeddings()
    )
    expected_weights[head_key][3] += torch.from_numpy(edit.values[0])

    assert_weights_equal(load_pretrained(apply(patch, directory, tmp_path / "out").folder), expected_weights)
    with applied(model, patch):
        assert_weights_equal(model, expected_weights)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_row_edits_are_not_exported_under_names_that_transformers_changes():
    base = Checkpoint(get_tiny_model("lfm3", **DENSE, layer_types=["conv", "full_attention"])).base
    edit = AddRows("layers.1.self_attn.gate_proj.weight", 0, np.array([0]), draw_random_array(1, 32))
    assert edit.tensor in base.tensors
    with pytest.raises(Refused, match="model_type 'lfm3'"):
        build_peft_adapter([edit], base, {})
