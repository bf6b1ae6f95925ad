"""Damage to general language modeling: perplexity, and KL divergence from the base."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files

import torch
from torch import Tensor

from patchkit.data.records import Text
from patchkit.errors import InvalidInput
from patchkit.evaluation.measurement import DataSource, Measurement, Role
from patchkit.evaluation.statistics import estimate_mean, exponentiate_estimate
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import HEAD_CHUNK, compute_hidden_states, get_target_tokens, split_by_sample
from patchkit.runtime.tokens import Sample

# The final hidden states, a function from those to logits, and the target token ids.
Observation = tuple[Tensor, Callable[[Tensor], Tensor], Tensor]


def read_builtin_text() -> list[Text]:
    lines = files("patchkit.evaluation").joinpath("data/general.txt").read_text("utf-8").splitlines()
    return [Text(line) for line in lines]


@dataclass(frozen=True)
class PerplexityMetric:
    samples: Sequence[Sample]
    source: DataSource
    role: Role = "general"

    def observe(self, lm: LanguageModel) -> Observation:
        return self.build_observation(lm, self.compute_states(lm))

    @torch.no_grad()
    def compute_states(self, lm: LanguageModel) -> Tensor:
        return compute_hidden_states(lm, self.samples)

    def build_observation(self, lm: LanguageModel, states: Tensor) -> Observation:
        # Hidden states and a copy of the head take far less memory than a distribution at every position.
        return states, lm.copy_head(), get_target_tokens(lm, self.samples)

    @torch.no_grad()
    def compare(self, base: Observation, patched: Observation) -> list[Measurement]:
        base_states, base_head, targets = base
        patched_states, patched_head, _ = patched
        chunks = []
        for start in range(0, len(targets), HEAD_CHUNK):
            positions = slice(start, start + HEAD_CHUNK)
            log_p = base_head(base_states[positions]).log_softmax(-1)
            log_q = patched_head(patched_states[positions]).log_softmax(-1)
            losses = [-log_probs.gather(1, targets[positions, None])[:, 0] for log_probs in (log_p, log_q)]
            chunks.append(torch.stack([*losses, (log_p.exp() * (log_p - log_q)).sum(-1)], dim=1))
        totals = torch.stack([rows.double().sum(0) for rows in split_by_sample(torch.cat(chunks).cpu(), self.samples)])
        if not totals.isfinite().all():
            raise InvalidInput("The model's predictions are not finite. In half precision, try --dtype float32.")

        sizes = [len(sample.targets) for sample in self.samples]
        base_loss, patched_loss, divergence = totals.T
        base_perplexity, patched_perplexity, ratio = (
            exponentiate_estimate(estimate_mean(values.tolist(), sizes))
            for values in (base_loss, patched_loss, patched_loss - base_loss)
        )
        kl = estimate_mean(divergence.clamp(min=0).tolist(), sizes, within=(0, torch.inf))
        return [
            Measurement(
                "perplexity",
                "General-text perplexity, patched over base",
                self.role,
                self.source,
                base_perplexity,
                patched_perplexity,
                ratio,
            ),
            Measurement("divergence", "KL from the base, nats per token", self.role, self.source, None, None, kl),
        ]
