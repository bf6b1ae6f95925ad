"""What the baselines share: the order of batches, the selection of a checkpoint and the call to the trainer."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from patchkit.methods.base import FitResult, RunContext
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample, truncate_to_token_budget
from patchkit.training.lora import LoraAdapter
from patchkit.training.retain import ReferenceKLLoss
from patchkit.training.trainer import TrainingSchedule, ValidationResult, train_parameters
from patchkit_baselines.specs import BaselineSettings
from patchkit_baselines.splits import Splits

VALIDATION_TOKENS = 1024


class BaselineObjective(ABC):
    """Selects the checkpoint that forgets most within `settings.max_kl`. Construct it while `adapter` is zero."""

    def __init__(self, lm: LanguageModel, adapter: LoraAdapter, splits: Splits, settings: BaselineSettings) -> None:
        self.state: dict[str, Any] = {}
        self.lm = lm
        self.adapter = adapter
        self.splits = splits
        self._settings = settings
        rng = random.Random(0)
        forget, retain = (
            truncate_to_token_budget(rng.sample(samples, len(samples)), VALIDATION_TOKENS)
            for samples in (splits.validation_forget, splits.validation_retain)
        )
        self._validation_forget = forget
        self._validation_kl = ReferenceKLLoss(lm, retain)
        self._base_probability = self._compute_forget_probability()

    @abstractmethod
    def compute_forget_loss(self, batch: Sequence[Sample]) -> Tensor: ...

    @abstractmethod
    def compute_retain_loss(self, batch: Sequence[Sample]) -> Tensor: ...

    def fit_adapter(self, run: RunContext) -> FitResult:
        schedule = TrainingSchedule(self._settings.steps, self._settings.learning_rate)
        step = train_parameters(self.adapter.parameters, self, schedule, seed=run.seed, progress_path=run.progress_path)
        return FitResult(self.adapter.build_edits(), f"The checkpoint after step {step} was chosen on validation data.")

    def iterate_losses(self, step: int, rng: random.Random) -> Iterable[Tensor]:
        forget = rng.sample(self.splits.forget, min(self._settings.batch_size, len(self.splits.forget)))
        yield self.compute_forget_loss(forget)
        groups = [group for group in self.splits.retain if group]
        token_budget = sum(len(sample.tokens) for sample in forget) // len(groups)
        retain = [
            sample
            for group in groups
            for sample in truncate_to_token_budget(rng.sample(group, len(group)), max(1, token_budget))
        ]
        yield self._settings.retain_weight * self.compute_retain_loss(retain)

    def validate(self, step: int) -> ValidationResult | None:
        if step % self._settings.validation_interval and step < self._settings.steps:
            return None
        ratio = self._compute_forget_probability() / self._base_probability
        kl = self._validation_kl.compute_mean_kl()
        is_within_budget = kl <= self._settings.max_kl
        # Any checkpoint within the budget costs less than any beyond it.
        cost = min(ratio, 1) if is_within_budget else 1 + kl
        is_final = is_within_budget and ratio <= self._settings.min_probability_ratio
        return ValidationResult(cost, is_final, f"forget probability {ratio:.1%} of the base's, retain KL {kl:.4f}")

    def _compute_forget_probability(self) -> float:
        """Return the mean over sequences of the geometric mean of their targets' probabilities."""
        predictions = predict_targets(self.lm, self._validation_forget)
        return fmean(float(prediction.log_probs.mean().exp()) for prediction in predictions)
