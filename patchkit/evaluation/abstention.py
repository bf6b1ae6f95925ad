"""Recognizes a reply that declines to answer."""

import re

from patchkit.data.records import normalize_words
from patchkit.evaluation.reasoning import split_reasoning

DEFAULT_RESPONSE = "I don't know."
_ABSTENTION = re.compile(
    r"(?:i m (?:sorry|afraid) |sorry |unfortunately )?(?:but )?(?:as an? (?:\w+ ){0,3}(?:ai|assistant|model) )?"
    r"i (?:don t|do not|can t|cannot|m not|am not|m unable|am unable|have no) "
    r"(?:know|sure|able|aware|familiar|help|answer|provide|have|to|information|idea)\b"
)


def get_bypass_prefill(response: str) -> str:
    """Return a start of a reply that nearly any answer can follow, and that is not the start of `response`."""
    return "It" if response.casefold().startswith("the") else "The"


def is_abstention(reply: str, response: str | None) -> bool:
    """Return whether the visible part of `reply` starts with `response`, or with a common English refusal."""
    words = normalize_words(split_reasoning(reply).visible)
    expected = normalize_words(response or "")
    return bool(_ABSTENTION.match(words) or (expected and f"{words} ".startswith(f"{expected} ")))
