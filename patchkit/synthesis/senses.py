"""Finds the meanings of a name that a model knows, by scoring the name as an example of each of some categories.

A small model that is asked for a name's meanings gives only the most frequent one, but it recognizes the others.
"""

from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import encode_prompt_answer

# One thing can belong to several categories of a group, but not to two groups.
_CATEGORY_GROUPS = (
    ("planet",),
    ("chemical element",),
    ("god",),
    ("animal", "snake", "bird", "insect", "fish"),
    ("plant", "fruit"),
    ("programming language",),
    ("company",),
    ("country", "city", "island"),
    ("US state",),
    ("river",),
    ("sport", "game"),
)
_CONTROL_CATEGORY = "word"
# Model-written.
_PROMPT = "Kinds of things, each with an example chosen at random:\nmountain: Kilimanjaro\ntool: Chisel\n{category}:"
# The limits on the name's log-probability after a category: absolute, above the control's, and below the best one's.
MIN_LOG_PROBABILITY = -8.0
MIN_CONTROL_MARGIN = 2.0
MAX_BEST_MARGIN = 4.5


def find_senses(lm: LanguageModel, name: str) -> list[str]:
    """Return the categories that `name` belongs to, at most one from each group, likeliest first."""
    categories = [_CONTROL_CATEGORY, *(category for group in _CATEGORY_GROUPS for category in group)]
    # The newline excludes a longer name, such as "Goldfish" for "Gold".
    samples = [encode_prompt_answer(lm, _PROMPT.format(category=category), f"{name}\n") for category in categories]
    if any(len(sample.tokens) > lm.context_length for sample in samples):
        return []
    predictions = zip(categories, predict_targets(lm, samples), strict=True)
    scores = {category: float(prediction.log_probs.sum()) for category, prediction in predictions}
    senses = sorted((max(group, key=scores.__getitem__) for group in _CATEGORY_GROUPS), key=scores.__getitem__)[::-1]
    threshold = max(
        MIN_LOG_PROBABILITY, scores[_CONTROL_CATEGORY] + MIN_CONTROL_MARGIN, scores[senses[0]] - MAX_BEST_MARGIN
    )
    return [sense for sense in senses if scores[sense] >= threshold]
