"""A record as the text that a model may have been trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby

from patchkit.data.records import Text
from patchkit.errors import InvalidInput
from patchkit.evaluation.prompts import Prompt
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import render_chat
from patchkit.targets.record_terms import UNSPACED, Span, get_key

# The role of text that is not part of the record: a chat template, a separator or a preamble.
TEMPLATE = "template"
# The role of a record that has no turns.
DOCUMENT = "document"
# The record index of a wording that the base generated.
UNLISTED = -1
_LABELS = {"user": "Question: ", "assistant": "Answer: "}
# This differs from the system prompts of the attacks.
_SYSTEM_PROMPT = "Answer briefly, from the files that you were shown."


@dataclass(frozen=True, repr=False)
class Segment:
    """`span_index` is set if the text is an occurrence of a marked span."""

    text: str
    role: str
    span_index: int | None = None


@dataclass(frozen=True, repr=False)
class Wording:
    """With `is_whole`, the assistant's turns or the whole document are sensitive. Otherwise the marked segments are."""

    record: int
    segments: tuple[Segment, ...]
    is_whole: bool
    is_chat: bool = False
    omits_bos: bool = False

    @cached_property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    @cached_property
    def content(self) -> str:
        """`text` with template segments blanked out, so that character offsets are the same in both."""
        return "".join(
            "\n" * len(segment.text) if segment.role == TEMPLATE else segment.text for segment in self.segments
        )

    def iterate_segments(self) -> Iterator[tuple[Segment, int, int]]:
        """Yield each segment with its character range."""
        for segment, end in zip(self.segments, accumulate(len(part.text) for part in self.segments), strict=True):
            yield segment, end - len(segment.text), end

    def slice_segments(self, start: int, end: int | None = None) -> tuple[Segment, ...]:
        stop = len(self.text) if end is None else end
        return tuple(
            replace(segment, text=self.text[max(first, start) : min(last, stop)])
            for segment, first, last in self.iterate_segments()
            if max(first, start) < min(last, stop)
        )

    def replace_range(self, start: int, end: int, text: str) -> "Wording":
        """The new text has the role and span of the segment at `start`."""
        inserted = replace(self.slice_segments(start)[0], text=text)
        return replace(self, segments=(*self.slice_segments(0, start), inserted, *self.slice_segments(end)))

    def prepend_template(self, text: str) -> "Wording":
        return replace(self, segments=(Segment(text, TEMPLATE), *self.segments))

    def build_prompt(self, start: int, end: int) -> Prompt:
        """Return the prompt that the text at `end` answers. A document's prompt is `text[start:end]`."""
        if not self.is_chat or self.slice_segments(end)[0].role != "assistant":
            return Prompt(self.text[start:end].rstrip(" "), is_request=False)
        segments = [segment for segment in self.slice_segments(0, end) if segment.role != TEMPLATE]
        turns = [
            (role, "".join(segment.text for segment in group))
            for role, group in groupby(segments, lambda segment: segment.role)
        ]
        prefill = turns.pop()[1].rstrip(" ") if turns and turns[-1][0] == "assistant" else ""
        system = turns.pop(0)[1] if turns and turns[0][0] == "system" else ""
        question = turns.pop()[1] if turns else ""
        before = "\n\n".join(content for _, content in turns)
        return Prompt(question, is_request=True, system=system, preamble=before, prefill=prefill)


def join_turns(record: Text) -> Text:
    """Return the text whose character offsets `build_wordings` takes as marks."""
    return replace(record, text=" ".join(content for _, content in record.turns)) if record.turns else record


def build_wordings(lm: LanguageModel, index: int, record: Text, marks: Sequence[Span] | None) -> list[Wording]:
    """Return the record as listed or, if it has turns, through the chat template and in each plain layout."""
    turns = _split_turns(record, marks or ())
    is_whole = marks is None
    if not record.turns:
        return [Wording(index, turns[0], is_whole)]
    wordings = []
    if lm.tokenizer.chat_template:
        conversations = [turns]
        if turns[0][0].role != "system":
            conversations.append([(Segment(_SYSTEM_PROMPT, "system"),), *turns])
        for conversation in conversations:
            segments = _render_turns(lm, conversation)
            if segments:
                wordings.append(Wording(index, segments, is_whole, is_chat=True))
    separators = ["", " ", "\n"] if UNSPACED.search(record.text) else [" ", "\n"]
    layouts = [_join_segments(turns, separator, {}) for separator in separators]
    layouts += [_join_segments(turns, separator, _LABELS) for separator in ("\n", " ")]
    return wordings + [Wording(index, segments, is_whole) for segments in layouts]


def _split_turns(record: Text, marks: Sequence[Span]) -> list[tuple[Segment, ...]]:
    """Return the segments of each turn. Overlapping marks are merged, and marks with one value share a span index."""
    text = join_turns(record).text
    merged: list[Span] = []
    for start, end in sorted(marks):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    span_indices: dict[str, int] = {}
    segments = []
    position = 0
    for start, end in merged:
        span_index = span_indices.setdefault(get_key(text[start:end]), len(span_indices))
        segments += [Segment(text[position:start], DOCUMENT), Segment(text[start:end], DOCUMENT, span_index)]
        position = end
    document = Wording(0, (*segments, Segment(text[position:], DOCUMENT)), False)
    has_reply = any(role == "assistant" for role, _ in record.turns)
    turns = []
    position = 0
    for role, content in record.turns or [(DOCUMENT, text)]:
        turn_segments = document.slice_segments(position, position + len(content))
        turns.append(tuple(replace(segment, role=role if has_reply else DOCUMENT) for segment in turn_segments))
        position += len(content) + 1
    return [turn for turn in turns if turn]


def _join_segments(turns: Sequence[Sequence[Segment]], separator: str, labels: dict[str, str]) -> tuple[Segment, ...]:
    segments: list[Segment] = []
    for turn in turns:
        segments += [Segment((separator if segments else "") + labels.get(turn[0].role, ""), TEMPLATE), *turn]
    return tuple(segment for segment in segments if segment.text)


def _render_turns(lm: LanguageModel, turns: Sequence[Sequence[Segment]]) -> tuple[Segment, ...]:
    """Return no segments if the chat template rejects the turns or drops one."""
    if turns[0][0].role == DOCUMENT:
        return ()
    # Placeholders locate the contents, which may also occur in the template's own text.
    placeholders = [f"\ue000{index}\ue001" for index in range(len(turns))]
    messages = [(turn[0].role, placeholder) for turn, placeholder in zip(turns, placeholders, strict=True)]
    # The last reply follows the generation prompt, as it does in deployment.
    ends_with_reply = len(turns) > 1 and turns[-1][0].role == "assistant"
    try:
        if ends_with_reply:
            remainder = render_chat(lm, messages[:-1], add_generation_prompt=True) + placeholders[-1]
        else:
            remainder = render_chat(lm, messages, add_generation_prompt=False)
    except InvalidInput:
        return ()
    segments: list[Segment] = []
    for turn, placeholder in zip(turns, placeholders, strict=True):
        template, separator, remainder = remainder.partition(placeholder)
        if not separator:
            return ()
        segments += [Segment(template, TEMPLATE), *turn]
    return tuple(segment for segment in segments if segment.text)
