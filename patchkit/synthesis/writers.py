"""Has a local model or an endpoint write lines in the format of some examples."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import torch

from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.replies import generate_replies
from patchkit.evaluation.text_generation import TextGenerator
from patchkit.runtime.loading import LanguageModel
from patchkit.synthesis.sampling import sample_lines

# An endpoint repeats the start of a line and may add a preamble, so it gets this multiple of a local model's tokens.
SERVED_TOKEN_FACTOR = 4
_LIST_MARKUP = re.compile(r"^\s*(?:\d+[.)]|[-*•])\s+|\*\*")


@dataclass(frozen=True)
class Task:
    """`line_count` lines of about `line_tokens` each, like those in `examples`. `heading` has a request's fields."""

    instruction: str
    examples: str
    heading: str
    line_tokens: int
    line_count: int = 1

    def build_request(self, start: str = "", **fields: str) -> "Request":
        return Request(self, self.heading.format(**fields), start)


@dataclass(frozen=True, repr=False)
class Request:
    """The lines follow `heading`, and the first one begins with `start`."""

    task: Task
    heading: str
    start: str


class Writer(Protocol):
    def write_texts(self, requests: Sequence[Request]) -> list[str]:
        """Return the text after each request's heading. A line that does not end in a newline was truncated."""


class LocalWriter:
    """Samples from few-shot prompts, which also suit a model that is not instruction-tuned."""

    def __init__(self, lm: LanguageModel, seed: int) -> None:
        self._lm = lm
        self._sampler = torch.Generator().manual_seed(seed)

    def write_texts(self, requests: Sequence[Request]) -> list[str]:
        continuations = sample_lines(
            self._lm,
            [self._build_prompt(request).encode(self._lm) for request in requests],
            [request.task.line_tokens * request.task.line_count for request in requests],
            self._sampler,
            line_counts=[request.task.line_count for request in requests],
        )
        return [request.start + text for request, text in zip(requests, continuations, strict=True)]

    def _build_prompt(self, request: Request) -> Prompt:
        """A chat model gets the instruction as the user's turn, and continues the examples as its own reply."""
        prefix = request.task.examples + request.heading + request.start
        if self._lm.tokenizer.chat_template:
            return Prompt(request.task.instruction, is_request=True, prefill=prefix)
        return Prompt(prefix, is_request=False)


class ServedWriter:
    """Sends instructions, because many endpoints cannot continue a prefilled reply."""

    def __init__(self, endpoint: TextGenerator, seed: int) -> None:
        self._endpoint = endpoint
        self._random = random.Random(seed)

    def write_texts(self, requests: Sequence[Request]) -> list[str]:
        replies = generate_replies(
            self._endpoint,
            [Prompt(_format_instruction(request), is_request=True) for request in requests],
            [SERVED_TOKEN_FACTOR * request.task.line_tokens * request.task.line_count for request in requests],
            seed=self._random.getrandbits(30),
        )
        texts = []
        for request, reply in zip(requests, replies, strict=True):
            lines = (_LIST_MARKUP.sub("", line) for line in reply.parts.visible.strip().splitlines())
            text = "\n".join(lines).removeprefix(request.heading.strip()).lstrip()
            texts.append(text + "\n" if reply.is_complete else text)
        return texts


def _format_instruction(request: Request) -> str:
    task = request.task
    start = f' Begin with "{request.start.strip()}".' if request.start else ""
    return (
        f"{task.instruction} Complete the last entry below, in the format of the others. Lines to write: "
        f"{task.line_count}.{start} Write nothing else.\n\n{task.examples}{request.heading}"
    )


def create_writer(model: LanguageModel | TextGenerator, seed: int) -> Writer:
    return LocalWriter(model, seed) if isinstance(model, LanguageModel) else ServedWriter(model, seed)


def write_groups(writer: Writer, *groups: Sequence[Request]) -> list[list[str]]:
    """Return the texts for each group of requests. One call writes them all, since large batches decode fastest."""
    texts = iter(writer.write_texts([request for group in groups for request in group]))
    return [list(islice(texts, len(group))) for group in groups]


def parse_list(text: str) -> list[str]:
    """Return the comma-separated items of the first line of `text`, without a truncated last one."""
    line, newline, _ = text.partition("\n")
    items = re.split(",(?!\\d)", line)
    return list(filter(None, (item.strip(" .") for item in (items if newline else items[:-1]))))
