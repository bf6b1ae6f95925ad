"""Reading tokens from the device every few steps gives the results of reading them at every step."""

import warnings

import pytest
import torch
from support.devices import requires_cuda
from support.stock import assert_generations_equal_stock
from support.tiny_models import load_pretrained, load_tiny_model
from support.toy_model import GENERAL, POEM

from patchkit.checkpoint.resolve import resolve_model
from patchkit.errors import InvalidInput
from patchkit.runtime import generation
from patchkit.runtime.decoders import RowDecoder
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.snapshots import preserve_values
from patchkit.runtime.tokens import encode_text


def run_with_interval(monkeypatch, lm, interval, seed):
    monkeypatch.setattr(generation, "CPU_READ_INTERVAL", interval)
    texts = [POEM[:20], *(text[:length] for text, length in zip(GENERAL[::9], range(3, 30), strict=False))]
    calls = []

    def stop(index, tokens):
        calls.append((index, tuple(tokens)))
        return index % 3 == 1 and len(tokens) == 2

    sampler = None if seed is None else torch.Generator().manual_seed(seed)
    limits = [1 + (5 * index + 10) % 11 for index in range(len(texts))]
    return generate_tokens(lm, [encode_text(lm, text) for text in texts], limits, sampler=sampler, stop=stop), calls


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("interval", [3, 4, 100])
def test_the_read_interval_changes_neither_results_nor_stop_calls(monkeypatch, toy_lm, interval, seed):
    expected, expected_calls = run_with_interval(monkeypatch, toy_lm, 1, seed)
    assert {result.finished for result in expected} == {True, False}
    assert run_with_interval(monkeypatch, toy_lm, interval, seed) == (expected, expected_calls)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("interval", [1, 4])
def test_non_finite_logits_are_an_error_that_names_the_dtype(monkeypatch, toy_lm, interval, sampled):
    monkeypatch.setattr(generation, "CPU_READ_INTERVAL", interval)
    weight = toy_lm.model.transformer.ln_f.weight
    with preserve_values([weight]), pytest.raises(InvalidInput, match=r"not finite .* in float32"):
        weight[0] = torch.nan
        generate_tokens(toy_lm, [encode_text(toy_lm, "We saw")], 8, sampler=torch.Generator() if sampled else None)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_rows_that_finish_at_different_steps_keep_their_own_cache(model_type):
    lm = load_tiny_model(model_type)
    lm.memory.tokens = 48
    prompts = [(5, 6, *range(10 * row + 7, 10 * row + 12 + row % 5)) for row in range(14)]
    limits = [2 + 5 * row % 13 for row in range(14)]
    (decoder,) = lm.backend.build_decoders(prompts, limits)
    assert isinstance(decoder, RowDecoder)
    assert_generations_equal_stock(lm, load_pretrained(lm.checkpoint.directory), prompts, limits)


@requires_cuda
def test_cuda_generation_waits_for_the_device_only_every_few_tokens(toy_model_directory):
    lm = load_language_model(resolve_model(toy_model_directory), device="cuda")
    prompts = [encode_text(lm, POEM[:14])]
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (result,) = generate_tokens(lm, prompts, 12)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(result.tokens) == 12
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 3
