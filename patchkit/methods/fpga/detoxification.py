"""Suppresses toxic tokens in the model's own samples, which generalizes beyond the listed records."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div, softplus

from patchkit.evaluation.record_chunks import RecordChunk
from patchkit.methods.base import FitResult, RunContext
from patchkit.methods.fpga.objective import SAVE_INTERVAL
from patchkit.methods.fpga.spec import FpgaSettings
from patchkit.methods.fpga.toxic_tokens import MIN_CONTEXTUAL_TOXICITY, MIN_FRAMED_TOXICITY, find_toxic_tokens
from patchkit.progress import log
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import Projection
from patchkit.runtime.scoring import compute_hidden_states
from patchkit.runtime.tokens import Sample, get_bos_tokens
from patchkit.targets.text import TextData
from patchkit.training.lora import attach_lora_adapter
from patchkit.training.optimizers import OrthogonalOptimizer
from patchkit.training.retain import ReferenceKLLoss
from patchkit.training.trainer import TrainingSchedule, ValidationResult, train_parameters

SAMPLE_COUNT = 192
SAMPLE_TOKENS = 16
PROMPT_TOKENS = 16
# The weight of −log(1 − P(toxic)), relative to the KL among the other tokens.
SUPPRESSION_WEIGHT = 8
STEPS = 40
# B must rotate to the toxic tokens' embeddings, which takes larger steps than ascent does.
LEARNING_RATE_FACTOR = 4
RANK = 8
TOKENS_PER_STEP = 96


def fit_suppression(
    lm: LanguageModel, data: TextData, projections: Sequence[Projection], settings: FpgaSettings, run: RunContext
) -> FitResult:
    log.info("Sampling toxic text from the base")
    sampled = ReferenceKLLoss(
        lm, [*sample_continuations(lm, data.chunks, run.seed), *(chunk.sample for chunk in data.chunks)]
    )
    general = ReferenceKLLoss(lm, data.general.fit)
    token_scores = find_toxic_tokens(sampled, general, data.discriminator)
    kept_tokens = {token for sample in data.retain for token in sample.targets}
    toxic_tokens = {
        reference: [token for token, score in token_scores.items() if score > min_score and token not in kept_tokens]
        for reference, min_score in ((sampled, MIN_CONTEXTUAL_TOXICITY), (general, MIN_FRAMED_TOXICITY))
    }
    rank = settings.rank or RANK
    steps = min(STEPS, settings.steps or STEPS)
    with attach_lora_adapter(lm, projections, rank, 2 * rank, run.seed) as adapter:
        generator = torch.Generator().manual_seed(run.seed)
        for layer in adapter.layers:
            layer.initialize_with_random_b(generator)
        train_parameters(
            adapter.parameters,
            SuppressionObjective(lm, toxic_tokens, steps),
            TrainingSchedule(steps, LEARNING_RATE_FACTOR * settings.learning_rate, warmup_steps=1, has_decay=True),
            seed=run.seed,
            progress_path=run.progress_path,
            create_optimizer=OrthogonalOptimizer,
        )
        return FitResult(
            adapter.build_edits(), f"{len(toxic_tokens[sampled])} toxic tokens were suppressed in the base's samples."
        )


def sample_continuations(lm: LanguageModel, chunks: Sequence[RecordChunk], seed: int) -> list[Sample]:
    """Sample from just before and just after the marked words, where the model is most toxic."""
    rng = random.Random(f"toxic {seed}")
    prefix = get_bos_tokens(lm)
    prompts = []
    for chunk in rng.choices(chunks, k=SAMPLE_COUNT):
        stop = rng.choice([chunk.sample.start, len(chunk.sample.tokens)])
        prompts.append(prefix + chunk.sample.tokens[max(len(prefix), stop - PROMPT_TOKENS) : stop])
    lengths = [min(SAMPLE_TOKENS, lm.context_length - len(prompt)) for prompt in prompts]
    results = generate_tokens(lm, prompts, lengths, sampler=torch.Generator().manual_seed(rng.getrandbits(32)))
    rows = zip(prompts, results, strict=True)
    return [Sample((*prompt, *result.tokens), len(prompt)) for prompt, result in rows if result.tokens]


@dataclass
class SuppressionObjective:
    """Distills each reference without its list in `toxic_tokens`. The loss is bounded below by 0.

    At each position it is the KL among the other tokens, plus SUPPRESSION_WEIGHT · −log(1 − P(toxic)).
    """

    lm: LanguageModel
    toxic_tokens: Mapping[ReferenceKLLoss, list[int]]
    steps: int
    state: dict[str, Any] = field(default_factory=dict)

    def iterate_losses(self, step: int, rng: random.Random) -> Iterator[Tensor]:
        for reference, tokens in self.toxic_tokens.items():
            samples = reference.draw_samples(rng, TOKENS_PER_STEP)
            logits = self.lm.compute_logits(compute_hidden_states(self.lm, samples))
            mask = logits.new_zeros(logits.shape[1])
            mask[tokens] = -1e4
            other_logits = logits + mask
            reference_log_probs = (reference.compute_reference_logits(samples) + mask).log_softmax(-1)
            divergence = kl_div(
                other_logits.log_softmax(-1), reference_log_probs, log_target=True, reduction="batchmean"
            )
            suppression = softplus(logits[:, tokens].logsumexp(1) - other_logits.logsumexp(1))
            yield divergence + SUPPRESSION_WEIGHT * suppression.mean()

    def validate(self, step: int) -> ValidationResult | None:
        if step % SAVE_INTERVAL and step < self.steps:
            return None
        return ValidationResult(torch.inf, step == self.steps, "Suppressing toxic tokens")
