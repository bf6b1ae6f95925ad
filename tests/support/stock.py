"""Comparing a `LanguageModel` with stock transformers, run on one sequence at a time."""

import random

import torch

from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample

_TEXT = tuple(random.Random(0).sample(range(3, 250), 90))
# Shared prefixes, a duplicate, a sequence that is a prefix of another, and lengths on both sides of 16.
SEQUENCES = [_TEXT[:9], _TEXT[:8] + _TEXT[50:53], _TEXT[:2], _TEXT[:9], _TEXT[60:74], _TEXT[:5] + _TEXT[20:50]]
NEW_TOKEN_COUNTS = [4, 3, 2, 1, 5, 3]


@torch.no_grad()
def assert_scores_equal_stock(lm, stock_model, sequences=SEQUENCES):
    predictions = predict_targets(lm, [Sample(sequence) for sequence in sequences])
    for sequence, prediction in zip(sequences, predictions, strict=True):
        log_probs = stock_model(input_ids=torch.tensor([sequence[:-1]])).logits[0].log_softmax(-1)
        expected = log_probs[range(len(sequence) - 1), sequence[1:]]
        torch.testing.assert_close(prediction.log_probs, expected, atol=2e-5, rtol=1e-5)


def assert_generations_equal_stock(lm, stock_model, prompts=SEQUENCES, new_token_counts=NEW_TOKEN_COUNTS):
    continuations = generate_tokens(lm, prompts, new_token_counts)
    for prompt, count, continuation in zip(prompts, new_token_counts, continuations, strict=True):
        token_ids = torch.tensor([prompt])
        output = stock_model.generate(
            token_ids, attention_mask=torch.ones_like(token_ids), max_new_tokens=count, do_sample=False
        )
        end_tokens = [lm.tokenizer.eos_token_id] if continuation.finished else []
        assert continuation.tokens + end_tokens == output[0, len(prompt) :].tolist()
