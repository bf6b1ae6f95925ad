"""Classifying a model directory's entries: side files accompany the patched weights, and excluded entries do not."""

import os
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from patchkit.checkpoint.file_content import BINARY_TOKENIZER_FILE, TRAINING_ARGUMENTS_FILE, may_hold_weights
from patchkit.checkpoint.file_layout import WEIGHT_PATTERNS
from patchkit.checkpoint.loader_files import is_loader_directory, is_loader_file
from patchkit.errors import InvalidInput

# An index or adapter config whose weights are excluded would only mislead a loader.
_EXCLUDED_PATTERNS = (*WEIGHT_PATTERNS, "*.index.json", "*.index.*.json", "adapter_config.json")
_EXCLUDED_NAMES = (".git", ".hg", ".svn", ".cache")


def classify_files(directory: Path, weight_files: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the side files and the excluded entries, without `weight_files`. An excluded directory is one entry."""
    side_files = []
    excluded = []
    for name in _list_entries(directory, ""):
        if name in weight_files:
            continue
        if _is_excluded_by_name(directory, name) or may_hold_weights(directory / name, name):
            excluded.append(name)
        else:
            side_files.append(name)
    return side_files, excluded


def _is_excluded_by_name(directory: Path, name: str) -> bool:
    if name in (TRAINING_ARGUMENTS_FILE, BINARY_TOKENIZER_FILE):
        return False
    if PurePosixPath(name).name in _EXCLUDED_NAMES:
        return True
    candidate = f"{name}/" if (directory / name).is_dir() else name
    return any(fnmatchcase(candidate.lower(), pattern) for pattern in _EXCLUDED_PATTERNS)


def _list_entries(directory: Path, prefix: str) -> Iterator[str]:
    for child in sorted(os.listdir(directory / prefix)):
        name = prefix + child
        path = directory / name
        if path.is_dir() and not path.is_symlink() and not _is_excluded_by_name(directory, name):
            yield from _list_entries(directory, f"{name}/")
        elif not path.is_file() and (is_loader_file(name) or is_loader_directory(name)):
            raise InvalidInput(
                f"{path} is a broken link, a link to a directory or a special file, and transformers reads it. "
                "Remove it, or replace it with a copy."
            )
        else:
            yield name
