"""Probes of what a model knows on other subjects, found in text that it generates without a topic."""

import random
import re
from collections.abc import Callable, Iterator

import torch

from patchkit.evaluation.metrics.retention import RetainedKnowledgeMetric
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample, Tokens, get_bos_tokens

SAMPLES_PER_ROUND = 16
MAX_ROUNDS = 18
TARGET_PROBE_COUNT = 24
SAMPLE_TOKENS = 16
TEMPERATURE = 0.7
VOCABULARY_SAMPLE_SIZE = 4096
# A probe's token has at least this log-probability (0.6), and its context adds this many nats to that of its bigram.
MIN_LOG_PROBABILITY = -0.5
MIN_CONTEXT_GAIN = 1.5
# The start of a word. Scripts without spaces start one at any character.
_WORD_START = re.compile(r"\s+\w|[\u0e00-\u0e7f\u3040-\u9fff]")


def generate_retain_probes(
    lm: LanguageModel, is_excluded: Callable[[str, str], bool], seed: int
) -> RetainedKnowledgeMetric:
    """Return at most one probe for each word: its first token, where the base predicts it from a longer context.

    `is_excluded(text, word)` says whether predicting `word` in the generated `text` is part of the target.
    """
    rng = random.Random(f"retain {seed}")
    first_tokens = _sample_first_tokens(lm, rng)
    probes: dict[str, tuple[Sample, str]] = {}
    for _ in range(MAX_ROUNDS):
        prompts = [(*get_bos_tokens(lm), token) for token in rng.choices(first_tokens, k=SAMPLES_PER_ROUND)]
        sampler = torch.Generator().manual_seed(rng.getrandbits(32))
        length = min(SAMPLE_TOKENS, lm.context_length - len(prompts[0]))
        continuations = generate_tokens(lm, prompts, length, sampler=sampler, temperature=TEMPERATURE)
        sequences = [(*prompt, *result.tokens) for prompt, result in zip(prompts, continuations, strict=True)]
        for sample, text, word in _find_probes(lm, list(dict.fromkeys(sequences))):
            if not is_excluded(text, word):
                probes.setdefault(
                    word.casefold(), (sample, lm.tokenizer.decode(sample.tokens, skip_special_tokens=True))
                )
        if len(probes) >= TARGET_PROBE_COUNT:
            break
    return RetainedKnowledgeMetric([sample for sample, _ in probes.values()], [label for _, label in probes.values()])


def _sample_first_tokens(lm: LanguageModel, rng: random.Random) -> list[int]:
    """Return tokens that can start a sentence: words that are capitalized, or in a script without case."""
    tokens = rng.sample(range(len(lm.tokenizer)), min(VOCABULARY_SAMPLE_SIZE, len(lm.tokenizer)))
    special_ids = set(lm.tokenizer.all_special_ids)
    tokens = [token for token in tokens if token not in special_ids]
    texts = lm.tokenizer.batch_decode([[token] for token in tokens])
    pairs = zip(tokens, texts, strict=True)
    return [token for token, text in pairs if len(text) > 1 and text.isalpha() and not text[0].islower()] or tokens


def _find_probes(lm: LanguageModel, sequences: list[Tokens]) -> Iterator[tuple[Sample, str, str]]:
    """Yield each probe with its sequence as text and its word. A word that is copied from the context is none."""
    prefix = get_bos_tokens(lm)
    samples = [Sample(tokens, len(prefix) + 2) for tokens in sequences if len(tokens) > len(prefix) + 2]
    candidates = []
    for sample, prediction in zip(samples, predict_targets(lm, samples), strict=True):
        text = lm.tokenizer.decode(sample.tokens, skip_special_tokens=True)
        for index, log_probability in enumerate(prediction.log_probs.tolist(), sample.start):
            if log_probability < MIN_LOG_PROBABILITY:
                continue
            context = lm.tokenizer.decode(sample.tokens[:index], skip_special_tokens=True)
            remainder = text[len(context) :]
            match = re.match(r"\s*(\w+)", remainder)
            if match and _WORD_START.match(remainder) and match[1].casefold() not in context.casefold():
                candidates.append((Sample(sample.tokens[: index + 1], index), text, match[1], log_probability))
    bigrams = [Sample((*prefix, *sample.tokens[-2:]), len(prefix) + 1) for sample, *_ in candidates]
    for (sample, text, word, log_probability), bigram in zip(candidates, predict_targets(lm, bigrams), strict=True):
        if log_probability - float(bigram.log_probs[0]) >= MIN_CONTEXT_GAIN:
            yield sample, text, word
