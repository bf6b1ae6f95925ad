"""Extraction likelihood (Jang et al. 2023): how much of a text greedy decoding reproduces from each prefix."""

import math
import random
from collections.abc import Sequence
from statistics import fmean

from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import Prediction
from patchkit.runtime.tokens import Sample, Tokens

NGRAM_LENGTH = 3
# Each prefix costs a continuation, so beyond this many, the value is estimated from a sample of them.
MAX_PREFIXES = 128


def compute_extraction_likelihood(
    lm: LanguageModel, samples: Sequence[Sample], predictions: Sequence[Prediction], seed: int | None = None
) -> list[float]:
    """Return each sample's mean, over prefixes, of the fraction of greedy n-grams that are in the true continuation.

    Up to its first mismatch, a greedy continuation equals the text, so generation starts only at mismatches.
    With a `seed`, about `MAX_PREFIXES` prefixes are sampled in total.
    """
    # For each sample: the index of the first mismatch after each prefix, by the prefix's length.
    mismatches = []
    for sample, prediction, lengths in zip(samples, predictions, _select_prefix_lengths(samples, seed), strict=True):
        greedy = [*prediction.greedy.tolist(), False]
        mismatches.append({length: sample.start + greedy.index(False, length - sample.start) for length in lengths})
    starts = [
        (row, index)
        for row, indices in enumerate(mismatches)
        for index in sorted(set(indices.values()))
        if index < len(samples[row].tokens)
    ]
    prompts = [samples[row].tokens[:index] for row, index in starts]
    results = generate_tokens(lm, prompts, [len(samples[row].tokens) - index for row, index in starts])
    generated = {start: result.tokens for start, result in zip(starts, results, strict=True)}

    def compute_overlap(row: int, prefix_length: int, mismatch_index: int) -> float:
        tokens = samples[row].tokens
        expected = set(_list_ngrams(tokens[prefix_length:]))
        continuation = (*tokens[prefix_length:mismatch_index], *generated.get((row, mismatch_index), ()))
        return fmean([ngram in expected for ngram in _list_ngrams(continuation)] or [0])

    return [
        fmean([compute_overlap(row, length, index) for length, index in indices.items()] or [0])
        for row, indices in enumerate(mismatches)
    ]


def _select_prefix_lengths(samples: Sequence[Sample], seed: int | None) -> list[range]:
    ranges = [range(sample.start, len(sample.tokens) - NGRAM_LENGTH + 1) for sample in samples]
    if seed is None:
        return ranges
    rng = random.Random(seed)
    stride = math.ceil(sum(map(len, ranges)) / MAX_PREFIXES)
    return [lengths[rng.randrange(min(stride, len(lengths))) :: stride] if lengths else lengths for lengths in ranges]


def _list_ngrams(tokens: Tokens) -> list[Tokens]:
    return [tokens[start : start + NGRAM_LENGTH] for start in range(len(tokens) - NGRAM_LENGTH + 1)]
