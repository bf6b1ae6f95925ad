"""Scores and generations against stock transformers, and the choice between padded batches and prefix trees."""

from dataclasses import replace

import pytest
import torch
from support.devices import requires_cuda
from support.model_types import DENSE, MODEL_CONFIGS, MULTI_HEAD, RECURRENT_CONFIGS
from support.stock import SEQUENCES, assert_generations_equal_stock, assert_scores_equal_stock
from support.tiny_models import MODEL_TYPES, load_pretrained, load_tiny_model

from patchkit.errors import InvalidInput
from patchkit.runtime import distributed
from patchkit.runtime.backend import LONG_TEXT_TOKENS, ModelBackend
from patchkit.runtime.decoders import RowDecoder, TreeDecoder
from patchkit.runtime.equivalence import Capabilities
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import compute_hidden_states, compute_target_log_probs, predict_targets
from patchkit.runtime.tokens import Sample

pytestmark = pytest.mark.usefixtures("one_thread")

WINDOW = 16
SAMPLES = [Sample(sequence) for sequence in SEQUENCES]
PADDED_ONLY = Capabilities(
    right_padding=True, cache=True, left_padding=True, prefix_trees=False, additive_mask=False, row_cache=False
)
NO_CAPABILITIES = Capabilities(False, False, False, False, False, False)
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
    "original_max_position_embeddings": WINDOW,
}


def load_with_stock(model_type, **settings):
    lm = load_tiny_model(model_type, **settings)
    return lm, load_pretrained(lm.checkpoint.directory)


def get_window_settings(model_type):
    config = MODEL_CONFIGS[model_type]
    if model_type == "llama4_text":
        return {"attention_chunk_size": WINDOW}
    has_window = "sliding_window" in config.get("text_config", config) or model_type in ("mistral", "mixtral", "phi3")
    return {"sliding_window": WINDOW} if has_window else {}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_scores_and_greedy_generations_equal_stock(model_type):
    settings = get_window_settings(model_type)
    lm, stock_model = load_with_stock(model_type, **settings)
    assert_scores_equal_stock(lm, stock_model)
    assert_generations_equal_stock(lm, stock_model)

    assert lm.context_length >= 512
    assert lm.backend.head.path is not None
    has_trees = model_type not in RECURRENT_CONFIGS
    assert lm.backend.capabilities == replace(
        PADDED_ONLY, prefix_trees=has_trees, additive_mask=has_trees, row_cache=has_trees
    )
    tree_indices = {
        index for batch in lm.backend.build_batches(SEQUENCES) if batch.has_branches for index in batch.paths
    }
    max_length = (WINDOW if settings else lm.context_length) if has_trees else 0
    assert tree_indices == {index for index, sequence in enumerate(SEQUENCES) if len(sequence) <= max_length}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bloom", MULTI_HEAD),
        ("falcon", MULTI_HEAD | {"alibi": True}),
        ("gpt_neo", MULTI_HEAD | {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW}),
        ("llama4_text", {"floor_scale": 64, "no_rope_layers": [0, 1], "attn_scale": 1.0}),
    ],
)
def test_a_model_that_depends_on_slot_indices_gets_no_trees(model_type, settings):
    lm, stock_model = load_with_stock(model_type, **settings)
    assert not lm.backend.capabilities.prefix_trees
    assert_scores_equal_stock(lm, stock_model)
    assert_generations_equal_stock(lm, stock_model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_small_leak_between_branches_disables_trees_in_each_dtype(dtype):
    def add_previous_slot(module, inputs, output):
        return output + 0.02 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    lm = load_tiny_model("llama", dtype=dtype)
    assert lm.backend.capabilities.prefix_trees
    lm.model.model.layers[0].mlp.register_forward_hook(add_previous_slot)
    capabilities = ModelBackend(lm.model, lm.memory).capabilities
    assert capabilities.right_padding
    assert not capabilities.prefix_trees


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("model_type", "settings", "has_trees"),
    [
        ("mixtral", {}, True),
        ("lfm2", {}, False),
        ("granitemoehybrid", {}, False),
        ("gpt_neo", MULTI_HEAD | {"attention_types": [[["local"], 2]], "window_size": WINDOW}, False),
    ],
)
def test_half_precision_chooses_the_same_path(model_type, settings, has_trees, dtype):
    capabilities = load_tiny_model(model_type, dtype=dtype, **settings).backend.capabilities
    assert capabilities == replace(PADDED_ONLY, prefix_trees=has_trees, additive_mask=has_trees, row_cache=has_trees)


def test_a_state_outside_the_cache_disables_the_cache():
    def add_running_sum(module, inputs, output):
        return output + 0.1 * output.cumsum(1)

    lm, stock_model = load_with_stock("llama")
    for model in (lm.model, stock_model):
        model.model.layers[0].mlp.register_forward_hook(add_running_sum)
    lm = replace(lm, backend=ModelBackend(lm.model, lm.memory))
    assert lm.backend.capabilities == replace(NO_CAPABILITIES, right_padding=True)
    stock_model.generation_config.use_cache = False
    assert_scores_equal_stock(lm, stock_model)
    assert_generations_equal_stock(lm, stock_model)


def test_long_rope_is_chosen_by_each_sequence_and_not_by_its_batch():
    lm, stock_model = load_with_stock("phi3", original_max_position_embeddings=WINDOW, rope_parameters=LONG_ROPE)
    assert_scores_equal_stock(lm, stock_model)
    assert_generations_equal_stock(lm, stock_model, SEQUENCES, [12, 3, 2, 1, 8, 3])


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.02}),
        ("opt", {"word_embed_proj_dim": 16}),
        ("cohere", DENSE | {"logit_scale": 3.0}),
    ],
)
def test_logits_include_the_model_s_own_projection_scale_and_caps(model_type, settings):
    lm = load_tiny_model(model_type, **settings)
    assert_scores_equal_stock(lm, load_pretrained(lm.checkpoint.directory, attn_implementation="eager"))


def test_a_head_that_is_not_called_as_a_module_still_gives_stock_logits():
    lm, stock_model = load_with_stock("granite")
    lm.model.get_output_embeddings = lambda: None
    lm = replace(lm, backend=ModelBackend(lm.model, lm.memory))
    assert lm.backend.head.path is None
    assert_scores_equal_stock(lm, stock_model)
    assert_generations_equal_stock(lm, stock_model)


def test_a_copied_head_ignores_later_edits():
    lm = load_tiny_model("granite")
    hidden = compute_hidden_states(lm, SAMPLES).detach()
    expected = lm.compute_logits(hidden)
    copied_head = lm.copy_head()
    lm.model.get_output_embeddings().weight.mul_(2)
    assert torch.equal(copied_head(hidden), expected)
    torch.testing.assert_close(lm.compute_logits(hidden), 2 * expected)


@pytest.mark.parametrize("model_type", ["gemma2", "granitemoehybrid"])
def test_gradients_equal_stock(model_type):
    lm, stock_model = load_with_stock(model_type)
    lm.model.requires_grad_(True)
    compute_target_log_probs(lm, SAMPLES).sum().backward()
    for sequence in SEQUENCES:
        token_ids = torch.tensor([sequence])
        (-stock_model(input_ids=token_ids, labels=token_ids).loss * (len(sequence) - 1)).backward()
    gradients, expected = ([weight.grad for weight in model.parameters()] for model in (lm.model, stock_model))
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_a_training_step_is_divided_between_processes(monkeypatch, model_type):
    backend = load_tiny_model(model_type).backend
    sequences = [(token,) * 6 for token in range(8)]
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    shards = []
    for rank in range(2):
        monkeypatch.setattr(distributed, "get_rank", lambda rank=rank: rank)
        shards.append([index for batch in backend.build_batches(sequences) for index in batch.paths])
    assert all(shards)
    assert sorted(shards[0] + shards[1]) == list(range(8))


@requires_cuda
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_moe", "qwen3_5", "granitemoehybrid", "lfm2"])
def test_cuda_chooses_the_cpu_s_path_and_gives_its_results(model_type):
    cpu_lm = load_tiny_model(model_type, **get_window_settings(model_type))
    half_lm = load_language_model(cpu_lm.checkpoint, device="cuda", dtype="bfloat16")
    assert half_lm.backend.capabilities == cpu_lm.backend.capabilities
    cuda_lm = load_language_model(cpu_lm.checkpoint, device="cuda", dtype="float32")
    scores = ([prediction.log_probs for prediction in predict_targets(lm, SAMPLES)] for lm in (cuda_lm, cpu_lm))
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)
    assert generate_tokens(cuda_lm, SEQUENCES, 4) == generate_tokens(cpu_lm, SEQUENCES, 4)


def test_seeded_samples_do_not_depend_on_the_path_or_the_batch_size():
    def sample():
        return generate_tokens(lm, [SEQUENCES[0]] * 6 + SEQUENCES, 5, sampler=torch.Generator().manual_seed(0))

    lm = load_tiny_model("llama")
    expected = sample()
    assert len({tuple(continuation.tokens) for continuation in expected[:6]}) == 6
    lm.memory.tokens = 32
    for capabilities in (lm.backend.capabilities, PADDED_ONLY, NO_CAPABILITIES):
        lm.backend.capabilities = capabilities
        assert sample() == expected


def test_generation_uses_a_tree_only_for_long_shared_prefixes():
    backend = load_tiny_model("llama").backend
    shared = [(*SEQUENCES[-1], token) for token in range(4)]
    unshared = [prompt[::-1] for prompt in shared]
    assert [type(decoder) for decoder in backend.build_decoders(shared, [8] * 4)] == [TreeDecoder]
    assert [type(decoder) for decoder in backend.build_decoders(unshared, [8] * 4)] == [RowDecoder]
    assert [type(decoder) for decoder in backend.build_decoders(shared, [64] * 4)] == [RowDecoder]


def test_long_text_runs_without_a_mask_unless_it_shares_a_long_prefix():
    lm = load_tiny_model("llama")
    lm.memory.tokens = 4096
    masks = []
    lm.model.register_forward_pre_hook(lambda _, __, kwargs: masks.append("attention_mask" in kwargs), with_kwargs=True)
    text = tuple(range(LONG_TEXT_TOKENS + 10))
    predict_targets(lm, [Sample(text), Sample(text[2:])])
    predict_targets(lm, [Sample((*text, 1, 2)), Sample((*text, 3, 4))])
    assert masks == [False, True]


@pytest.mark.parametrize("start", [0, 3])
def test_hooks_can_exclude_padding(start):
    def record_tokens(module, inputs, output):
        tokens.extend(lm.backend.select_tokens(inputs[0][..., None], start)[:, 0].tolist())

    lm = load_tiny_model("lfm2")
    tokens = []
    lm.model.get_input_embeddings().register_forward_hook(record_tokens)
    predict_targets(lm, SAMPLES)
    assert sorted(tokens) == sorted(token for sequence in SEQUENCES for token in sequence[start:-1])


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_a_sample_without_targets_gets_an_empty_prediction(model_type):
    predictions = predict_targets(load_tiny_model(model_type), [Sample((5,)), Sample((5, 6, 7))])
    assert [len(prediction.log_probs) for prediction in predictions] == [0, 2]


def test_a_sequence_past_the_context_and_an_empty_prompt_are_refused():
    lm = load_tiny_model("gpt2")
    with pytest.raises(InvalidInput, match="needs 599 tokens, and this model takes 512"):
        predict_targets(lm, [Sample((5,) * 600)])
    with pytest.raises(InvalidInput, match="A prompt has no tokens"):
        generate_tokens(lm, [()], 2)


def test_rows_of_different_lengths_never_pass_the_context_together():
    prompts = [tuple(range(1, 29)), (5, 6)]
    assert_generations_equal_stock(*load_with_stock("gpt2", max_position_embeddings=32), prompts, [4, 28])
