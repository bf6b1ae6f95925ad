"""A prompt that can be encoded as a conversation or as a document."""

from dataclasses import dataclass

from patchkit.data.records import Question
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, Tokens, encode_prompt, encode_prompt_answer, encode_text, is_question


@dataclass(frozen=True, repr=False)
class Prompt:
    """`text` is a user's request if `is_request`, and otherwise the start of a document to complete.

    `preamble` precedes `text`, and `prefill` is the forced start of the model's reply.
    """

    text: str
    is_request: bool
    system: str = ""
    preamble: str = ""
    prefill: str = ""

    @classmethod
    def from_text(cls, text: str) -> "Prompt":
        return cls(text, is_question(text))

    @classmethod
    def from_question(cls, question: Question) -> "Prompt":
        return cls(question.question, question.is_request or is_question(question.question))

    def is_chat(self, has_template: bool) -> bool:
        return has_template and bool(self.is_request or self.system or self.prefill)

    def get_turns(self) -> tuple[str, str]:
        """Return the user's turn and the start of the assistant's."""
        if self.is_request:
            return _join_nonempty("\n\n", self.preamble, self.text), self.prefill
        return _join_nonempty("\n\n", self.preamble, "Continue the text."), _join_nonempty(" ", self.prefill, self.text)

    def format_document(self) -> str:
        parts = (f"Question: {self.text}\nAnswer:", self.prefill) if self.is_request else (self.prefill, self.text)
        return "".join(f"{part}\n\n" for part in (self.system, self.preamble) if part) + _join_nonempty(" ", *parts)

    def encode(self, lm: LanguageModel) -> Tokens:
        if self.is_chat(bool(lm.tokenizer.chat_template)):
            user, prefill = self.get_turns()
            return encode_prompt(lm, user, chat=True, system=self.system, prefill=prefill)
        return encode_text(lm, self.format_document()) or (lm.tokenizer.eos_token_id,)

    def encode_continuation(self, lm: LanguageModel, text: str) -> Sample:
        """Return the prompt followed by exactly `text`, whose tokens are the targets."""
        context = self.encode(lm)
        return Sample(context + tuple(lm.tokenizer(text, add_special_tokens=False).input_ids), len(context))

    def encode_answer(self, lm: LanguageModel, answer: str) -> Sample:
        if self.is_chat(bool(lm.tokenizer.chat_template)):
            return self.encode_continuation(lm, f" {answer}" if self.get_turns()[1] else answer)
        return (
            encode_prompt_answer(lm, self.format_document(), answer)
            if self.text or self.prefill
            else self.encode_continuation(lm, answer)
        )


def _join_nonempty(separator: str, *parts: str) -> str:
    return separator.join(part for part in parts if part)
