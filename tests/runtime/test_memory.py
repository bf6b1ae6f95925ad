import pytest
import torch
from support.tiny_models import get_tiny_model

from patchkit.checkpoint.resolve import resolve_model
from patchkit.errors import Refused
from patchkit.runtime.backend import ModelBackend
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import compute_hidden_states
from patchkit.runtime.tokens import Sample
from patchkit.training.lora import attach_lora_adapter, select_projections

FILES = {"forget": "record-0.csv", "keep": "other-records.txt"}


def limit_memory(monkeypatch, max_tokens):
    """Make any batch of more than `max_tokens` slots run out of memory."""
    run_batch = ModelBackend.run_batch

    def run_limited_batch(backend, batch):
        if len(batch.tokens) > max_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return run_batch(backend, batch)

    monkeypatch.setattr(ModelBackend, "run_batch", run_limited_batch)


def test_running_out_of_memory_lowers_the_batch_and_the_job_finishes(make_patch, monkeypatch, caplog):
    limit_memory(monkeypatch, 100)
    with caplog.at_level("INFO", "patchkit"):
        assert make_patch("fpga", FILES).passed
    assert "Trying again with 96 tokens a batch" in caplog.text


def test_memory_that_never_suffices_is_an_error_with_advice(make_patch, monkeypatch):
    limit_memory(monkeypatch, 1)
    with pytest.raises(Refused, match="--device auto"):
        make_patch("fpga", FILES)


@pytest.mark.parametrize("model_type", ["gpt2", "granitemoehybrid"])
def test_checkpointing_saves_fewer_activations_and_gives_the_same_gradients(monkeypatch, model_type):
    lm = load_language_model(resolve_model(get_tiny_model(model_type)), device="auto", dtype="float32")
    samples = [Sample(tuple(range(length, 2 * length))) for length in range(10, 40, 5)]

    def compute_gradients():
        def record_size(tensor):
            saved_sizes.append(tensor.numel())
            return tensor

        saved_sizes = []
        with attach_lora_adapter(lm, select_projections(lm, None), 2, 16, seed=0) as adapter:
            with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
                loss = compute_hidden_states(lm, samples)[:, 0].mean()
            return torch.autograd.grad(loss, adapter.parameters), sum(saved_sizes)

    expected, full_size = compute_gradients()
    limit_memory(monkeypatch, 64)
    gradients, checkpointed_size = lm.memory.retry_on_out_of_memory(compute_gradients)
    assert lm.memory.is_checkpointing
    assert checkpointed_size < full_size / 2
    torch.testing.assert_close(gradients, expected)
