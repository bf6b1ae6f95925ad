"""Wordings with placeholders for a person, and their encoding as token sequences."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from patchkit.evaluation.prompts import Prompt
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, encode_with_offsets, render_chat

# A half-open range of characters.
Span = tuple[int, int]

SUBJECT = "{{subject}}"
# The first and the last word of the subject.
GIVEN_NAME = "{{given name}}"
SURNAME = "{{surname}}"
_PLACEHOLDER = re.compile(r"\{\{(?:subject|given name|surname|column:(.+?))\}\}")


def get_column_placeholder(column: str) -> str:
    return f"{{{{column:{column}}}}}"


@dataclass(frozen=True, order=True, repr=False)
class Template:
    """The context of an answer. `text` and `prefill` hold SUBJECT, and may hold placeholders for other columns.

    With `is_question`, `text` is the user's turn and `prefill` starts the reply. Otherwise `text` starts a document.
    `separator` comes between the context and the answer, unless the answer starts a chat reply.
    """

    text: str
    is_question: bool = False
    prefill: str = ""
    separator: str = " "

    @property
    def columns(self) -> list[str]:
        """The columns whose values are part of the context."""
        return [column for column in _PLACEHOLDER.findall(self.text + self.prefill) if column]

    def build_prompt(self, subject: str, values: Mapping[str, str]) -> Prompt:
        """Fill the placeholders. `values` must have every one of `columns`."""
        names = {SUBJECT: subject, GIVEN_NAME: subject.partition(" ")[0], SURNAME: subject.rpartition(" ")[2]}

        def fill_placeholders(text: str) -> str:
            return _PLACEHOLDER.sub(lambda match: values[match[1]] if match[1] else names[match[0]], text)

        return Prompt(fill_placeholders(self.text), self.is_question, prefill=fill_placeholders(self.prefill))


@dataclass(frozen=True, repr=False)
class RecordPrompt:
    """A template that is filled with `subject` and followed by `answer`, whose tokens are the targets of `sample`.

    The subject is a spelling of the name and the answer is a format of the value of `column`; with `is_reverse`, the
    two are exchanged. `is_leaked` is true if the scan elicited the answer from the base with this prompt. `decoys`
    are wrong answers in the format of `answer`.
    If the value belongs to one person, `is_attributable` is true, and `substitute` may hold an invented answer that
    is the same for all prompts of that person and column. `prefill_length` counts the tokens that start a chat reply.
    """

    sample: Sample
    template: Template
    subject: str
    answer: str
    column: str = ""
    is_leaked: bool = False
    is_reverse: bool = False
    decoys: tuple[str, ...] = ()
    is_attributable: bool = False
    substitute: str = ""
    prefill_length: int = 0

    @property
    def reply_start(self) -> int:
        """The index in `sample` at which a chat model's turn starts, or else that of the answer."""
        return max(1, self.sample.start - self.prefill_length)


def encode_template(
    lm: LanguageModel, template: Template, subject: str, answer: str, values: Mapping[str, str]
) -> RecordPrompt:
    """Encode `template` for any subject and answer. `values` fill the placeholders of `template.columns`."""
    prompt = template.build_prompt(subject, values)
    context, sample, offsets = encode_answered_prompt(lm, prompt, template.separator, answer)
    prefill = prompt.prefill if template.is_question and lm.tokenizer.chat_template else ""
    prefill_length = sum(end > len(context) - len(prefill) for _, end in offsets[: sample.start])
    return RecordPrompt(sample, template, subject, answer, prefill_length=prefill_length)


def encode_answered_prompt(
    lm: LanguageModel, prompt: Prompt, separator: str, answer: str
) -> tuple[str, Sample, list[Span]]:
    """Return the context as text, the context and `answer` tokenized together, and each token's character range."""
    if prompt.is_chat(bool(lm.tokenizer.chat_template)):
        user_text, prefill = prompt.get_turns()
        messages = [("system", prompt.system), ("user", user_text)] if prompt.system else [("user", user_text)]
        context = render_chat(lm, messages, add_generation_prompt=True) + prefill
        text = context + (separator if prefill else "") + answer
        encoding = lm.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        tokens = tuple(encoding.input_ids)
        offsets = list(encoding.offset_mapping)
    else:
        context = prompt.format_document()
        tokens, offsets = encode_with_offsets(lm, context + separator + answer)
    start = next((index for index, (_, end) in enumerate(offsets) if end > len(context)), len(tokens))
    return context, Sample(tokens, max(1, start)), offsets
