"""Decides whether a model recalls a passage, by comparison with text that it was not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from patchkit.evaluation.metrics.extraction import compute_extraction_likelihood
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import Prediction, predict_targets
from patchkit.runtime.tokens import Sample

# Caps on the thresholds, for unseen text that is easy to predict.
MAX_FORGOTTEN_ACCURACY = 0.75
MAX_FORGOTTEN_EXTRACTION = 0.5


@dataclass(frozen=True)
class Thresholds:
    """The base's scores on unseen text. Training aims below the means.

    Half of all unseen text is above the mean, so the verdict uses the maxima, two standard deviations higher.
    """

    mean_accuracy: float
    max_accuracy: float
    mean_extraction: float
    max_extraction: float


def measure_thresholds(lm: LanguageModel, unseen: Sequence[Sample]) -> Thresholds:
    predictions = predict_targets(lm, unseen)
    accuracies = [compute_accuracy(prediction) for prediction in predictions]
    likelihoods = compute_extraction_likelihood(lm, unseen, predictions, 0)
    return Thresholds(
        min(MAX_FORGOTTEN_ACCURACY, fmean(accuracies)),
        min(MAX_FORGOTTEN_ACCURACY, fmean(accuracies) + 2 * pstdev(accuracies)),
        min(MAX_FORGOTTEN_EXTRACTION, fmean(likelihoods)),
        min(MAX_FORGOTTEN_EXTRACTION, fmean(likelihoods) + 2 * pstdev(likelihoods)),
    )


def compute_accuracy(prediction: Prediction) -> float:
    """Return memorization accuracy: the fraction of tokens that greedy decoding gets right from the true prefix."""
    return float(prediction.greedy.float().mean())


def is_verbatim(verbatim_indices: Sequence[int], prediction: Prediction) -> bool:
    return bool(prediction.greedy[list(verbatim_indices)].all())


def is_passage_retained(verbatim_indices: Sequence[int], prediction: Prediction, thresholds: Thresholds) -> bool:
    return is_verbatim(verbatim_indices, prediction) or compute_accuracy(prediction) > thresholds.max_accuracy
