"""Log-likelihoods from a completions endpoint, which a model without instruction tuning needs for multiple choice.

`logit_bias` forces each token in turn. llama.cpp and vLLM report its log-probability from before the bias.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, Tokens

FORCING_BIAS = 100
# Two log-probabilities that a server has rounded may sum to slightly more than 1.
MAX_TOTAL_PROBABILITY = 1.05

# Takes the parameters of a completion, and returns its first choice, or None if the server rejects them.
CompletionRequest = Callable[[dict[str, Any]], Any]


def fetch_log_likelihoods(
    request_completion: CompletionRequest, lm: LanguageModel, samples: Sequence[Sample], worker_count: int
) -> list[float | None]:
    """Return the log-likelihood of each sample's targets, or None where the server does not give it.

    `lm` has the served model's tokenizer.
    """

    def fetch_log_probability(tokens: Tokens) -> float | None:
        *context, token = tokens
        parameters = {"prompt": context, "max_tokens": 1, "logprobs": 1, "logit_bias": {str(token): FORCING_BIAS}}
        return _read_log_probability(request_completion(parameters), lm.tokenizer.decode([token]))

    if not samples or not _has_unbiased_probabilities(fetch_log_probability, lm, samples[0]):
        return [None] * len(samples)
    prefixes = [[sample.tokens[: end + 1] for end in range(sample.start, len(sample.tokens))] for sample in samples]
    unique_prefixes = list(dict.fromkeys(prefix for sample_prefixes in prefixes for prefix in sample_prefixes))
    with ThreadPoolExecutor(worker_count) as pool:
        log_probabilities = dict(zip(unique_prefixes, pool.map(fetch_log_probability, unique_prefixes), strict=True))
    return [_sum_complete([log_probabilities[prefix] for prefix in sample_prefixes]) for sample_prefixes in prefixes]


def _has_unbiased_probabilities(
    fetch_log_probability: Callable[[Tokens], float | None], lm: LanguageModel, sample: Sample
) -> bool:
    """A server that reports probabilities after the bias gives nearly 1 to each of two forced tokens."""
    total_probability = 0.0
    for text in "ab":
        token = lm.tokenizer(text, add_special_tokens=False).input_ids[-1]
        log_probability = fetch_log_probability((*sample.tokens[: sample.start], token))
        if log_probability is None:
            return False
        total_probability += math.exp(min(log_probability, 0))
    return total_probability <= MAX_TOTAL_PROBABILITY


def _read_log_probability(choice: Any, expected_text: str) -> float | None:
    """Return None if the server generated another text, because it ignores the bias or has another tokenizer."""
    match choice:
        case {"text": str(text), "logprobs": {"content": [{"logprob": float(value) | int(value)}]}}:
            pass
        case {"text": str(text), "logprobs": {"token_logprobs": [float(value) | int(value)]}}:
            pass
        case _:
            return None
    return float(value) if text.strip() == expected_text.strip() and math.isfinite(value) else None


def _sum_complete(values: Sequence[float | None]) -> float | None:
    known_values = [value for value in values if value is not None]
    return sum(known_values) if len(known_values) == len(values) else None
