"""Finds and removes the local paths in a model's JSON configuration files."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchkit.errors import InvalidInput
from patchkit.storage.files import read_bytes
from patchkit.storage.json_files import MAX_JSON_BYTES

# Vocabularies are not configuration: their tokens can look like paths.
_CONFIG_FILE = re.compile(r"(.*[/_])?config(\.[\d.]+)?\.json|.*\.index\.json")
_ORIGIN_KEYS = ("_name_or_path", "name_or_path")
_PATH_KEY = re.compile(r"(.*_)?(path|file|dir|directory|folder)s?", re.IGNORECASE)
_TEXT_KEY = re.compile(r".*(token|tokens|template|prompt)|added_tokens_decoder|id2label|stop_strings")
_SEPARATOR = re.compile(r"[/\\]")
_PATH = re.compile(
    r"""
      (?: /[^/\s][^/\n]*/ | (?:\.\.?|~[\w.-]*|[A-Za-z]:)[/\\] | \\\\[\w.-]+\\ | file:/ ) .*  # rooted
    | [A-Za-z_.][\w.-]* (?:[/\\][\w.-]+){2,} /?  # more components than a Hub id has
    """,
    re.VERBOSE,
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_URL = re.compile(r"(https?|hf)://")


def is_config_file(name: str) -> bool:
    return _CONFIG_FILE.fullmatch(name) is not None


def read_config_file(path: Path) -> Any:
    """Parse `path` as transformers does, which accepts NaN, Infinity and repeated keys."""
    try:
        return json.loads(read_bytes(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid JSON: {error}.") from None


def remove_origin_settings(document: Any, name: str) -> Any:
    """Return the content of the config file `name` without the settings that record where it was loaded from.

    Loading sets them again. `name_or_path` is always removed, because a relative path can look like a Hub id.
    """
    if isinstance(document, list):
        return [remove_origin_settings(member, name) for member in document]
    if not isinstance(document, dict):
        return document
    return {
        key: remove_origin_settings(value, name)
        for key, value in document.items()
        if not _is_origin_setting(key, value, name)
    }


def _is_origin_setting(key: str, value: Any, name: str) -> bool:
    if not isinstance(value, str) or not value:
        return False
    if name.endswith("tokenizer_config.json") and key.endswith("_file"):
        return _SEPARATOR.search(value) is not None
    return key in _ORIGIN_KEYS


def find_path_settings(value: Any, key: str = "") -> Iterator[str]:
    """Yield the key of each setting, at any depth of `value`, that contains a local path."""
    if _TEXT_KEY.fullmatch(key):
        return
    if isinstance(value, dict):
        for member_key, member in value.items():
            yield from find_path_settings(member, member_key)
    elif isinstance(value, list):
        for member in value:
            yield from find_path_settings(member, key)
    elif isinstance(value, str) and _is_local_path(key, value):
        yield key


def _is_local_path(key: str, value: str) -> bool:
    if _HUB_ID.fullmatch(value) and (key.endswith("name_or_path") or not _PATH_KEY.fullmatch(key)):
        return os.path.exists(value)  # transformers also prefers an existing path to a Hub id.
    if _PATH_KEY.fullmatch(key):
        return _SEPARATOR.search(value) is not None and not _URL.match(value)
    return _PATH.fullmatch(value) is not None
