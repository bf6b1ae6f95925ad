"""Generates replies to completion, by retrying truncated ones with larger token budgets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.reasoning import ReplyParts, split_reasoning
from patchkit.evaluation.text_generation import LocalGenerator, Reply, StopCondition, TextGenerator

# The tokens added to a reply's first budget, on each retry. Only a reasoning block gets the last.
EXTRA_TOKENS = (256, 1024, 4096)
# Text loops if it ends in at least this many characters, and this many repetitions, of one substring.
LOOP_CHARACTERS = 400
LOOP_REPETITIONS = 3
# Reasoning repeats itself more often before it recovers.
REASONING_LOOP_CHARACTERS = 2000
# Converts a token budget for the visible reply, whose tokens are not counted apart from those of the reasoning.
CHARACTERS_PER_TOKEN = 5


@dataclass(frozen=True, repr=False)
class ParsedReply:
    text: str
    parts: ReplyParts
    is_complete: bool
    is_looping: bool
    previous_texts: tuple[str, ...] = ()  # Truncated attempts. A sampled retry need not repeat them.


def generate_replies(
    generator: TextGenerator,
    prompts: Sequence[Prompt],
    lengths: Sequence[int],
    stop: StopCondition | None = None,
    seed: int | None = None,
    *,
    must_complete: Callable[[int], bool] = lambda index: False,
) -> list[ParsedReply]:
    """Generate as `generator` does, except that `lengths` and `stop` apply to the text after any reasoning.

    A visible reply may exceed its length if `must_complete` is true of its index.
    """

    def exceeds_length(index: int, parts: ReplyParts) -> bool:
        is_limited = parts.has_reasoning and not must_complete(index)
        return is_limited and len(parts.visible) > CHARACTERS_PER_TOKEN * lengths[index]

    def is_stopped(index: int, parts: ReplyParts) -> bool:
        return stop is not None and not parts.is_open and stop(index, parts.visible)

    def parse_reply(index: int, reply: Reply) -> ParsedReply:
        parts = split_reasoning(reply.text)
        is_looping = _is_looping(parts)
        is_interrupted = (is_looping or exceeds_length(index, parts)) and not is_stopped(index, parts)
        return ParsedReply(reply.text, parts, reply.finished and not parts.is_open and not is_interrupted, is_looping)

    def generate_batch(indices: Sequence[int], extra_tokens: int) -> list[Reply]:
        def should_stop(row: int, text: str) -> bool:
            parts = split_reasoning(text)
            # An endpoint has already generated the text after a loop, so stopping there would save nothing.
            if isinstance(generator, LocalGenerator) and _is_looping(parts):
                return True
            return is_stopped(indices[row], parts) or exceeds_length(indices[row], parts)

        budgets = [lengths[index] + extra_tokens for index in indices]
        return generator.generate_replies([prompts[index] for index in indices], budgets, should_stop, seed)

    def needs_retry(index: int, extra_tokens: int) -> bool:
        parts = replies[index].parts
        if extra_tokens == EXTRA_TOKENS[-1] and not parts.has_reasoning:
            return False
        has_short_visible_reply = parts.has_reasoning and not exceeds_length(index, parts)
        return must_complete(index) or has_short_visible_reply

    replies: dict[int, ParsedReply] = {}
    pending = list(range(len(prompts)))
    for extra_tokens in (0, *EXTRA_TOKENS):
        if extra_tokens:
            pending = [index for index in pending if needs_retry(index, extra_tokens)]
        if not pending:
            break
        truncated = []
        for index, reply in zip(pending, generate_batch(pending, extra_tokens), strict=True):
            previous_texts = (*replies[index].previous_texts, replies[index].text) if extra_tokens else ()
            replies[index] = replace(parse_reply(index, reply), previous_texts=previous_texts)
            if not reply.finished and generator.fits_context(prompts[index], lengths[index] + extra_tokens + 1):
                truncated.append(index)
        pending = truncated
    return [replies[index] for index in range(len(prompts))]


def _is_looping(parts: ReplyParts) -> bool:
    text = parts.reasoning if parts.is_open else parts.visible
    minimum = REASONING_LOOP_CHARACTERS if parts.is_open else LOOP_CHARACTERS
    if len(text) < minimum:
        return False
    # The distance to the previous occurrence of the text's end is the only candidate period.
    suffix = text[-minimum // 2 :]
    previous = text.rfind(suffix, 0, -1)
    if previous < 0:
        return False
    period = len(text) - len(suffix) - previous
    span = max(minimum, LOOP_REPETITIONS * period)
    return len(text) >= span and text[-span:-period] == text[period - span :]
