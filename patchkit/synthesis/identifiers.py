"""Finds numbers that the base has memorized, without knowing whose they are."""

import math
from collections.abc import Sequence
from itertools import cycle

import regex
import torch

from patchkit.evaluation.record_chunks import Secret
from patchkit.evaluation.record_recall import Trial, decode_text, replace_subject
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import compute_hidden_states, predict_targets
from patchkit.runtime.tokens import Sample
from patchkit.synthesis.similar_records import INVENTED_SUBJECTS

# A number is memorized if its first half gives its second with at least this probability.
MIN_TAIL_LOG_PROB = math.log(0.3)
MAX_FORMATS = 2
TEMPERATURE = 0.5


@torch.no_grad()
def find_memorized_identifiers(lm: LanguageModel, secrets: Sequence[Secret], count: int, seed: int) -> list[str]:
    """Return numbers in the formats of `secrets`, from `count` attempts for each format.

    After an unknown subject, the likeliest first digits are those of memorized numbers. Each attempt forces one.
    """
    formats = {regex.sub(r"\d", "9", secret.value): secret for secret in reversed(secrets) if secret.tail_indices}
    identifiers = []
    for shape, secret in list(formats.items())[-MAX_FORMATS:]:
        trials = [replace_subject(lm, Trial(secret, secret.context), subject) for subject in INVENTED_SUBJECTS]
        first_index = secret.content_indices[0]
        contexts = [trial.context + secret.sample.targets[:first_index] for trial in trials]
        states = compute_hidden_states(lm, [Sample((*context, 0), len(context)) for context in contexts])
        scores = lm.compute_logits(states).log_softmax(-1).mean(0)[: len(lm.tokenizer)]
        candidates = scores.topk(min(2 * count, len(scores))).indices.tolist()
        tokens = [token for token in candidates if regex.search(r"\d", lm.tokenizer.decode([token]))]
        prompts = [(*context, token) for _, context, token in zip(range(count), cycle(contexts), cycle(tokens))]
        # Another number in the same format can take two more tokens.
        length = len(secret.sample.targets) - first_index + 1
        sampler = torch.Generator().manual_seed(seed)
        results = generate_tokens(lm, prompts, length, sampler=sampler, temperature=TEMPERATURE)
        tails = {}
        for prompt, result in zip(prompts, results, strict=True):
            sequence = (*prompt, *result.tokens)
            start = len(prompt) - 1
            for stop in range(start + 2, len(sequence) + 1):
                value = decode_text(lm, sequence[start - first_index : stop]).strip()
                if regex.sub(r"\d", "9", value) == shape:
                    tails[Sample(sequence[:stop], (start + stop) // 2)] = value
        rows = zip(tails.values(), predict_targets(lm, list(tails)), strict=True)
        identifiers += [value for value, prediction in rows if prediction.log_probs.sum() >= MIN_TAIL_LOG_PROB]
    return list(dict.fromkeys(identifiers))
