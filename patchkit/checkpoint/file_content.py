"""Deciding from a file's content whether it may hold model weights.

Weights can be stored in too many formats to list, so this recognizes the formats that do not hold them: text,
tokenizer models, images, PDF, TensorBoard logs and `training_args.bin`. Every other file may hold weights.
"""

import codecs
import io
import re
import zipfile
from pathlib import Path

from patchkit.checkpoint.loader_files import is_loader_file
from patchkit.checkpoint.record import PROVENANCE_FILES, RECORD_FILE
from patchkit.patch.store import EVALUATION_FILE
from patchkit.storage.files import read_bytes

MAX_INSPECTED_BYTES = 128 * 2**20
TRAINING_ARGUMENTS_FILE = "training_args.bin"
BINARY_TOKENIZER_FILE = "tokenizer.bin"

# A signature envelope holds its statement in base64, and an evaluation holds numbers.
_EVIDENCE_FILES = (RECORD_FILE, EVALUATION_FILE, *PROVENANCE_FILES)
# Excludes the control characters that occur in logs and old licence texts.
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_INLINE_IMAGE = re.compile(rb"data:image/[\w.+-]+;base64,[\w+/=\r\n]+")
_ENCODED_DATA = re.compile(
    rb"""
      (?<![\w+/-]) (?: [\w+/-]{2048} | (?:[\w+/-]{60,}+\r?\n){32} )  # base64 or hexadecimal
    | (?<![\d.]) (?: \d++\.\d++ (?:[eE][+-]?\d++)?+ [\s,;\[\]-]++ ){256}  # an array of floats
    """,
    re.VERBOSE,
)
_ALLOWED_SIGNATURE = re.compile(
    rb"""
      \x89PNG\r\n | \xff\xd8\xff | GIF8[79]a | RIFF....WEBP | %PDF-
    | \n.\n.{2,128}\x15  # SentencePiece: the first piece's text, then its score
    | .{12,32}brain\.Event:  # TensorBoard
    """,
    re.VERBOSE | re.DOTALL,
)
_CONTAINER_SIGNATURE = re.compile(
    rb"""
      \x1f\x8b | \x28\xb5\x2f\xfd | \xfd7zXZ | \x5d\x00\x00 | BZh | \x04\x22\x4d\x18 | \x78[\x01\x5e\x9c\xda]  # streams
    | 7z\xbc\xaf | Rar! | .{257}ustar  # archives
    | GGUF | \x89HDF | \x93NUMPY | \x80[\x02-\x05]  # tensor formats and pickle
    """,
    re.VERBOSE | re.DOTALL,
)


def may_hold_weights(path: Path, name: str) -> bool:
    """Whether `path`, after following symbolic links, is anything but a file in a format without weights.

    `name` is its POSIX path relative to the model or patch directory.
    """
    if not path.is_file() or path.stat().st_size > MAX_INSPECTED_BYTES:
        return True
    content = read_bytes(path, MAX_INSPECTED_BYTES)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and not is_container(content):
        content = content.decode("utf-16", errors="replace").encode()
    if is_text(content):
        if is_loader_file(name) or name in _EVIDENCE_FILES:
            return False
        return _ENCODED_DATA.search(_INLINE_IMAGE.sub(b"", content)) is not None
    if name == TRAINING_ARGUMENTS_FILE:
        return not _is_torch_archive_without_tensors(content)
    if is_loader_file(name) or name == BINARY_TOKENIZER_FILE:
        return is_container(content)
    return not is_allowed_binary(content)


def is_text(content: bytes) -> bool:
    return _CONTROL_CHARACTER.search(content) is None


def is_allowed_binary(content: bytes) -> bool:
    return _ALLOWED_SIGNATURE.match(content) is not None and not is_container(content)


def is_container(content: bytes) -> bool:
    """Whether `content` is an archive or a tensor file. Safetensors and zip data are also found after a prefix."""
    return (
        _CONTAINER_SIGNATURE.match(content) is not None
        or b'"data_offsets"' in content
        or zipfile.is_zipfile(io.BytesIO(content))
    )


def _is_torch_archive_without_tensors(content: bytes) -> bool:
    """`torch.save` writes the pickle to `NAME/data.pkl`, and each tensor's storage under `NAME/data/`."""
    try:
        member_names = zipfile.ZipFile(io.BytesIO(content)).namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False
    has_pickle = any(name.endswith("/data.pkl") for name in member_names)
    return has_pickle and not any("/data/" in name for name in member_names)
