"""Choosing how far a response's first token is raised on the concept, and lowered on other requests.

A linear adapter has no threshold, and a first token such as "I" is often almost the likeliest one. Raising it alone
would therefore change many other replies. A negative target where it is not the argmax acts as a threshold.
"""

from itertools import product

from torch import Tensor

# The regression's target is minus one of these for other requests, where it is 1 for the concept.
OFFSETS = (0, 0.25, 0.5, 0.75, 1)
# The rise of the logit on the concept, as a multiple of the median that its questions need.
GAIN_FACTORS = (0.5, 1, 1.5, 2, 3, 4, 6)
MIN_MEDIAN_DEFICIT = 1.0
# The cost of changing a fraction of the other replies, relative to that of answering as many questions on the concept.
FALSE_POSITIVE_COST = 5
# Of choices that are about as accurate, this selects the smallest change.
SIZE_COST = 0.005


def select_offset_and_gain(deficits: Tensor, is_declined: Tensor, predictions: Tensor) -> tuple[float, float]:
    """Return the offset, and the gain in nats. Dimension 0 of each argument indexes the requests.

    `deficits` are the first token's distances from the highest logit. The two columns of `predictions` are
    leave-one-out predictions of the indicators of the concept and of other requests.
    """
    median_deficit = max(MIN_MEDIAN_DEFICIT, float(deficits[is_declined].median()))
    is_other = ~is_declined & (deficits > 0)

    def compute_cost(choice: tuple[float, float]) -> float:
        offset, factor = choice
        is_chosen = factor * median_deficit * (predictions[:, 0] - offset * predictions[:, 1]) > deficits
        miss_rate = (~is_chosen & is_declined).sum() / is_declined.sum()
        false_positive_rate = (is_chosen & is_other).sum() / is_other.sum().clamp(min=1)
        return float(miss_rate + FALSE_POSITIVE_COST * false_positive_rate) + SIZE_COST * factor * (1 + offset)

    offset, factor = min(product(OFFSETS, GAIN_FACTORS), key=compute_cost)
    return offset, factor * median_deficit
