"""Recognizing checkpoints that cannot be patched, because they are quantized or GGUF, with advice on what to use."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from patchkit.errors import InvalidInput, Refused
from patchkit.patch.identity import is_buffer
from patchkit.patch.tensorfile import Entry
from patchkit.storage.json_files import read_json

MODELOPT_CONFIG_FILE = "hf_quant_config.json"
GGUF_SUFFIX = ".gguf"
_GGUF_MAGIC = b"GGUF"
_INTEGER_DTYPES = ("I8", "U8", "I16", "U16", "I32", "U32", "I64", "U64")
# Integer tensors that hold attention masks or lookup tables, and no weights.
_TABLE_NAME = re.compile(r"(?:mask|[._]bias|_ids|_index|_indices)$")


def require_unquantized_config(directory: Path, config: Mapping[str, Any]) -> None:
    """Raise if `config` or ModelOpt's file in `directory` declares quantized weights."""
    for section in (config, config.get("text_config")):
        for key in ("quantization_config", "quantization"):
            if isinstance(section, Mapping) and section.get(key):
                raise _create_quantization_error(directory, f"its config sets {key}")
    if not (directory / MODELOPT_CONFIG_FILE).exists():
        return
    match read_json(directory / MODELOPT_CONFIG_FILE):
        case {"quantization": {"quant_algo": None}}:
            return  # Only the KV cache is quantized.
    raise _create_quantization_error(directory, f"it has ModelOpt's {MODELOPT_CONFIG_FILE}")


def require_unquantized_tensors(directory: Path, tensors: Mapping[str, Entry]) -> None:
    """Raise if a weight is FP8 or an integer. With no config to declare that, transformers would omit its scales."""
    for name, entry in tensors.items():
        if _is_quantized(name, entry):
            raise _create_quantization_error(directory, f"it stores {name} as {entry.dtype}")


def is_gguf_file(path: Path) -> bool:
    """Whether `path` is a GGUF file. Ollama stores its GGUF files without a suffix."""
    if path.suffix.lower() == GGUF_SUFFIX:
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC
    except OSError:
        return False


def has_gguf_files(directory: Path) -> bool:
    """Whether `directory` holds a GGUF file, directly or in a subdirectory for one quantization type."""
    return any(any(directory.glob(f"{parent}*{GGUF_SUFFIX}")) for parent in ("", "*/"))


def create_gguf_error(reference: object) -> InvalidInput:
    return InvalidInput(
        f"{reference} holds GGUF weights, and patchkit reads only safetensors. Use the transformers model or PEFT "
        "adapter that it was converted from (base_model in its card). After `patchkit apply`, convert the patched "
        "model with llama.cpp's convert_hf_to_gguf.py, and quantize it with llama-quantize."
    )


def _is_quantized(name: str, entry: Entry) -> bool:
    if entry.dtype.startswith("F8"):
        return True
    if entry.dtype not in _INTEGER_DTYPES or is_buffer(name) or _TABLE_NAME.search(name):
        return False
    # Quantizers pack weights into at most 32 bits, under many names. 64-bit matrices are indices.
    return name.endswith("weight") or (len(entry.shape) > 1 and entry.dtype not in ("I64", "U64"))


def _create_quantization_error(directory: Path, evidence: str) -> Refused:
    return Refused(
        f"{directory} is quantised: {evidence}. Patch the fp32, fp16 or bf16 model, and quantise the result."
    )
