"""The Python files that transformers loads from a model repository under `trust_remote_code`."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

_CUSTOM_GENERATE_FILES = ("custom_generate/generate.py", "custom_generate/requirements.txt")
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from|import)\s+\.(\w[\w.]*)|^\s*from\s+\.\s+import\s+(\w+)", re.MULTILINE)


def find_custom_code(directory: Path, side_files: Collection[str], configs: Iterable[Any]) -> set[str]:
    """Return the `side_files` that an `auto_map` in `configs` or `generate` loads, with their relative imports."""
    pending = [*_CUSTOM_GENERATE_FILES, *(name for config in configs for name in _list_auto_map_files(config))]
    code_files = set()
    while pending:
        name = pending.pop()
        if name in code_files or name not in side_files:
            continue
        code_files.add(name)
        for match in _RELATIVE_IMPORT.finditer((directory / name).read_text("utf-8", errors="replace")):
            module = match[1] or match[2]
            pending.append(posixpath.join(posixpath.dirname(name), f"{module.replace('.', '/')}.py"))
    return code_files


def _list_auto_map_files(value: Any, *, is_in_auto_map: bool = False) -> Iterator[str]:
    """An `auto_map` value is `module.Class`, or a list of those. Sub-configs can have their own."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _list_auto_map_files(member, is_in_auto_map=is_in_auto_map or key == "auto_map")
    elif isinstance(value, list):
        for member in value:
            yield from _list_auto_map_files(member, is_in_auto_map=is_in_auto_map)
    elif is_in_auto_map and isinstance(value, str):
        yield f"{value.rpartition('.')[0]}.py"
