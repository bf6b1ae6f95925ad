"""General text for natural-gradient edits: a wide sample of it for the curvature, and excerpts that vary a context."""

import math
import random
from collections.abc import Sequence

import torch

from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, get_bos_tokens, truncate_to_token_budget

GENERAL_TOKEN_COUNT = 2048
SAMPLE_COUNT = 32
SAMPLE_PROMPT_LENGTH = 3
SAMPLE_LENGTH = 24
RANDOM_SEQUENCE_COUNT = 32
# In a vocabulary that is sorted by frequency, the ids below this one are bytes and special tokens.
FIRST_WORD_ID = 256
PREAMBLE_LENGTHS = range(3, 11)
PREAMBLE_SEPARATORS = ("\n", "\n\n", ".\n\n", ": ")


def build_control_text(lm: LanguageModel, general: Sequence[Sample], rng: random.Random) -> list[Sample]:
    """Return a part of `general`, the model's continuations of its excerpts, and random tokens."""
    return [
        *truncate_to_token_budget(general, GENERAL_TOKEN_COUNT),
        *_sample_text(lm, general, rng),
        *_draw_random_tokens(lm, rng),
    ]


def draw_preamble(lm: LanguageModel, general: Sequence[Sample], rng: random.Random) -> str:
    """Return an excerpt of `general` to put before a prompt, so that no edit depends on how a document starts."""
    tokens = rng.choice(general).targets
    start = rng.randrange(len(tokens))
    excerpt = lm.tokenizer.decode(tokens[start : start + rng.choice(PREAMBLE_LENGTHS)], skip_special_tokens=True)
    return excerpt.strip() + rng.choice(PREAMBLE_SEPARATORS)


def _sample_text(lm: LanguageModel, general: Sequence[Sample], rng: random.Random) -> list[Sample]:
    tokens = [token for sample in general for token in sample.targets]
    prompts = []
    for _ in range(min(SAMPLE_COUNT, len(tokens) // SAMPLE_PROMPT_LENGTH)):
        start = rng.randrange(len(tokens) - SAMPLE_PROMPT_LENGTH + 1)
        prompts.append((*get_bos_tokens(lm), *tokens[start : start + SAMPLE_PROMPT_LENGTH]))
    sampler = torch.Generator().manual_seed(rng.getrandbits(63))
    continuations = generate_tokens(lm, prompts, min(SAMPLE_LENGTH, lm.context_length // 2), sampler=sampler)
    return [Sample((*prompt, *result.tokens)) for prompt, result in zip(prompts, continuations, strict=True)]


def _draw_random_tokens(lm: LanguageModel, rng: random.Random) -> list[Sample]:
    """Return sequences of mostly rare tokens, which a few thousand tokens of text leave unconstrained."""
    vocabulary_size = min(len(lm.tokenizer), len(lm.model.get_input_embeddings().weight))
    first_id = min(FIRST_WORD_ID, vocabulary_size // 2)
    special_ids = set(lm.tokenizer.all_special_ids)
    samples = []
    for _ in range(RANDOM_SEQUENCE_COUNT):
        exponents = (math.sqrt(rng.random()) for _ in range(min(SAMPLE_LENGTH, lm.context_length // 2)))
        tokens = (int(first_id * (vocabulary_size / first_id) ** exponent) for exponent in exponents)
        samples.append(Sample((*get_bos_tokens(lm), *(token for token in tokens if token not in special_ids))))
    return samples
