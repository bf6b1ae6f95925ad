"""The names of the files in a model directory, and of its undo directory."""

from pathlib import Path, PurePosixPath

from patchkit.errors import InvalidInput
from patchkit.storage.json_files import read_json

CARD_FILE = "README.md"
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
HIDDEN_SUFFIX = ".patching"  # Hides a file from loaders while an in-place patch is in progress.
PENDING_FILE = "pending.json"  # The journal of such a patch, in a numbered subdirectory of the undo directory.

# The files whose digests a patch records beside its base's tensors.
DESCRIBING_FILES = (
    CONFIG_FILE,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)

# Weights in any format, as patterns over whole paths. A git clone keeps a second copy of them under .git.
_FORMATS = "safetensors bin pt pth ckpt h5 keras msgpack ot npz onnx gguf ggml llamafile tflite mlmodel nemo pte"
_DIRECTORIES = ".git .cache onnx openvino coreml *.mlpackage *.mlmodelc"
WEIGHT_PATTERNS = (
    *(f"*.{suffix}" for suffix in _FORMATS.split()),
    *(f"{name}/*" for name in _DIRECTORIES.split()),
    "*.onnx[._]data*",
    "*.ckpt[.-]*",
)


def read_weight_map(directory: Path) -> dict[str, str] | None:
    """Return each tensor's shard, or None without an index. As in transformers, a single file takes precedence."""
    if (directory / WEIGHTS_FILE).exists() or not (directory / INDEX_FILE).exists():
        return None
    index = read_json(directory / INDEX_FILE)
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(shards, dict) and shards and all(isinstance(name, str) for name in shards.values())):
        raise InvalidInput(f"{directory / INDEX_FILE} has no weight_map from tensors to files.")
    for name in set(shards.values()):
        if not (is_inside(name) and "/" not in name and name.endswith(".safetensors")):
            raise InvalidInput(
                f"{directory / INDEX_FILE} names {name!r}, which is not a safetensors file in that directory."
            )
    return shards


def get_undo_directory(model: Path) -> Path:
    """Return the sibling directory of `model` that holds what in-place patches removed from it."""
    model = model.resolve()
    return model.with_name(f"{model.name}.undo")


def is_inside(name: str) -> bool:
    """Whether a relative path stays within its directory on every system."""
    path = PurePosixPath(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or set(name) & set("\\:\0"))
