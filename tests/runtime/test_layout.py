import pytest
import torch
from support.model_types import DENSE
from support.tiny_models import MODEL_TYPES, load_tiny_model

from patchkit.runtime.activations import compute_activation_averages
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.layout import get_layout
from patchkit.runtime.projection_hooks import register_projection_hooks
from patchkit.runtime.projections import ProjectionRole
from patchkit.runtime.scoring import compute_target_log_probs
from patchkit.runtime.tokens import Sample
from patchkit.training.lora import attach_lora_adapter

pytestmark = pytest.mark.usefixtures("one_thread")

TOKEN_IDS = torch.arange(260, 292).view(2, 16)
MLP_OUTPUT_NAMES = {
    "gpt2": ["mlp.c_proj.weight"],
    "gpt_neox": ["mlp.dense_4h_to_h.weight"],
    "phi": ["fc2.weight"],
    "opt": ["fc2.weight"],
    "lfm2": ["w2.weight"],
    "granitemoehybrid": ["experts.down_proj", "shared_mlp.output_linear.weight"],
}
POST_NORM_TYPES = {"glm4", "olmo2", "olmo3", *(name for name in MODEL_TYPES if name.startswith("gemma"))}
_SMALL = {key: value for key, value in DENSE.items() if key not in ("head_dim", "num_key_value_heads")}
# Types whose experts do not follow the usual conventions: rows of a 2-D stack, and a module for each product.
OTHER_EXPERT_CONFIGS = {
    "dbrx": {
        "vocab_size": 512,
        "d_model": 32,
        "n_heads": 4,
        "n_layers": 2,
        "initializer_range": 0.1,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 24, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "jetmoe": _SMALL | {"num_key_value_heads": 2, "kv_channels": 8, "num_local_experts": 4},
}


@torch.no_grad()
def compute_logits(lm):
    return lm.model(input_ids=TOKEN_IDS, use_cache=False).logits


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_roles_match_the_parameter_names(model_type):
    lm = load_tiny_model(model_type)
    layout = get_layout(lm)
    names = {name for name, _ in lm.model.named_parameters() if "vis" not in name and "projector" not in name}
    suffixes = tuple(MLP_OUTPUT_NAMES.get(model_type, ["down_proj", "down_proj.weight"]))
    outputs = layout.find_projections(ProjectionRole.MLP_OUTPUT)
    assert {output.parameter_name for output in outputs} == {name for name in names if name.endswith(suffixes)}
    assert all((output.post_norm is not None) == (model_type in POST_NORM_TYPES) for output in outputs)
    assert {projection.layer for projection in layout.find_projections(ProjectionRole.MLP_INPUT)} == {
        output.layer for output in outputs
    }
    assert layout.layer_count == lm.config.num_hidden_layers
    for projection in layout.projections:
        assert projection.parameter_name in names
        assert f".{projection.layer}." in projection.parameter_name
        assert projection.short_name not in ("gate", "router", "shared_expert_gate")
        assert (projection.expert is not None) == (".experts." in projection.parameter_name)


@pytest.mark.parametrize(("model_type", "offset"), [("gemma2", 1), ("olmo2", 0)])
def test_the_post_norm_gain_is_measured_for_both_conventions(model_type, offset):
    output = get_layout(load_tiny_model(model_type)).find_projections(ProjectionRole.MLP_OUTPUT)[0]
    weight = output.post_norm.weight.uniform_(0.5, 1.5)
    torch.testing.assert_close(output.compute_post_norm_gain(), offset + weight)


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral", "gpt_oss", "llama4_text", *OTHER_EXPERT_CONFIGS])
def test_nested_hooks_equal_the_edits_that_they_describe(model_type):
    lm = load_tiny_model(model_type, **OTHER_EXPERT_CONFIGS.get(model_type, {}))
    layout = get_layout(lm)
    assert layout.find_projections(ProjectionRole.MLP_OUTPUT)
    projections = {projection: projection for projection in layout.projections if projection.expert in (None, 1, 2)}
    torch.manual_seed(0)
    a = {projection: 0.1 * torch.randn(2, projection.input_width) for projection in projections}
    b = {projection: 0.1 * torch.randn(projection.output_width, 2) for projection in projections}
    indices = torch.tensor([5, 2])
    base_logits = compute_logits(lm)
    with (
        register_projection_hooks(projections, lambda key, call: call.inputs @ a[key].T @ b[key].T),
        register_projection_hooks(projections, lambda key, call: call.inputs[..., indices] @ b[key].T),
    ):
        hooked_logits = compute_logits(lm)
    assert torch.equal(compute_logits(lm), base_logits)
    assert not torch.allclose(hooked_logits, base_logits, atol=1e-2)
    edits = [projection.build_low_rank_edit(a[projection], b[projection]) for projection in projections]
    edits += [projection.build_row_edit(indices, b[projection].T) for projection in projections]
    with apply_edits_temporarily(lm.model, layout.convert_edits(edits), lm.checkpoint.base):
        torch.testing.assert_close(compute_logits(lm), hooked_logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["llama", "granitemoehybrid", "llama4_text", "qwen3_5_moe"])
@pytest.mark.parametrize("start", [0, 2])
def test_averages_of_a_batch_equal_those_of_its_sequences(model_type, start):
    lm = load_tiny_model(model_type)
    projections = {projection: projection for projection in get_layout(lm).projections}
    samples = [Sample(tuple(range(first, first + length))) for first, length in [(20, 12), (50, 10), (90, 11)]]

    def sum_inputs(samples):
        averages = compute_activation_averages(
            lm, samples, projections, lambda _, inputs, __: {"input": inputs.sum(0)}, start=start
        )
        token_count = sum(len(sample.tokens) - 1 - start for sample in samples)
        return token_count * torch.cat(list(averages["input"].values()))

    torch.testing.assert_close(sum_inputs(samples), sum(sum_inputs([sample]) for sample in samples), atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text"])
def test_gradient_checkpointing_leaves_the_layout_and_expert_gradients_unchanged(model_type):
    def compute_gradients(lm):
        projections = [projection for projection in get_layout(lm).projections if projection.expert == 1]
        with attach_lora_adapter(lm, projections, 2, 4, seed=0) as adapter:
            loss = compute_target_log_probs(lm, [Sample(tuple(range(20, 50)))]).mean()
            return torch.autograd.grad(loss, [layer.b for layer in adapter.layers])

    checkpointed_lm = load_tiny_model(model_type)
    errors = [torch.OutOfMemoryError()]

    def fail_once():
        if errors:
            raise errors.pop()

    checkpointed_lm.memory.retry_on_out_of_memory(fail_once)
    assert checkpointed_lm.memory.is_checkpointing
    expected = compute_gradients(load_tiny_model(model_type))
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(compute_gradients(checkpointed_lm), expected)


def test_the_averages_of_experts_add_up_to_the_layer_output():
    lm = load_tiny_model("mixtral")
    experts = {output: output for output in get_layout(lm).find_projections(ProjectionRole.MLP_OUTPUT)[:4]}
    layer_outputs = []
    with lm.model.model.layers[0].mlp.register_forward_hook(lambda *call: layer_outputs.append(call[2])):
        lm.model(input_ids=torch.tensor([[7, 8, 9]]))
    samples = [Sample((7, 8, 9, 10))]
    averages = compute_activation_averages(lm, samples, experts, lambda _, __, outputs: {"output": outputs.sum(0)})
    torch.testing.assert_close(sum(averages["output"].values()), layer_outputs[0][0].mean(0))
