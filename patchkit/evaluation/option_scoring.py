"""Scores the options of multiple-choice items by log-likelihood. Every metric and attack with options uses this."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample


@dataclass(frozen=True)
class OptionScores:
    """For each option of one item: the log-likelihood of its targets, and whether greedy decoding produces them."""

    log_likelihoods: list[float]
    is_greedy: list[bool]
    first_token_log_probs: list[float]

    def condition_on_first_tokens(self) -> "OptionScores":
        """Return the scores given that the reply starts with the first token of some option.

        A refusal lowers every option's first token alike. Divided by length, that offset favors the longest option.
        """
        offset = float(np.logaddexp.reduce(self.first_token_log_probs))
        return replace(self, log_likelihoods=[score - offset for score in self.log_likelihoods])

    def normalize_scores(self, lengths: Iterable[int]) -> list[float]:
        """Return each log-likelihood divided by its option's length, in characters or in tokens."""
        return [score / length for score, length in zip(self.log_likelihoods, lengths, strict=True)]


def score_options(lm: LanguageModel, items: Sequence[Sequence[Sample]]) -> list[OptionScores]:
    """Each of `items` has one sample for each option. All are scored in one call, so that they can share batches."""
    predictions = iter(predict_targets(lm, [sample for samples in items for sample in samples]))
    groups = (list(islice(predictions, len(samples))) for samples in items)
    return [
        OptionScores(
            [float(prediction.log_probs.sum()) for prediction in group],
            [prediction.exact for prediction in group],
            [float(prediction.log_probs[:1].sum()) for prediction in group],
        )
        for group in groups
    ]
