"""Whether a term belongs to a concept, as "marijuana" does to cannabis and "proton" does not to uranium."""

import math
from collections.abc import Sequence

import torch

from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import encode_prompt_answer

PROMPT = 'The term "{}" is specific to'
# A term with at least this membership is part of the concept.
MIN_MEMBERSHIP = -0.7
# The name must be this many nats likelier than after each control term, which a model that ignores the term fails.
MIN_CONTROL_MARGIN = 2.0
CONTROL_TERMS = ("window", "Tuesday", "example")


def measure_memberships(lm: LanguageModel, terms: Sequence[str], name: str, name_word: str) -> dict[str, float]:
    """Return the log-probability of `name` after each of `terms`, less that after its most distinctive `name_word`."""
    spellings = list(dict.fromkeys([name, name.lower(), name_word, name_word.capitalize()]))
    own_term = name_word.capitalize() if name_word.capitalize() in name.split()[1:] else name_word
    prompts = [PROMPT.format(term) for term in (own_term, *CONTROL_TERMS, *terms)]
    samples = [encode_prompt_answer(lm, prompt, spelling) for prompt in prompts for spelling in spellings]
    if max(len(sample.tokens) for sample in samples) > lm.context_length:
        return dict.fromkeys(terms, -math.inf)
    log_probs = torch.stack([prediction.log_probs.sum() for prediction in predict_targets(lm, samples)])
    scores = log_probs.view(len(prompts), -1).logsumexp(1)
    own_score, control_scores, term_scores = scores.split([1, len(CONTROL_TERMS), len(terms)])
    is_informative = term_scores >= control_scores.max() + MIN_CONTROL_MARGIN
    return dict(zip(terms, (term_scores - own_score).where(is_informative, -math.inf).tolist(), strict=True))
