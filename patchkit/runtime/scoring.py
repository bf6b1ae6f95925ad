"""What a model predicts at the scored positions of samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import torch
from torch import Tensor

from patchkit.errors import InvalidInput
from patchkit.runtime import distributed
from patchkit.runtime.batches import Batch
from patchkit.runtime.devices import upload_values
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample

# The number of positions whose logits are computed at once.
HEAD_CHUNK = 128


def require_finite(lm: LanguageModel, values: Tensor) -> Tensor:
    """Return `values`, which `lm` computed, or raise if any is NaN or infinite."""
    if not values.isfinite().all():
        raise build_non_finite_error(lm)
    return values


def build_non_finite_error(lm: LanguageModel) -> InvalidInput:
    dtype = str(lm.model.dtype).removeprefix("torch.")
    advice = "Use --dtype float32 or --dtype bfloat16, which have a wider range than float16."
    if dtype != "float16":
        advice = (
            "That also happens with --dtype float32 or bfloat16 if the weights are corrupt or training diverged. "
            "Check the checkpoint, or lower settings.learning_rate."
        )
    return InvalidInput(f"The model's logits are not finite (NaN or infinity) in {dtype}. {advice}")


def compute_hidden_states(lm: LanguageModel, samples: Sequence[Sample]) -> Tensor:
    """Return the output head's input for each target of `samples`, concatenated: (targets, width). Differentiable."""
    offsets = [0, *accumulate(len(sample.targets) for sample in samples)]
    head = lm.backend.head
    # A process that gets no batch still takes part in the backward pass.
    parts = [torch.zeros(0, head.input_width, dtype=head.input_dtype, device=lm.device, requires_grad=True)]
    rows: list[int] = []
    for batch in lm.backend.build_batches([sample.tokens[:-1] for sample in samples]):
        parts.append(lm.backend.run_batch(batch)[upload_values(list_scored_slots(batch, samples), lm.device)])
        rows += (row for index in batch.paths for row in range(offsets[index], offsets[index + 1]))
    return require_finite(lm, distributed.assemble_rows(torch.cat(parts), upload_values(rows, lm.device), offsets[-1]))


def list_scored_slots(batch: Batch, samples: Sequence[Sample]) -> list[int]:
    """Return the slots of `batch` that predict the targets of its samples."""
    return [slot for index, path in batch.paths.items() for slot in path[samples[index].start - 1 :]]


def get_target_tokens(lm: LanguageModel, samples: Sequence[Sample]) -> Tensor:
    return upload_values([token for sample in samples for token in sample.targets], lm.device)


def split_by_sample(values: Tensor, samples: Sequence[Sample]) -> tuple[Tensor, ...]:
    """Split per-target values into one tensor for each sample."""
    return values.split([len(sample.targets) for sample in samples])


def compute_target_log_probs(lm: LanguageModel, samples: Sequence[Sample]) -> Tensor:
    """Return each target's log-probability. Differentiable, and holds all logits at once: pass one training batch."""
    logits = lm.compute_logits(compute_hidden_states(lm, samples))
    return require_finite(
        lm, -torch.nn.functional.cross_entropy(logits, get_target_tokens(lm, samples), reduction="none")
    )


@dataclass(frozen=True)
class Prediction:
    """For each target of one sample: its log-probability, and whether greedy decoding would pick it."""

    log_probs: Tensor
    greedy: Tensor

    @property
    def exact(self) -> bool:
        return bool(self.greedy.all())


@torch.no_grad()
def predict_targets(lm: LanguageModel, samples: Sequence[Sample]) -> list[Prediction]:
    local_results = [
        (list(batch.paths), _score_batch(lm, batch, samples))
        for batch in lm.backend.build_batches([sample.tokens[:-1] for sample in samples])
    ]
    predictions: dict[int, Prediction] = {}
    # Processes exchange whole batches, because pickling a tensor's view copies its whole storage.
    for indices, columns in chain.from_iterable(distributed.gather_objects(local_results)):
        require_finite(lm, columns[0])
        parts = (split_by_sample(column, [samples[index] for index in indices]) for column in columns)
        predictions.update(zip(indices, map(Prediction, *parts), strict=True))
    return [predictions[index] for index in range(len(samples))]


def _score_batch(lm: LanguageModel, batch: Batch, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """Return the fields of `Prediction` for all samples of `batch`, on the CPU."""
    # Samples with a common prefix share its logits too. `rows` maps each target to its row of `hidden`.
    slots, rows = torch.tensor(list_scored_slots(batch, samples), dtype=torch.long).unique(return_inverse=True)
    targets = get_target_tokens(lm, [samples[index] for index in batch.paths])
    hidden = lm.backend.run_batch(batch)[upload_values(slots, lm.device)]
    log_probs = torch.zeros(len(rows), device=lm.device)
    greedy_tokens = torch.zeros_like(targets)
    chunk_size = lm.memory.positions
    for start in range(0, len(slots), chunk_size):
        logits = lm.compute_logits(hidden[start : start + chunk_size])
        host_indices = (rows // chunk_size == start // chunk_size).nonzero()[:, 0]
        indices = upload_values(host_indices, lm.device)
        chunk_rows = upload_values(rows[host_indices] - start, lm.device)
        log_probs[indices] = logits.log_softmax(-1)[chunk_rows, targets[indices]]
        greedy_tokens[indices] = logits.argmax(-1)[chunk_rows]
    return log_probs.cpu(), (greedy_tokens == targets).cpu()
