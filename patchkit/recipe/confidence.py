"""One-sided 90% bounds on error rates, from stored estimates. An audit needs them without SciPy."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

CONFIDENCE = 0.9
# The half-width of a one-sided 90% bound, as a fraction of that of a two-sided 95% interval.
_WIDTH_RATIO = NormalDist().inv_cdf(CONFIDENCE) / NormalDist().inv_cdf(0.975)
# Above this many errors, the stored interval is as accurate as the exact sum and takes constant time.
_MAX_EXACT_ERRORS = 100_000


def is_bound_within(score: Mapping[str, Any], limit: float, *, is_success: bool) -> bool:
    """Return whether the upper bound on an error rate is at most `limit`.

    The error rate is `score`, or 1 − `score` if `is_success`. The bound is exact (Clopper-Pearson) for counts.
    """
    if "count" in score:
        error_count = score["n"] - score["count"] if is_success else score["count"]
        if 0 <= error_count <= min(score["n"], _MAX_EXACT_ERRORS):
            return limit >= 1 or _compute_binomial_cdf(error_count, score["n"], limit) <= 1 - CONFIDENCE
    if "interval" not in score:
        return False
    low, high = score["interval"]
    value = score["value"]
    if is_success:
        return 1 - value + _WIDTH_RATIO * (value - low) <= limit
    return value + _WIDTH_RATIO * (high - value) <= limit


def get_required_item_count(limit: float) -> int:
    """Return the smallest sample in which no error at all gives a bound within `limit`."""
    if not 0 < limit < 1:
        return 1
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-limit))


def _compute_binomial_cdf(count: int, trial_count: int, probability: float) -> float:
    if probability <= 0:
        return 1.0
    log_mass = trial_count * math.log1p(-probability)
    total = math.exp(log_mass)
    for index in range(count):
        log_mass += math.log((trial_count - index) / (index + 1) * probability / (1 - probability))
        total += math.exp(min(log_mass, 0))
    return total
