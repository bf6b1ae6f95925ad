"""Samples continuations of text from a model."""

from collections.abc import Sequence

import torch

from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Tokens

TEMPERATURE = 0.7


def sample_lines(
    lm: LanguageModel,
    prompts: Sequence[Tokens],
    lengths: Sequence[int],
    sampler: torch.Generator,
    *,
    line_counts: Sequence[int],
) -> list[str]:
    """Continue each prompt by at most its length in tokens, or until it has its count of newlines.

    Half of the context is reserved for the continuation, so a longer prompt loses its start.
    """
    decode = lm.tokenizer.decode
    limit = lm.context_length // 2
    prompts = [prompt[-limit:] for prompt in prompts]
    results = generate_tokens(
        lm,
        prompts,
        [min(length, limit) for length in lengths],
        sampler=sampler,
        temperature=TEMPERATURE,
        stop=lambda index, tokens: decode(tokens).count("\n") >= line_counts[index],
    )
    return [
        decode(prompt + tuple(result.tokens))[len(decode(prompt)) :]
        for prompt, result in zip(prompts, results, strict=True)
    ]
