"""Continuing many prompts at once, each of which leaves its batch when it finishes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor

from patchkit.runtime import distributed
from patchkit.runtime.decoders import Decoder
from patchkit.runtime.devices import upload_values
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import build_non_finite_error
from patchkit.runtime.tokens import Tokens

# The steps between reads of their tokens. A read waits for the device; tokens past a sequence's end are wasted work.
CPU_READ_INTERVAL = 1
ACCELERATOR_READ_INTERVAL = 4
# Read in place of a token that was chosen from NaN or infinite logits.
_INVALID_TOKEN = -1


@dataclass
class Continuation:
    tokens: list[int] = field(default_factory=list)
    finished: bool = False  # It ended with an EOS token or by `stop`, and not at the length limit.


@torch.no_grad()
def generate_tokens(
    lm: LanguageModel,
    prompts: Sequence[Tokens],
    lengths: int | Sequence[int],
    *,
    sampler: torch.Generator | None = None,
    temperature: float = 1.0,
    stop: Callable[[int, list[int]], bool] | None = None,
) -> list[Continuation]:
    """Continue each prompt greedily or, given a CPU `sampler`, by sampling.

    `stop(index, tokens)` can end a continuation early. End-of-sequence tokens are not returned.
    """
    limits = [lengths] * len(prompts) if isinstance(lengths, int) else lengths
    # Drawn in advance, so that a sample does not depend on how the prompts are batched.
    draws = torch.rand(len(prompts), max(limits, default=0), generator=sampler) if sampler else None
    generation = _Generation(lm, limits, draws, temperature, stop)
    with lm.backend.packed_weights.activate():
        for decoder in lm.backend.build_decoders(prompts, limits):
            generation.run_decoder(decoder)
    return distributed.merge_results(generation.results)


@dataclass
class _Generation:
    """`limits`, the rows of `draws` and `results` are indexed by prompt."""

    lm: LanguageModel
    limits: Sequence[int]
    draws: Tensor | None
    temperature: float
    stop: Callable[[int, list[int]], bool] | None
    results: dict[int, Continuation] = field(default_factory=dict)

    def run_decoder(self, decoder: Decoder) -> None:
        device = self.lm.device
        active = decoder.indices
        self.results |= {index: Continuation() for index in active}
        logits = decoder.run_prompts()
        read_interval = CPU_READ_INTERVAL if device.type == "cpu" else ACCELERATOR_READ_INTERVAL
        unread_indices: list[int] = []
        unread_tokens: list[Tensor] = []
        for step in count():
            next_tokens = self._choose_tokens(logits, active, step)
            unread_indices += active
            unread_tokens.append(next_tokens.where(logits.amax(-1).isfinite(), _INVALID_TOKEN))
            rows = [row for row, index in enumerate(active) if step + 1 < self.limits[index]]
            if len(unread_tokens) == read_interval or not rows:
                self._record_tokens(unread_indices, torch.cat(unread_tokens).tolist())
                unread_indices.clear()
                unread_tokens.clear()
                rows = [row for row in rows if not self.results[active[row]].finished]
            if not rows:
                return
            if len(rows) < len(active):
                active = [active[row] for row in rows]
                next_tokens = next_tokens[upload_values(rows, device)]
                decoder.select_rows(rows)
            logits = decoder.run_step(next_tokens)

    def _choose_tokens(self, logits: Tensor, active: list[int], step: int) -> Tensor:
        if self.draws is None:
            return logits.argmax(-1)
        # Inverting the distribution function needs one random number a row, and not one for every token.
        draws = upload_values(self.draws[active, step], logits.device, torch.float32)
        cumulative = (logits if self.temperature == 1 else logits / self.temperature).softmax(-1).cumsum_(-1)
        tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])[:, 0]
        # NaN sorts past the end, and the next step may embed the token before the host has read it.
        return tokens.clamp_(max=logits.shape[1] - 1)

    def _record_tokens(self, indices: Sequence[int], tokens: Sequence[int]) -> None:
        """Append each token to the continuation at its index, in order, unless that has finished."""
        end_tokens = _get_end_tokens(self.lm)
        for index, token in zip(indices, tokens, strict=True):
            result = self.results[index]
            if result.finished:
                continue
            if token == _INVALID_TOKEN:
                raise build_non_finite_error(self.lm)
            if token in end_tokens:
                result.finished = True
                continue
            result.tokens.append(token)
            result.finished = self.stop is not None and self.stop(index, result.tokens)


def _get_end_tokens(lm: LanguageModel) -> set[int]:
    configured = lm.model.generation_config.eos_token_id
    return {lm.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
