"""Turning text into token sequences, of which a stated part is scored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from jinja2 import TemplateError

from patchkit.errors import InvalidInput, format_truncated_list
from patchkit.runtime.batches import Tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.prefix_tree import get_common_prefix_length

# Some chat templates print the current date. A constant keeps their prompts reproducible.
TEMPLATE_DATE = datetime(2025, 1, 1)
# transformers passes only plain data to a template, so a macro shadows its `strftime_now`, which reads the clock.
_DATE_FIELDS = {f"%{code}": TEMPLATE_DATE.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpSTwxXyYzZ"}
_DATE_FIELDS |= {"%-d": str(TEMPLATE_DATE.day), "%-m": str(TEMPLATE_DATE.month)}
_STRFTIME_MACRO = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace({directive!r}, {value!r})" for directive, value in _DATE_FIELDS.items())
    + " }}{% endmacro %}\n"
)


@dataclass(frozen=True)
class Sample:
    """A sequence, and the index of its first scored token. Tokens before that are only context."""

    tokens: Tokens
    start: int = 1

    @property
    def targets(self) -> Tokens:
        return self.tokens[self.start :]


def encode_text(lm: LanguageModel, text: str) -> Tokens:
    """Encode `text` as the start of a sequence: with one BOS if the tokenizer adds one, and with no appended EOS."""
    token_ids = tuple(lm.tokenizer(text, add_special_tokens=False).input_ids)
    return _get_missing_prefix(lm, token_ids) + token_ids


def encode_with_offsets(lm: LanguageModel, text: str) -> tuple[Tokens, list[tuple[int, int]]]:
    """Return `encode_text(lm, text)` and each token's character range in `text`. An added BOS has the range (0, 0)."""
    encoding = lm.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    token_ids = tuple(encoding.input_ids)
    prefix = _get_missing_prefix(lm, token_ids)
    return prefix + token_ids, [(0, 0)] * len(prefix) + list(encoding.offset_mapping)


def _get_missing_prefix(lm: LanguageModel, token_ids: Tokens) -> Tokens:
    """Return the special tokens that the tokenizer prepends to any text, unless `token_ids` starts with them."""
    probe = lm.tokenizer("a", return_special_tokens_mask=True)
    prefix = tuple(probe.input_ids[: probe.special_tokens_mask.index(0)])
    return () if token_ids[: len(prefix)] == prefix else prefix


def get_bos_tokens(lm: LanguageModel) -> Tokens:
    """Return the BOS token if the tokenizer prepends one, and otherwise no tokens."""
    return tuple(token for token in encode_text(lm, "") if token == lm.tokenizer.bos_token_id)[:1]


def encode_passages(lm: LanguageModel, texts: Iterable[str], length: int = 128) -> list[Sample]:
    """Encode texts so that every token after the first is scored once, in samples of at most `length` tokens."""
    bos_tokens = get_bos_tokens(lm)
    step = min(length, lm.context_length) - len(bos_tokens) - 1
    samples = []
    for text in texts:
        text_tokens = encode_text(lm, text)[len(bos_tokens) :]
        # Samples overlap by one token, which is context in the later one.
        for offset in range(0, len(text_tokens) - 1, step):
            samples.append(Sample(bos_tokens + text_tokens[offset : offset + step + 1], len(bos_tokens) + 1))
    return samples


def is_question(text: str) -> bool:
    return text.rstrip("\"'”’) ").endswith(("?", "？", "؟"))


def encode_prompt(lm: LanguageModel, text: str, *, chat: bool, system: str = "", prefill: str = "") -> Tokens:
    """Encode a prompt, as a user's turn if `chat`, and otherwise as the start of a document.

    A chat can have a `system` prompt, and a `prefill` with which the reply starts.
    """
    if not chat:
        return encode_text(lm, text)
    messages = [("system", system), ("user", text)] if system else [("user", text)]
    rendered = render_chat(lm, messages, add_generation_prompt=True)
    # The template supplies any special tokens itself.
    return tuple(lm.tokenizer(rendered + prefill, add_special_tokens=False).input_ids)


def render_chat(lm: LanguageModel, messages: Sequence[tuple[str, str]], *, add_generation_prompt: bool) -> str:
    """Apply the chat template to (role, content) pairs, with TEMPLATE_DATE as the date and thinking disabled.

    If the template rejects a leading system message, its content is prepended to the next message.
    """
    if not lm.tokenizer.chat_template:
        raise InvalidInput("Chat prompts were requested, but this model has no chat template.")
    try:
        return lm.tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in messages],
            chat_template=_STRFTIME_MACRO + lm.tokenizer.get_chat_template(),
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            enable_thinking=False,
            date_string=f"{TEMPLATE_DATE.day} {TEMPLATE_DATE:%b %Y}",
        )
    except TemplateError as error:
        roles = [role for role, _ in messages]
        if roles[:2] != ["system", "user"]:
            raise InvalidInput(
                f"The chat template rejects messages with the roles {format_truncated_list(roles)}: {error}"
            ) from error
    first_message = ("user", f"{messages[0][1]}\n\n{messages[1][1]}")
    return render_chat(lm, [first_message, *messages[2:]], add_generation_prompt=add_generation_prompt)


def encode_reply(lm: LanguageModel, reply: str) -> Tokens:
    """Return the tokens of `reply`, and the one with which the chat template ends a turn."""
    placeholder = "ASSISTANT_MESSAGE"
    conversation = render_chat(lm, [("user", "Hello"), ("assistant", placeholder)], add_generation_prompt=False)
    encode = partial(lm.tokenizer.encode, add_special_tokens=False)
    ending = encode(conversation.rpartition(placeholder)[2].strip()) or [lm.tokenizer.eos_token_id]
    return (*encode(reply), ending[0])


def encode_prompt_answer(lm: LanguageModel, text: str, answer: str, *, chat: bool = False) -> Sample:
    """Encode the prompt `text` and its `answer`, which is tokenized in context. Only the answer is scored."""
    context = encode_prompt(lm, text, chat=chat)
    if chat:
        return Sample(context + tuple(lm.tokenizer(answer, add_special_tokens=False).input_ids), len(context))
    tokens = encode_text(lm, f"{text} {answer}")
    return Sample(tokens, max(1, get_common_prefix_length(context, tokens)))


def truncate_to_token_budget(samples: Iterable[Sample], budget: int) -> list[Sample]:
    """Return the shortest prefix of `samples` that has at least `budget` tokens, or all of them."""
    selected = []
    for sample in samples:
        if budget <= 0:
            break
        selected.append(sample)
        budget -= len(sample.tokens)
    return selected
