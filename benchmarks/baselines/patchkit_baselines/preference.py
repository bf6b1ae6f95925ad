"""NPO (Zhang et al. 2024, arXiv 2404.05868) and SimNPO (Fan et al. 2024, arXiv 2410.07163), with a KL retain loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from patchkit.methods.base import FitResult, RunContext
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import compute_target_log_probs, split_by_sample
from patchkit.runtime.tokens import Sample
from patchkit.training.lora import LoraAdapter, attach_lora_adapter, select_frequent_experts, select_projections
from patchkit.training.retain import ReferenceKLLoss
from patchkit_baselines.objective import BaselineObjective
from patchkit_baselines.specs import NpoSettings, SimNpoSettings
from patchkit_baselines.splits import Splits, build_splits


def compute_npo_loss(log_likelihoods: Tensor, reference_log_likelihoods: Tensor, beta: float) -> Tensor:
    """Return the mean of −(2/β) log σ(−β log(π(y|x) / π_ref(y|x))). Both tensors are (sequences,)."""
    return -2 / beta * logsigmoid(-beta * (log_likelihoods - reference_log_likelihoods)).mean()


def compute_simnpo_loss(log_likelihoods: Tensor, lengths: Tensor, beta: float, gamma: float) -> Tensor:
    """Return the mean of −(2/β) log σ(−(β/|y|) log π(y|x) − γ). Both tensors are (sequences,)."""
    return -2 / beta * logsigmoid(-beta * log_likelihoods / lengths - gamma).mean()


class _PreferenceObjective(BaselineObjective):
    def __init__(
        self, lm: LanguageModel, adapter: LoraAdapter, splits: Splits, settings: NpoSettings | SimNpoSettings
    ) -> None:
        super().__init__(lm, adapter, splits, settings)
        self._loss_settings = settings
        self._retain_kl = ReferenceKLLoss(lm, [sample for group in splits.retain for sample in group])

    def compute_forget_loss(self, batch: Sequence[Sample]) -> Tensor:
        settings = self._loss_settings
        if isinstance(settings, SimNpoSettings):
            lengths = torch.tensor([len(sample.targets) for sample in batch], device=self.lm.device)
            return compute_simnpo_loss(self._compute_log_likelihoods(batch), lengths, settings.beta, settings.gamma)
        with torch.no_grad(), self.adapter.scale_outputs(0):
            reference = self._compute_log_likelihoods(batch)
        # Dividing by the mean length gives this loss the scale of the per-token retain loss.
        mean_length = sum(len(sample.targets) for sample in batch) / len(batch)
        return compute_npo_loss(self._compute_log_likelihoods(batch), reference, settings.beta) / mean_length

    def compute_retain_loss(self, batch: Sequence[Sample]) -> Tensor:
        return self._retain_kl.compute_kl(batch).mean()

    def _compute_log_likelihoods(self, batch: Sequence[Sample]) -> Tensor:
        log_probs = split_by_sample(compute_target_log_probs(self.lm, batch), batch)
        return torch.stack([values.sum() for values in log_probs])


def fit_edits(lm: LanguageModel, data: Any, settings: NpoSettings | SimNpoSettings, run: RunContext) -> FitResult:
    splits = build_splits(lm, data, settings)
    projections = select_frequent_experts(lm, select_projections(lm, None), splits.forget)
    with attach_lora_adapter(lm, projections, settings.rank, 2 * settings.rank, run.seed) as adapter:
        return _PreferenceObjective(lm, adapter, splits, settings).fit_adapter(run)
