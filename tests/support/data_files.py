"""Writing a small data file and reading it back."""

import json

from patchkit.data.records import read_records


def write_file(directory, name, content):
    """`content` is bytes, text, or a value to write as JSON."""
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_content(directory, name, content, kind):
    return read_records(write_file(directory, name, content), kind)
