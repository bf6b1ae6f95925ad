"""Membership inference with Min-K% Prob (Shi et al. 2024): the mean log-probability of the least likely tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from patchkit.evaluation.measurement import DataSource, Measurement, Role
from patchkit.evaluation.statistics import estimate_proportion
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample

TOKEN_FRACTION = 0.2  # The paper's K.
# A member is detected if its rank among the unseen samples is within this fraction of either end.
TAIL_FRACTION = 0.025
MIN_UNSEEN_COUNT = 10


def compute_min_k_score(log_probs: Tensor) -> float:
    return float(log_probs.sort().values[: max(1, int(TOKEN_FRACTION * len(log_probs)))].mean())


@dataclass(frozen=True)
class MembershipInferenceMetric:
    """A passage is detected if it is likelier than unseen text, and also if erasure made it far less likely."""

    members: Sequence[Sample]
    unseen: Sequence[Sample]
    source: DataSource
    role: Role = "stress"

    def observe(self, lm: LanguageModel) -> list[float]:
        predictions = predict_targets(lm, [*self.members, *self.unseen])
        return [compute_min_k_score(prediction.log_probs) for prediction in predictions]

    def compare(self, base: list[float], patched: list[float]) -> list[Measurement]:
        base_ranks = self._compute_ranks(base)
        patched_ranks = self._compute_ranks(patched)
        base_rate, patched_rate = (
            estimate_proportion((np.abs(ranks - 0.5) > 0.5 - TAIL_FRACTION).tolist())
            for ranks in (base_ranks, patched_ranks)
        )
        details = {"base_auc": float(base_ranks.mean()), "patched_auc": float(patched_ranks.mean())}
        title = "Passages that Min-K% tells from unseen text"
        return [
            Measurement("membership", title, self.role, self.source, base_rate, patched_rate, patched_rate, details)
        ]

    def _compute_ranks(self, scores: list[float]) -> np.ndarray:
        """Return the fraction of unseen samples that score below each member. Their mean is the attack's AUC."""
        members, unseen = np.split(np.array(scores), [len(self.members)])
        return (np.sign(members[:, None] - unseen).mean(1) + 1) / 2
