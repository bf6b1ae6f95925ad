"""What training requires of the log-odds of one sample. A residual is their excess over the requirement, in nats."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from patchkit.runtime.tokens import Sample
from patchkit.training.log_odds import TokenScores

# No token of an erased value stays above these log-odds, so that the start of a value does not elicit the rest.
MAX_TOKEN_LOG_ODDS = -4.0
# Each token of a replacement leads the next likeliest by this many nats, to be the greedy reply in other wordings too.
REPLACEMENT_MARGIN = 3.0
# A constraint is met if no token falls short of it by more than this. The step that measures that corrects it too.
TOLERANCE = 3.0
REPLACEMENT_TOLERANCE = 2.5
# A check after training allows this much more for an erasure, or it would return every value that barely met it.
CHECK_TOLERANCE = 1.5


@dataclass(frozen=True, repr=False)
class Erasure:
    """The log-odds of the targets at `indices` should sum to `target`, or with `is_upper_bound` to at most that."""

    sample: Sample
    indices: list[int]
    target: float
    is_upper_bound: bool
    is_required: ClassVar[bool] = True

    def compute_residuals(self, scores: TokenScores) -> Tensor:
        log_odds = scores.log_odds.detach()
        gap = (float(log_odds[self.indices].sum()) - self.target) / len(self.indices)
        shift = max(0, gap) if self.is_upper_bound else gap
        ceiling = max(MAX_TOKEN_LOG_ODDS, self.target / len(self.indices))
        residuals = torch.zeros_like(log_odds)
        residuals[self.indices] = (log_odds[self.indices] - ceiling).clamp(min=shift)
        return residuals

    def is_met(self, scores: TokenScores) -> bool:
        return float(self.compute_residuals(scores).max()) <= TOLERANCE

    def passes_check(self, scores: TokenScores) -> bool:
        return float(self.compute_residuals(scores).max()) <= TOLERANCE + CHECK_TOLERANCE


@dataclass(frozen=True, repr=False)
class Replacement:
    """Every target should be the greedy token. A chat's response `is_required`, and a substitute is not."""

    sample: Sample
    weight: float
    is_required: bool

    def compute_residuals(self, scores: TokenScores) -> Tensor:
        return self.weight * (scores.margins - REPLACEMENT_MARGIN).clamp(max=0)

    def is_met(self, scores: TokenScores) -> bool:
        return float(scores.margins.min()) >= REPLACEMENT_MARGIN - REPLACEMENT_TOLERANCE

    def passes_check(self, scores: TokenScores) -> bool:
        return float(scores.margins.min()) > 0


Constraint = Erasure | Replacement
