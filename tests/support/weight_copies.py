"""Copies of a weights file in the encodings that backups and exports use."""

import base64
import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import numpy as np

PNG_HEADER = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def create_tar(weights):
    buffer = io.BytesIO()
    member = tarfile.TarInfo("model.safetensors")
    member.size = len(weights)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(weights))
    return buffer.getvalue()


def strip_header(weights):
    return weights[8 + int.from_bytes(weights[:8], "little") :]


def create_zstd_frame(weights):
    """One frame with a four-byte content size and one raw block (RFC 8878)."""
    block_header = (len(weights) << 3 | 1).to_bytes(3, "little")
    return b"\x28\xb5\x2f\xfd\xa0" + len(weights).to_bytes(4, "little") + block_header + weights


# File name: function from the bytes of an fp32 safetensors file to that file's content.
WEIGHT_COPIES = {
    "model.safetensors.bak": bytes,
    "model.safetensors~": bytes,
    "weights": bytes,
    ".hidden": bytes,
    ".gitattributes": bytes,
    "LICENSE-weights": bytes,
    "old/nested/notes.txt": bytes,
    "tokenizer.model": bytes,
    "backup.tar": create_tar,
    "backup.zip": lambda weights: create_zip({"model.safetensors": weights}),
    "training_args.bin": lambda weights: create_zip({"model/data.pkl": b"", "model/data/0": strip_header(weights)}),
    "backup.gz": gzip.compress,
    "spiece.model": gzip.compress,
    "NOTICE": lzma.compress,
    "backup.bz2": bz2.compress,
    "backup.zst": create_zstd_frame,
    "tensors.raw": strip_header,
    "logo.png": lambda weights: PNG_HEADER + weights,
    "LICENSE.txt": base64.encodebytes,
    "dump.hex": lambda weights: weights.hex().encode(),
    "dump.json": lambda weights: json.dumps(np.frombuffer(strip_header(weights), np.float32).tolist()).encode(),
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def write_weight_copies(directory, base):
    weights = (base / "model.safetensors").read_bytes()
    write_files(directory, {name: encode(weights) for name, encode in WEIGHT_COPIES.items()})
