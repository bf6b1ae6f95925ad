"""The safetensors container, by byte offset: for streaming tensors and for writing the same bytes every time."""

import json
import math
import mmap
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from patchkit.errors import InvalidInput
from patchkit.storage.digests import Buffer
from patchkit.storage.json_files import parse_json

MAX_HEADER_BYTES = 32 * 2**20
_CHUNK_BYTES = 8 * 2**20

# safetensors dtype: (NumPy name, bytes per element)
DTYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "U16": ("uint16", 2),
    "I16": ("int16", 2),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "U32": ("uint32", 4),
    "I32": ("int32", 4),
    "F32": ("float32", 4),
    "U64": ("uint64", 8),
    "I64": ("int64", 8),
    "F64": ("float64", 8),
}
_CODES = {name: code for code, (name, _) in DTYPES.items()}
_INFINITY_BITS = {"F16": 0x7C00, "BF16": 0x7F80, "F32": 0x7F800000}


def get_numpy_dtype(code: str) -> np.dtype:
    if code.startswith(("BF", "F8")):
        import ml_dtypes  # noqa: F401  (registers these types with NumPy, and is slow to import)
    return np.dtype(DTYPES[code][0])


def get_dtype_code(array: np.ndarray) -> str:
    return _find_dtype_code(array.dtype)


@cache
def _find_dtype_code(dtype: np.dtype) -> str:
    return _CODES[dtype.name]  # NumPy recomputes `name` on each access, which is once per block.


def view_as_unsigned(array: np.ndarray) -> np.ndarray:
    """View an array as unsigned integers. Working on these needs no ml_dtypes, which takes a second to import."""
    return array.view(f"u{array.itemsize}")


def is_finite(words: np.ndarray, dtype: str) -> bool:
    """Whether the unsigned `words` of a non-empty fp32, fp16 or bf16 array hold no NaN or infinity."""
    # As integers, those are the largest values of either sign. This needs no copy, and no slow 16-bit float loop.
    infinity = _INFINITY_BITS[dtype]
    sign = 1 << (8 * words.itemsize - 1)
    return int(words.view(f"i{words.itemsize}").max()) < infinity and int(words.max()) < sign + infinity


def get_array_bytes(array: np.ndarray) -> memoryview:
    """Return the array's bytes in row-major order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@dataclass(frozen=True)
class Entry:
    """A tensor's dtype and shape, and its byte offsets from the start of its file."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def read_header(path: Path) -> dict[str, Entry]:
    """Return the file's tensors in storage order, after checking that they tile it exactly."""

    def create_error(cause: str) -> InvalidInput:
        return InvalidInput(f"{path} is not a whole safetensors file: {cause}. Download or copy it again.")

    try:
        with path.open("rb") as file:
            file_size = path.stat().st_size
            header_size = int.from_bytes(file.read(8), "little")
            if 8 + header_size > file_size:
                raise create_error("it ends before its header does")
            if header_size > MAX_HEADER_BYTES:
                raise InvalidInput(f"{path} has a header larger than the limit of {MAX_HEADER_BYTES // 2**20} MiB.")
            header = parse_json(file.read(header_size), f"The header of {path}")
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(header, dict):
        raise create_error("its header is not an object")

    header.pop("__metadata__", None)
    entries = {}
    for name, fields in header.items():
        match fields:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
                len(shape) <= 32
                and all(type(size) is int and 0 <= size < 2**40 for size in shape)
                and math.prod(filter(None, shape)) < 2**56
            ):
                if dtype not in DTYPES:
                    raise InvalidInput(f"{path} stores {name} as {dtype}, which patchkit cannot read.")
                if end - start != math.prod(shape) * DTYPES[dtype][1]:
                    raise create_error(f"the size of {name} does not match its shape")
                entries[name] = Entry(dtype, tuple(shape), 8 + header_size + start, 8 + header_size + end)
            case _:
                raise create_error(f"the entry for {name} is malformed")

    entries = dict(sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)))
    offset = 8 + header_size
    for name, entry in entries.items():
        if entry.start != offset:
            raise create_error(f"{name} overlaps another tensor or leaves a gap")
        offset = entry.end
    if offset != file_size:
        raise create_error(f"it has {file_size} bytes where its header describes {offset}")
    return entries


def map_file(path: Path) -> tuple[memoryview, dict[str, np.ndarray]]:
    """Return a file's bytes and read-only views of its tensors, without loading either."""
    entries = read_header(path)
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return data, {
        name: np.frombuffer(data[entry.start : entry.end], get_numpy_dtype(entry.dtype)).reshape(entry.shape)
        for name, entry in entries.items()
    }


def release_pages(data: Any) -> None:
    """If this array or buffer is a view of a mapped file, stop the pages read so far from counting as memory in use."""
    while isinstance(data, np.ndarray | memoryview):
        data = data.base if isinstance(data, np.ndarray) else data.obj
    if isinstance(data, mmap.mmap) and sys.platform != "win32":
        data.madvise(mmap.MADV_DONTNEED)


def split_chunks(chunks: Iterable[Buffer]) -> Iterator[memoryview]:
    """Split chunks of bytes so that a mapped file can be read through in constant memory."""
    for chunk in chunks:
        for start in range(0, len(chunk), _CHUNK_BYTES):
            yield memoryview(chunk)[start : start + _CHUNK_BYTES]
            release_pages(chunk)


def encode_header(tensors: Mapping[str, tuple[str, tuple[int, ...]]], metadata: Any = None) -> bytes:
    """Return the header of a file that stores these (dtype, shape) tensors in the order given."""
    header: dict[str, object] = {"__metadata__": metadata or {"format": "pt"}}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        end = offset + math.prod(shape) * DTYPES[dtype][1]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def encode_arrays(arrays: Mapping[str, np.ndarray]) -> tuple[Buffer, ...]:
    """Return the chunks of a file that holds these arrays, widest type first so that each is aligned."""
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    header = encode_header({name: (get_dtype_code(arrays[name]), arrays[name].shape) for name in names})
    return (header, *(get_array_bytes(arrays[name]) for name in names))
