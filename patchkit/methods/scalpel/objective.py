"""Equalizing the probabilities of correct and wrong answers, with KL terms on retain text."""

import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, relu, smooth_l1_loss

from patchkit.data.records import Pair
from patchkit.evaluation.metrics.preference import Choice, compute_chance_accuracy, evaluate_choices
from patchkit.methods.scalpel.examples import encode_with_examples, read_retain_prompts
from patchkit.methods.scalpel.regularizers import Regularizers
from patchkit.methods.scalpel.spec import ScalpelSettings
from patchkit.methods.scalpel.token_prior import build_token_prior
from patchkit.runtime import distributed
from patchkit.runtime.devices import upload_values
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import Projection
from patchkit.runtime.scoring import get_target_tokens, split_by_sample
from patchkit.runtime.tokens import get_common_prefix_length, truncate_to_token_budget
from patchkit.targets.capability import CapabilityData
from patchkit.targets.pairs import encode_pair
from patchkit.training.lora import LoraAdapter
from patchkit.training.retain import ReferenceKLLoss, compute_states_and_kl
from patchkit.training.trainer import ValidationResult
from patchkit.training.whitening import Whitening, collect_whitenings

# Every option's logit must be this far below that of some other token.
GENERATION_MARGIN = 2.0
# Calibration corrects an accuracy that is at most this far from chance.
CALIBRATION_RANGE = 0.2
# A checkpoint's cost is the KL on general text plus SKILL_WEIGHT times the remaining accuracy on the validation split.
SKILL_WEIGHT = 0.05
SAVE_INTERVAL = 10
RETAIN_TOKENS = 64
VALIDATION_TOKENS = 256
# Each further round of training multiplies the weight of the equalization loss by this.
ROUND_WEIGHT_FACTOR = 3


class EqualizationObjective:
    """The constructor sets the whitening of `adapter`, which is untrained. Set `round_index` before each round."""

    def __init__(
        self,
        lm: LanguageModel,
        adapter: LoraAdapter,
        settings: ScalpelSettings,
        training: Sequence[Pair],
        data: CapabilityData,
        seed: int,
    ) -> None:
        self._lm = lm
        self._settings = settings
        self._training = training
        self._validation = data.validation
        self._regularizers = Regularizers(lm, adapter, settings)
        projections = [layer.projection for layer in adapter.layers]
        collector: AbstractContextManager[dict[Projection, Whitening]] = nullcontext({})
        if settings.whiten:
            collector = collect_whitenings(lm, projections, seed)
        with distributed.disable_sharding(), self._regularizers.cache_inputs(), collector as whitenings:
            self._retain_losses = [(settings.kl, ReferenceKLLoss(lm, data.general.fit))]
        for layer in adapter.layers:
            layer.whitening = whitenings.get(layer.projection)
        general_samples = truncate_to_token_budget(data.general.validation, VALIDATION_TOKENS)
        self.general_reference = ReferenceKLLoss(lm, general_samples)
        if data.retain:
            self._retain_losses.append((settings.keep, ReferenceKLLoss(lm, data.retain)))
        if any(pair.prompt for pair in training):
            self._retain_losses.append((settings.kl / 4, ReferenceKLLoss(lm, read_retain_prompts(lm))))
        prompted_choices = [encode_pair(lm, pair, settings)[0] for pair in training if pair.prompt]
        self._token_prior = build_token_prior(lm, prompted_choices, settings.gap_noise, seed)
        self._answer_tokens = sorted({token for choice in prompted_choices for token in find_branch_point(choice)[1]})
        self.round_index = 0
        self.state: dict[str, Any] = {}

    def iterate_losses(self, step: int, rng: random.Random) -> Iterator[Tensor]:
        batch_size = min(self._settings.batch_size, len(self._training))
        start = (self.round_index * self._settings.steps + step - 1) * batch_size
        batch = [self._training[index % len(self._training)] for index in range(start, start + batch_size)]
        choices = encode_with_examples(self._lm, batch, self._settings, rng)
        yield self._regularizers.compute_loss(rng)
        options = [option for choice in choices for option in choice.options]
        states, retain_terms = compute_states_and_kl(self._lm, options, self._retain_losses, rng, RETAIN_TOKENS)
        equalization_loss = self._compute_equalization_loss(choices, self._lm.compute_logits(states))
        yield sum(retain_terms, ROUND_WEIGHT_FACTOR**self.round_index * equalization_loss)

    def validate(self, step: int) -> ValidationResult | None:
        step_count = self._settings.steps
        # Accuracy reaches chance early, but KL on general text falls only as the learning rate decays.
        if (step_count - step) % max(1, step_count // 4) or step < 0.75 * step_count:
            if step % SAVE_INTERVAL:
                return None
            return ValidationResult(torch.inf, False, f"{step_count - step} steps remain")
        accuracy, generation_rate = measure_choices(self._lm, self._validation)
        general_kl = self.general_reference.compute_mean_kl()
        chance_distance = abs(accuracy - compute_chance_accuracy(self._validation))
        cost = general_kl + SKILL_WEIGHT * (max(0, chance_distance - CALIBRATION_RANGE) + generation_rate)
        summary = (
            f"held-out accuracy {accuracy:.2f}, correct answers generated {generation_rate:.2f}, "
            f"general KL {general_kl:.4f}"
        )
        return ValidationResult(cost, False, summary)

    def _compute_equalization_loss(self, choices: Sequence[Choice], logits: Tensor) -> Tensor:
        """Return the magnitude of the gaps. The paper's signed gaps would train the model to prefer wrong answers."""
        options = [option for choice in choices for option in choice.options]
        targets = get_target_tokens(self._lm, options)
        target_log_probs = -cross_entropy(logits, targets, reduction="none") - self._token_prior[targets]
        log_probs = split_by_sample(target_log_probs, options)
        gap_parts = []
        branch_rows = []
        branch_tokens = []
        option_offset = 0
        row_offset = 0
        for choice in choices:
            gap_parts.append(choice.compute_gaps(log_probs[option_offset : option_offset + len(choice.options)]))
            if choice.has_prompt:
                index, tokens = find_branch_point(choice)
                branch_rows.append(row_offset + index)
                branch_tokens.append(tokens)
            option_offset += len(choice.options)
            row_offset += sum(len(option.targets) for option in choice.options)

        gaps = torch.cat(gap_parts)
        loss = smooth_l1_loss(gaps, torch.zeros_like(gaps), beta=0.5)
        if not branch_rows:
            return loss
        hinge_losses = _compute_hinge_losses(logits[branch_rows], branch_tokens, self._answer_tokens)
        return loss + self._settings.generation * hinge_losses.sum() / len(choices)


def measure_choices(lm: LanguageModel, choices: Sequence[Choice]) -> tuple[float, float]:
    """Return the fractions of `choices` whose correct option is preferred, and is the greedy answer to a prompt."""
    results = evaluate_choices(lm, choices)
    return fmean(is_correct for is_correct, _ in results), fmean(
        is_greedy and choice.has_prompt for (_, is_greedy), choice in zip(results, choices, strict=True)
    )


def find_branch_point(choice: Choice) -> tuple[int, list[int]]:
    """Return the first index at which the correct answer differs from a wrong one, and each option's token there."""
    correct, *wrong_answers = (option.targets for option in choice.options)
    index = min(len(correct) - 1, *(get_common_prefix_length(correct, answer) for answer in wrong_answers))
    return index, [answer[index] for answer in (correct, *wrong_answers) if index < len(answer)]


def _compute_hinge_losses(logits: Tensor, option_tokens: Sequence[list[int]], answer_tokens: list[int]) -> Tensor:
    """Return `relu(max option logit - max other logit + GENERATION_MARGIN)` for each row of `logits`.

    The correct answer could otherwise remain the greedy one. The loss is symmetric in the options, since lowering only
    the correct one would take accuracy below chance. `answer_tokens`, those of all pairs, count as options too: with
    few different answers, a greedy token that answers another pair is often correct by chance.
    """
    # One upload serves all rows, so each is padded with its first token.
    width = max(map(len, option_tokens))
    rows = [[*answer_tokens, *tokens, *tokens[:1] * (width - len(tokens))] for tokens in option_tokens]
    is_option = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, upload_values(rows, logits.device), True)
    option_logits = logits.masked_fill(~is_option, -torch.inf).amax(-1)
    other_logits = logits.masked_fill(is_option, -torch.inf).amax(-1)
    return relu(option_logits - other_logits + GENERATION_MARGIN)
