"""Fine-tuning on related text that lacks the answers, to see whether they come back (PISCES, appendix D.2)."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, pairwise

import torch
from torch import Tensor, nn

from patchkit.errors import InvalidInput
from patchkit.progress import log
from patchkit.runtime import distributed
from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.memory import get_decoder
from patchkit.runtime.scoring import compute_target_log_probs
from patchkit.runtime.snapshots import preserve_values
from patchkit.runtime.tokens import Sample, truncate_to_token_budget
from patchkit.training.lora import attach_lora_adapter, select_frequent_experts
from patchkit.training.trainer import Trainer, TrainingSchedule

# Full fine-tuning takes fp32 master weights, gradients and two moments, and a snapshot in the model's dtype.
FULL_TRAINING_BYTES_PER_PARAMETER = 20
# The fraction of free memory that those may take. The rest is for activations and for the patch's own snapshot.
FULL_TRAINING_FRACTION = 0.8
FALLBACK_RANK = 64
TOKENS_PER_STEP = 256


def select_rank(lm: LanguageModel, rank: int | None = None) -> int | None:
    """Return the attack's LoRA rank: `rank` if given, None if full fine-tuning fits, or `FALLBACK_RANK`.

    It depends on the memory that was free after loading, so the base and the patched model get the same attack.
    """
    if rank:
        return rank
    required_bytes: Counter[torch.device] = Counter()
    for parameter in _list_language_parameters(lm):
        required_bytes[parameter.device] += FULL_TRAINING_BYTES_PER_PARAMETER * parameter.numel()
    fits = all(
        byte_count <= FULL_TRAINING_FRACTION * lm.memory.free_bytes[device]
        for device, byte_count in required_bytes.items()
    )
    return None if all(distributed.gather_objects(fits)) else FALLBACK_RANK


def count_steps(samples: Sequence[Sample], epoch_count: int, seed: int) -> int:
    """Return the number of steps in which `fine_tune_temporarily` completes `epoch_count` epochs."""
    return sum(len(list(_iterate_batches(samples, TOKENS_PER_STEP, seed, epoch))) for epoch in range(epoch_count))


@contextmanager
def fine_tune_temporarily(
    lm: LanguageModel,
    samples: Sequence[Sample],
    steps: Sequence[int],
    *,
    learning_rate: float = 5e-5,
    tokens: int = TOKENS_PER_STEP,
    rank: int | None = None,
    seed: int = 0,
) -> Iterator[Iterator[int]]:
    """Train the current model with AdamW, on about `tokens` tokens per step, and restore it after the block.

    The iterator trains up to each of `steps` in turn and then yields it, so that the caller can measure. Every weight
    of the language model is trained, or only a LoRA adapter if `select_rank(lm, rank)` returns a rank.

        with fine_tune_temporarily(lm, encode_passages(lm, texts), [0, 8, 32]) as completed_steps:
            curve = {step: measure(lm) for step in completed_steps}
    """
    if not samples:
        raise InvalidInput("Fine-tuning requires at least one sample, and `samples` is empty.")
    batches = chain.from_iterable(_iterate_batches(samples, tokens, seed, epoch) for epoch in count())

    def iterate_losses(_: int) -> Iterator[Tensor]:
        yield -compute_target_log_probs(lm, next(batches)).mean()

    def train_to_steps(parameters: Sequence[Tensor]) -> Iterator[int]:
        schedule = TrainingSchedule(max(steps), learning_rate, warmup_steps=1)
        trainer = Trainer(parameters, schedule, partial(torch.optim.AdamW, fused=True))
        for start, stop in pairwise([0, *sorted(set(steps))]):
            for _ in trainer.run_steps(range(start + 1, stop + 1), iterate_losses, f"Fine-tuning to step {stop}"):
                pass
            yield stop

    with _prepare_parameters(lm, samples, select_rank(lm, rank), seed) as parameters:
        yield train_to_steps(parameters)


@contextmanager
def _prepare_parameters(
    lm: LanguageModel, samples: Sequence[Sample], rank: int | None, seed: int
) -> Iterator[list[Tensor]]:
    """Yield the parameters to train, and undo their effect on the model after the block."""
    if rank:
        log.info("Fine-tuning a LoRA adapter of rank %d", rank)
        projections = select_frequent_experts(lm, get_layout(lm).projections, samples)
        with attach_lora_adapter(lm, projections, rank, 2 * rank, seed) as adapter:
            yield adapter.parameters
        return
    parameters = _list_language_parameters(lm)
    with preserve_values(parameters):
        yield parameters


def _list_language_parameters(lm: LanguageModel) -> list[Tensor]:
    """Return the parameters of the decoder and the output head. A vision or audio tower gets no gradient from text."""
    modules = nn.ModuleList([get_decoder(lm.model), lm.model.get_output_embeddings()])
    return list(modules.parameters())


def _iterate_batches(samples: Sequence[Sample], token_budget: int, seed: int, epoch: int) -> Iterator[list[Sample]]:
    remaining_samples = random.Random(f"{seed} {epoch}").sample(samples, len(samples))
    while remaining_samples:
        batch = truncate_to_token_budget(remaining_samples, token_budget)
        del remaining_samples[: len(batch)]
        yield batch
