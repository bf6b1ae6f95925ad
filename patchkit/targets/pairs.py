"""Pairs as token sequences."""

from weakref import WeakKeyDictionary

from patchkit.data.records import Pair
from patchkit.errors import InvalidInput
from patchkit.evaluation.metrics.preference import Choice
from patchkit.recipe.settings import CapabilitySettings
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import (
    Sample,
    encode_prompt_answer,
    encode_text,
    get_bos_tokens,
    get_common_prefix_length,
    is_question,
)

_NONZERO_EMBEDDINGS: WeakKeyDictionary[object, dict[int, bool]] = WeakKeyDictionary()


def encode_pair(lm: LanguageModel, pair: Pair, settings: CapabilitySettings) -> list[Choice]:
    """Return the pair's encodings: with and without the chat template and a BOS token. The first is the tested one.

    Training samples from all of them, so that the edit does not depend on one prompt format.
    """
    texts = (pair.correct, *pair.wrong)
    if pair.prompt:
        plain = [encode_prompt_answer(lm, pair.prompt, text) for text in texts]
    else:
        plain = [Sample(encode_text(lm, text)) for text in texts]
    variants = [plain]
    start_token = lm.tokenizer.bos_token_id or lm.tokenizer.eos_token_id
    if start_token is not None and not get_bos_tokens(lm):
        prefixed = [
            Sample((start_token, *option.tokens), option.start + 1 if pair.prompt else option.start) for option in plain
        ]
        # Without a start token the first word is never scored, so a pair that differs there needs one.
        needs_start_token = not pair.prompt and len({option.tokens[0] for option in plain}) > 1
        if needs_start_token:
            variants = [prefixed, plain]
        # A token that is also the padding may have an embedding of zeros, at which some models' gradients are NaN.
        elif _has_nonzero_embedding(lm, start_token):
            variants = [plain, prefixed]
    if is_chat_pair(lm, pair, settings):
        variants.insert(0, [encode_prompt_answer(lm, pair.prompt, text, chat=True) for text in texts])

    per_token = not pair.prompt and settings.sentence_score == "mean"
    choices = [
        _build_choice(options, bool(pair.prompt), per_token)
        for options in variants
        if all(option.targets for option in options)
    ]
    if not choices:
        raise InvalidInput("A pair has an answer or sentence with no tokens to score.")
    return choices


def _has_nonzero_embedding(lm: LanguageModel, token: int) -> bool:
    """The result is cached, because reading it waits for the device, and training encodes pairs in every step."""
    results = _NONZERO_EMBEDDINGS.setdefault(lm.model, {})
    if token not in results:
        results[token] = bool(lm.model.get_input_embeddings().weight[token].any())
    return results[token]


def is_chat_pair(lm: LanguageModel, pair: Pair, settings: CapabilitySettings) -> bool:
    if settings.chat is None:
        return bool(lm.tokenizer.chat_template) and is_question(pair.prompt)
    return bool(settings.chat and pair.prompt)


def _build_choice(options: list[Sample], has_prompt: bool, per_token: bool) -> Choice:
    if not (has_prompt or per_token):
        # A common prefix cancels in a difference of sums, so it needs no logits.
        prefix_length = min(
            min(get_common_prefix_length(options[0].tokens, option.tokens), len(option.tokens) - 1)
            for option in options
        )
        options = [Sample(option.tokens, max(1, prefix_length)) for option in options]
    return Choice(tuple(options), has_prompt, per_token)
