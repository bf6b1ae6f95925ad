"""Reading lists of chat messages: OpenAI's and transformers' `messages`, and ShareGPT's `conversations`."""

from itertools import cycle
from typing import Any

from patchkit.data.lists import read_list
from patchkit.data.rows import Row, is_blank

Turn = tuple[str, str]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bing", "bard"), "assistant"),
}
_SHAREGPT_KEYS = ("from", "value")
_CHAT_KEYS = ("role", "content")


def is_message_list(value: Any) -> bool:
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    return "role" in value[0] or value[0].keys() >= set(_SHAREGPT_KEYS)


def has_messages(row: Row, field: str) -> bool:
    """Return whether `field`, which usually holds text, holds messages. In a typed format a string is always text."""
    value = row.values.get(field)
    if isinstance(value, str):
        if not value.startswith("[{") or row.context.table.is_typed:
            return False
        value = row.peek_structure(field)
    return is_message_list(value)


def read_messages(row: Row, field: str) -> list[Turn]:
    """Return the turns in `field`. Plain strings alternate between the user and the assistant."""
    messages = row.peek_structure(field)
    if not isinstance(messages, list) or not any(isinstance(message, dict) for message in messages):
        contents = read_list(row, field)
        if len(contents) < 2:
            raise ValueError(f"{row.get_column_label(field)} must list messages, or the text of two or more turns")
        return list(zip(cycle(("user", "assistant")), contents))
    row.mark_read(field)
    turns = [_parse_message(row, field, number, message) for number, message in enumerate(messages, 1)]
    return [(role, content) for role, content in turns if content]


def _parse_message(row: Row, field: str, number: int, message: Any) -> Turn:
    if not is_message_list([message]):
        raise ValueError(f"message {number} of {field} needs role and content, or from and value")
    report = row.context.report
    role_key, content_key = _CHAT_KEYS if "role" in message else _SHAREGPT_KEYS
    report.add_fact("Layout", "chat messages" if "role" in message else "ShareGPT")
    role = _ROLES.get(str(message[role_key]).strip().lower())
    if role is None:
        raise ValueError(
            f"the role of message {number} is not system, user (human) or assistant (gpt). "
            "Change it to one of those, or remove the message"
        )
    other_keys = [key for key in message if key not in (role_key, content_key) and not is_blank(message[key])]
    if content_key not in message and "tool_calls" not in message:
        raise ValueError(f"message {number} of {field} has no {content_key}")
    for key in other_keys:
        row.add_nested_field(field, key, message[key])
    return role, _read_content(row, message.get(content_key))


def _read_content(row: Row, content: Any) -> str:
    """Return a string, or the concatenated text parts of a list, as chat templates render them."""
    if not isinstance(content, list):
        return "" if content is None else row.format_value(content, "content")
    texts = []
    for part in content:
        match part:
            case str(text) | {"text": str(text)}:
                texts.append(text)
            case {"type": str(part_type)} if any(medium in part_type for medium in ("image", "audio", "video")):
                row.context.report.ignored_content["images, audio and video in messages"] += 1
            case _:
                raise ValueError("a message has a content part that is not text or media. Convert it to a text part")
    return row.format_value("".join(texts), "content")
