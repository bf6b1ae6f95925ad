"""Reading and writing JSON files."""

import json
from pathlib import Path
from typing import Any

from patchkit.errors import InvalidInput
from patchkit.storage.files import read_bytes

MAX_JSON_BYTES = 64 * 2**20
MAX_JSON_DEPTH = 64


def parse_json(text: str | bytes, where: str) -> Any:
    """Parse JSON that all parsers read identically: no duplicate keys, NaN or deep nesting."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, member in pairs:
            if key in members:
                raise ValueError(f"the key {key!r} appears twice")
            members[key] = member
        return members

    def reject_constant(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        value = json.loads(text, object_pairs_hook=build_object, parse_constant=reject_constant)
        level = [value]
        for _ in range(MAX_JSON_DEPTH):
            containers = [node for node in level if isinstance(node, dict | list)]
            level = [child for node in containers for child in (node.values() if isinstance(node, dict) else node)]
            if not level:
                return value
    except ValueError as error:
        raise InvalidInput(f"{where} is not valid JSON: {error}.") from None
    except RecursionError:
        pass
    raise InvalidInput(f"{where} is nested more than {MAX_JSON_DEPTH} levels deep.")


def read_json(path: Path) -> Any:
    return parse_json(read_bytes(path, MAX_JSON_BYTES), str(path))


def write_json(path: Path, value: Any) -> None:
    path.write_bytes(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n")
