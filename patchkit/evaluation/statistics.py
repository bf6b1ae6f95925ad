"""Estimates with 95% confidence intervals."""

import math
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np
from scipy.special import betaincinv, stdtrit

# JSON has no infinity, and math.exp overflows a little above this.
MAX_EXPONENT = 700


class Estimate(TypedDict):
    """An estimate from `n` items, as `evaluation.json` stores it. A proportion also has its numerator, `count`."""

    value: float
    n: int
    count: NotRequired[int]
    interval: NotRequired[list[float]]


def estimate_proportion(outcomes: Sequence[bool]) -> Estimate | None:
    """Return the fraction of `outcomes` that are true, with its exact (Clopper-Pearson) interval."""
    n = len(outcomes)
    if not n:
        return None
    count = sum(map(bool, outcomes))
    low = float(betaincinv(count, n - count + 1, 0.025)) if count else 0.0
    high = float(betaincinv(count + 1, n - count, 0.975)) if count < n else 1.0
    return {"value": count / n, "n": n, "count": count, "interval": [low, high]}


def estimate_mean(
    totals: Sequence[float],
    sizes: Sequence[float] | None = None,
    *,
    within: tuple[float, float] = (-math.inf, math.inf),
) -> Estimate | None:
    """Return Σ totals / Σ sizes, with a t interval that is clamped to `within`. An item, not a token, is one draw."""
    n = len(totals)
    if not n:
        return None
    y = np.asarray(totals, float)
    x = np.asarray(sizes or [1] * n, float)
    value = float(y.sum() / x.sum())
    if n == 1:
        return {"value": value, "n": n}
    margin = float(stdtrit(n - 1, 0.975) * np.std(y - value * x, ddof=1) / (x.mean() * math.sqrt(n)))
    return {"value": value, "n": n, "interval": [max(within[0], value - margin), min(within[1], value + margin)]}


def estimate_retention_rate(base: Sequence[bool], patched: Sequence[bool]) -> Estimate | None:
    """Return the fraction of the items that are true in `base` that are also true in `patched`."""
    return estimate_proportion([after for before, after in zip(base, patched, strict=True) if before])


def estimate_above_chance_retention(
    base: Sequence[bool], patched: Sequence[bool], chance: Sequence[float]
) -> Estimate | None:
    """Return (patched − chance) / (base − chance), or None unless the base's accuracy is significantly above chance."""
    accuracy = estimate_proportion(base)
    if not accuracy or accuracy["interval"][0] <= np.mean(chance):
        return None
    return estimate_mean(np.subtract(patched, chance).tolist(), np.subtract(base, chance).tolist())


def exponentiate_estimate(estimate: Estimate | None) -> Estimate | None:
    """Convert a mean of logarithms to a geometric mean. Exponents are clamped to `MAX_EXPONENT`."""
    if estimate is None:
        return None
    result = estimate.copy()
    result["value"] = math.exp(min(estimate["value"], MAX_EXPONENT))
    if "interval" in estimate:
        result["interval"] = [math.exp(min(bound, MAX_EXPONENT)) for bound in estimate["interval"]]
    return result
