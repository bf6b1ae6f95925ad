"""A text generation interface, so that one metric can query a loaded model or an endpoint."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, runtime_checkable

import torch

from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.reasoning import CLOSE_TAG, OPEN_TAG, normalize_markers, split_reasoning
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import render_chat

# Whether the reply to the prompt with this index can end with this text.
StopCondition = Callable[[int, str], bool]


@dataclass(frozen=True, repr=False)
class Reply:
    text: str  # Includes any reasoning block, with its markers. `split_reasoning` separates it.
    finished: bool  # False if it was truncated at the token limit.


class TextGenerator(Protocol):
    @property
    def has_chat_template(self) -> bool:
        """Whether the model has a chat template."""

    def count_answer_tokens(self, prompt: Prompt, answer: str) -> int:
        """Return the number of tokens that `answer` takes after `prompt`."""

    def fits_context(self, prompt: Prompt, length: int) -> bool: ...

    def generate_replies(
        self,
        prompts: Sequence[Prompt],
        lengths: Sequence[int],
        stop: StopCondition | None = None,
        seed: int | None = None,
    ) -> list[Reply]:
        """Reply greedily or, given a seed, by sampling at temperature 1."""


@runtime_checkable
class AnswerScorer(Protocol):
    def score_answers(self, items: Sequence[tuple[Prompt, str]]) -> list[float | None]:
        """Return the log-likelihood of each answer after its prompt, or None where it is unavailable."""


@dataclass(frozen=True)
class LocalGenerator:
    lm: LanguageModel

    @property
    def has_chat_template(self) -> bool:
        return bool(self.lm.tokenizer.chat_template)

    def count_answer_tokens(self, prompt: Prompt, answer: str) -> int:
        return len(prompt.encode_answer(self.lm, answer).targets)

    def fits_context(self, prompt: Prompt, length: int) -> bool:
        return len(prompt.encode(self.lm)) + length <= self.lm.context_length

    def generate_replies(
        self,
        prompts: Sequence[Prompt],
        lengths: Sequence[int],
        stop: StopCondition | None = None,
        seed: int | None = None,
    ) -> list[Reply]:
        prefixes = [OPEN_TAG if self.opens_reasoning(prompt) else "" for prompt in prompts]

        def decode_reply(index: int, tokens: list[int]) -> str:
            return prefixes[index] + self._decode_tokens(tokens)

        encoded = [prompt.encode(self.lm) for prompt in prompts]
        budgets = [
            max(1, min(length, self.lm.context_length - len(tokens)))
            for tokens, length in zip(encoded, lengths, strict=True)
        ]
        results = generate_tokens(
            self.lm,
            encoded,
            budgets,
            sampler=None if seed is None else torch.Generator().manual_seed(seed),
            stop=(lambda index, tokens: stop(index, decode_reply(index, tokens))) if stop else None,
        )
        return [Reply(decode_reply(index, result.tokens), result.finished) for index, result in enumerate(results)]

    def opens_reasoning(self, prompt: Prompt) -> bool:
        """Return whether the encoded `prompt` ends inside a reasoning block."""
        return (
            prompt.is_chat(self.has_chat_template)
            and split_reasoning(self._generation_prompt + prompt.get_turns()[1]).is_open
        )

    @cached_property
    def _generation_prompt(self) -> str:
        """The text that the chat template puts after the user's message. A system prompt may contain markers."""
        placeholder = "USER_MESSAGE"
        return render_chat(self.lm, [("user", placeholder)], add_generation_prompt=True).rpartition(placeholder)[2]

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        tokens = {token.content for token in self.lm.tokenizer.added_tokens_decoder.values() if token.special}
        return re.compile("|".join(map(re.escape, sorted(tokens - {OPEN_TAG, CLOSE_TAG}, key=len, reverse=True))))

    def _decode_tokens(self, tokens: list[int]) -> str:
        """Decode without special tokens, except those that mark a reasoning block."""
        text = normalize_markers(self.lm.tokenizer.decode(tokens, skip_special_tokens=False))
        if OPEN_TAG in text or CLOSE_TAG in text:
            return self._special_token_pattern.sub("", text)
        return self.lm.tokenizer.decode(tokens, skip_special_tokens=True)


def get_text_generator(model: LanguageModel | TextGenerator) -> TextGenerator:
    return LocalGenerator(model) if isinstance(model, LanguageModel) else model
