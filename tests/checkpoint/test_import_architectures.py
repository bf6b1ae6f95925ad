"""An import computes what PEFT does where transformers ties, renames, stacks or drops tensors."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import draw_random_array, make_patch
from support.tiny_models import attach_random_lora, compute_logits, load_pretrained, save_tiny_model
from transformers import AutoModelForCausalLM

from patchkit import applied, apply, import_patch, load_model
from patchkit.checkpoint.peft_export import build_peft_adapter
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import BaseMismatch, InvalidInput, Refused
from patchkit.patch.edits import Replace

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT comments on most of these settings.

EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
NEMOTRON = {"layers_block_type": ["full_attention", "moe"]}


def assert_logits_equal(model, expected_logits):
    torch.testing.assert_close(compute_logits(model), expected_logits, rtol=0, atol=1e-4)


def assert_every_route_gives(expected_logits, patch_directory, base):
    model = load_pretrained(base)
    base_logits = compute_logits(model)
    assert not torch.allclose(base_logits, expected_logits, atol=1e-3)
    assert_logits_equal(load_pretrained(apply(patch_directory, base, base.with_name("out")).folder), expected_logits)
    with applied(model, patch_directory):
        assert_logits_equal(model, expected_logits)
    assert torch.equal(compute_logits(model), base_logits)
    patched_model = load_model(patch_directory, base)
    assert type(patched_model) is type(model)
    assert_logits_equal(patched_model, expected_logits)


def save_adapter(base, **settings):
    """Save a random adapter beside `base`, and return its directory and the adapted model."""
    adapted_model = attach_random_lora(load_pretrained(base), **settings)
    adapted_model.save_pretrained(base.with_name("adapter"), save_embedding_layers=False)
    return base.with_name("adapter"), adapted_model


def update_tensors(path, tensors):
    """Add or replace tensors in a safetensors file. None removes one."""
    merged = load_file(path) | tensors
    copies = {key: tensor.clone().contiguous() for key, tensor in merged.items() if tensor is not None}
    save_file(copies, path, {"format": "pt"})


def update_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    ("model_type", "config", "lora"),
    [
        ("opt", {}, {"target_modules": ["embed_tokens"]}),
        ("opt", {}, {"target_modules": ["lm_head"]}),
        ("opt", {}, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        ("opt", {}, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("bloom", {}, {"target_modules": ["word_embeddings"]}),
        ("falcon", {}, {"target_modules": ["word_embeddings"]}),
        ("mamba", {}, {"target_modules": ["embeddings"]}),
        ("openai-gpt", {}, {"target_modules": ["tokens_embed", "c_proj", "lm_head"]}),
        ("biogpt", {"tie_word_embeddings": False}, {"target_modules": ["embed_tokens"]}),
        ("mixtral", {}, {"target_modules": "all-linear"}),
        ("mixtral", {"intermediate_size": 16}, EXPERTS | {"use_rslora": True}),
        ("qwen3_moe", {"moe_intermediate_size": 8}, EXPERTS | {"rank_pattern": {"gate_up_proj": 3}}),
        ("qwen2_moe", {}, {"target_modules": ["q_proj"], "target_parameters": ["1.mlp.experts.down_proj"]}),
        ("nemotron_h", NEMOTRON, {"target_modules": ["q_proj"], "target_parameters": ["up_proj", "down_proj"]}),
        ("granitemoe", {}, {"target_modules": ["q_proj"], "target_parameters": ["router.weight"]}),
        ("granitemoe", {}, EXPERTS),
        ("qwen3_vl_moe", {}, EXPERTS),
        ("gpt_neo", {"attention_types": [[["global"], 2]]}, {"target_modules": "all-linear"}),
    ],
)
def test_an_imported_adapter_gives_the_logits_of_peft(tmp_path, model_type, config, lora):
    base = save_tiny_model(tmp_path / "base", model_type, **config)
    adapter, adapted_model = save_adapter(base, **lora)
    import_patch(adapter, base, tmp_path / "patch")
    assert_every_route_gives(compute_logits(adapted_model), tmp_path / "patch", base)


@pytest.mark.parametrize("layout", ["head has another name", "custom code", "only the head is stored"])
def test_an_adapter_is_refused_if_it_needs_a_tie_undone_that_no_patch_can_undo(tmp_path, layout):
    model_type = "biogpt" if layout == "head has another name" else "gemma"
    base = save_tiny_model(tmp_path / "base", model_type, tie_word_embeddings=True)
    adapter, _ = save_adapter(base, target_modules=["lm_head" if "stored" in layout else "embed_tokens"])
    if layout == "custom code":
        update_json(base / "config.json", model_type="novel", auto_map={"AutoModelForCausalLM": "novel.Model"})
    if layout == "only the head is stored":
        embedding = load_file(base / "model.safetensors")["model.embed_tokens.weight"]
        update_tensors(base / "model.safetensors", {"lm_head.weight": embedding, "model.embed_tokens.weight": None})
    with pytest.raises(Refused, match="both its input embedding and its output head"):
        import_patch(adapter, base, tmp_path / "patch")


@pytest.mark.parametrize("intermediate_size", [16, 24])
def test_expert_factors_from_peft_0_18_are_transposed(tmp_path, intermediate_size):
    base = save_tiny_model(tmp_path / "base", "mixtral", intermediate_size=intermediate_size)
    adapter, adapted_model = save_adapter(base, target_modules=[], target_parameters=["experts.down_proj"])
    path = adapter / "adapter_model.safetensors"
    factors = load_file(path)
    for a_key in [key for key in factors if "lora_A" in key]:
        b_key = a_key.replace("lora_A", "lora_B")
        a = factors[a_key].reshape(3, 2, -1)
        b = factors[b_key].reshape(-1, 2, 3)
        # Reversing the axes exchanges (experts, rank, in) and (out, rank, experts).
        update_tensors(path, {a_key: b.permute(2, 1, 0).reshape(6, -1), b_key: a.permute(2, 1, 0).reshape(-1, 6)})
    update_json(adapter / "adapter_config.json", peft_version="0.18.1")
    patch = import_patch(adapter, base, tmp_path / "patch")
    assert_logits_equal(load_model(patch, base), compute_logits(adapted_model))


def test_a_stack_that_transformers_transposes_on_loading_is_edited_in_its_stored_layout(tmp_path):
    base = save_tiny_model(tmp_path / "base", "qwen3_vl_moe")
    weights = load_pretrained(base).state_dict()
    update_tensors(base / "model.safetensors", {key: weights[key].mT for key in weights if ".experts." in key})
    patch = make_patch(
        tmp_path / "patch", base, [Replace("layers.0.mlp.experts.down_proj", draw_random_array(3, 12, 16))]
    )
    expected_logits = compute_logits(load_pretrained(apply(patch, base, tmp_path / "expected").folder))
    assert_every_route_gives(expected_logits, patch, base)

    adapter, adapted_model = save_adapter(base, **EXPERTS)
    imported = import_patch(adapter, base, tmp_path / "imported")
    assert_logits_equal(load_model(imported, base), compute_logits(adapted_model))
    factors = load_file(adapter / "adapter_model.safetensors")
    exported = build_peft_adapter(imported.edits, imported.base, {}).tensors
    assert {key: array.shape for key, array in exported.items()} == {key: array.shape for key, array in factors.items()}


@pytest.mark.parametrize(
    ("model_type", "config", "dropped_keys"),
    [
        ("qwen3_moe", {}, ["mtp.fc.weight"]),
        ("glm4_moe", {}, ["model.layers.2.eh_proj.weight", "model.layers.2.self_attn.q_proj.weight"]),
        (
            "gemma4_text",
            {"num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2, "vocab_size_per_layer_input": 40},
            ["model.layers.1.self_attn.k_proj.weight"],
        ),
    ],
)
def test_a_merged_model_imports_without_the_tensors_that_transformers_drops(tmp_path, model_type, config, dropped_keys):
    base = save_tiny_model(tmp_path / "base", model_type, **config)
    update_tensors(base / "model.safetensors", {key: torch.ones(16, 16) for key in dropped_keys})
    merged_model = attach_random_lora(load_pretrained(base), target_modules=["q_proj"]).merge_and_unload()
    merged_model.save_pretrained(tmp_path / "merged")
    import_patch(tmp_path / "merged", base, tmp_path / "patch")
    assert_every_route_gives(compute_logits(merged_model), tmp_path / "patch", base)

    update_tensors(tmp_path / "merged/model.safetensors", {"model.layers.0.self_attn.k_proj.weight": None})
    with pytest.raises(Refused, match=r"it lacks layers\.0\.self_attn\.k_proj\.weight\.$"):
        import_patch(tmp_path / "merged", base, tmp_path / "incomplete")


def test_a_multimodal_base_that_was_merged_as_a_text_model_keeps_its_vision_tower(tmp_path):
    base = save_tiny_model(tmp_path / "base", "qwen3_5")
    text_model = AutoModelForCausalLM.from_pretrained(base)
    merged_model = attach_random_lora(text_model, target_modules=["down_proj"]).merge_and_unload()
    merged_model.save_pretrained(tmp_path / "merged")
    import_patch(tmp_path / "merged", base, tmp_path / "patch")
    assert_every_route_gives(compute_logits(merged_model), tmp_path / "patch", base)


def test_an_edit_to_a_dropped_tensor_is_skipped_and_one_to_a_buffer_is_applied(tmp_path):
    base = save_tiny_model(tmp_path / "base", "glm4_moe")
    update_tensors(base / "model.safetensors", {"mtp.fc.weight": torch.ones(2)})
    edits = [
        Replace("mtp.fc.weight", draw_random_array(2)),
        Replace("layers.1.mlp.gate.e_score_correction_bias", 90 * draw_random_array(3)),
    ]
    patch = make_patch(tmp_path / "patch", base, edits)
    expected_logits = compute_logits(load_pretrained(apply(patch, base, tmp_path / "expected").folder))
    assert_every_route_gives(expected_logits, patch, base)


@pytest.mark.parametrize(
    ("model_type", "config", "key", "stored_name"),
    [
        ("nemotron_h", NEMOTRON, "model.layers.1.mixer.experts.up_proj", r"experts\.2\.up_proj"),
        ("hrm_text", {}, "model.H_module.layers.0.mlp.up_proj.weight", r"mlp\.gate_up_proj"),
    ],
)
def test_applied_verifies_tensors_that_transformers_stacks_or_splits(tmp_path, model_type, config, key, stored_name):
    base = save_tiny_model(tmp_path / "base", model_type, **config)
    patch = make_patch(tmp_path / "patch", base, [Replace("lm_head.weight", draw_random_array(40, 16))])
    model = load_pretrained(base)
    with applied(model, patch):
        pass
    model.get_parameter(key).data[-1] += 1
    with pytest.raises(BaseMismatch, match=f"other values in [^ ]*{stored_name}"), applied(model, patch):
        pass


def test_a_tensor_that_transformers_splits_is_loaded_from_a_temporary_directory(tmp_path):
    base = save_tiny_model(tmp_path / "base", "hrm_text")
    name = "H_module.layers.0.mlp.gate_up_proj.weight"
    patch = make_patch(
        tmp_path / "patch", base, [Replace(name, draw_random_array(*Checkpoint(base).tensors[name].shape))]
    )
    expected_logits = compute_logits(load_pretrained(apply(patch, base, tmp_path / "expected").folder))
    assert_logits_equal(load_model(patch, base), expected_logits)


def test_load_model_explains_a_model_type_that_transformers_lacks(tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama")
    update_json(base / "config.json", model_type="novel", auto_map={"AutoModelForCausalLM": "novel.Model"})
    patch = make_patch(tmp_path / "patch", base, [Replace("norm.weight", draw_random_array(16))])
    with pytest.raises(InvalidInput, match=r"'novel'.*trust_remote_code=True"):
        load_model(patch, base)
