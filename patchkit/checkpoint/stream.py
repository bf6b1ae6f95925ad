"""Passing a stored tensor through its edits, a block at a time."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from patchkit.checkpoint.reader import Location
from patchkit.patch.arithmetic import create_editor
from patchkit.patch.edits import Edit
from patchkit.patch.tensorfile import DTYPES, release_pages
from patchkit.storage.digests import digest_chunks

_BLOCKS_PER_RELEASE = 16


def view_as_rows(data: bytearray, dtype: str, rows: range) -> np.ndarray:
    """View a block's bytes as a writable matrix of the values' bits."""
    return np.frombuffer(data, f"u{DTYPES[dtype][1]}").reshape(len(rows), -1)


def iterate_edited_blocks(
    location: Location, edits: Sequence[Edit], on_original: Callable[[bytearray], None] = lambda _: None
) -> Iterator[bytearray]:
    """Yield the edited tensor's bytes in a reused buffer. `on_original` receives each block before it is edited."""
    editor = create_editor(location.dtype, location.shape, edits)
    for block_index, (rows, data) in enumerate(location.iterate_blocks()):
        on_original(data)
        if edits:
            editor.edit_block(view_as_rows(data, location.dtype, rows), rows)
        if block_index % _BLOCKS_PER_RELEASE == 0:
            # A patch can be as large as its model.
            for edit in edits:
                for member in vars(edit).values():
                    release_pages(member)
        yield data


def compute_edited_digest(location: Location, edits: Sequence[Edit]) -> str:
    return digest_chunks(iterate_edited_blocks(location, edits))
