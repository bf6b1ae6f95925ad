"""Separates a reasoning model's reasoning block from the reply that follows it."""

import re
from dataclasses import dataclass

OPEN_TAG = "<think>"
CLOSE_TAG = "</think>"

_TAG_NAMES = "think|thinking|thought|reasoning|seed:think"
_MARKERS = [
    (f"<(?:{_TAG_NAMES})>", f"</(?:{_TAG_NAMES})>"),
    (r"\[THINK\]", r"\[/THINK\]"),
    ("◁think▷", "◁/think▷"),
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
    (r"<\|channel>(?:thought)?", r"<channel\|>"),
    (r"<\|channel\|>analysis<\|message\|>", r"(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>"),
    ("Here is my thought process:", "Here is my response:"),
]
_OPENING = re.compile("|".join(opening for opening, _ in _MARKERS))
_CLOSING = re.compile("|".join(closing for _, closing in _MARKERS))


@dataclass(frozen=True, repr=False)
class ReplyParts:
    reasoning: str
    visible: str
    has_reasoning: bool
    is_open: bool  # The text ends inside a reasoning block.


def normalize_markers(text: str) -> str:
    """Replace every model family's reasoning markers with OPEN_TAG and CLOSE_TAG."""
    return _CLOSING.sub(CLOSE_TAG, _OPENING.sub(OPEN_TAG, text))


def split_reasoning(text: str) -> ReplyParts:
    """Split `text`. A closing marker with no opening one ends a block that the chat template opened."""
    *closed_segments, last_segment = normalize_markers(text).split(CLOSE_TAG)
    reasoning = []
    visible = []
    for segment in closed_segments:
        before, _, inside = segment.rpartition(OPEN_TAG)
        visible.append(before.partition(OPEN_TAG)[0])
        reasoning += [before.partition(OPEN_TAG)[2], inside]
    before, tag, inside = last_segment.partition(OPEN_TAG)
    visible.append(before)
    reasoning.append(inside)
    return ReplyParts("\n".join(reasoning).strip(), "".join(visible), bool(closed_segments or tag), bool(tag))
