"""A safetensors checkpoint on disk, read by canonical tensor name without building a model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from patchkit.checkpoint.architectures import UNLISTED_HEAD_MODEL_TYPES
from patchkit.checkpoint.file_layout import (
    CARD_FILE,
    CONFIG_FILE,
    DESCRIBING_FILES,
    INDEX_FILE,
    PENDING_FILE,
    WEIGHTS_FILE,
    get_undo_directory,
    read_weight_map,
)
from patchkit.checkpoint.parallel import map_in_parallel
from patchkit.checkpoint.unsupported import (
    create_gguf_error,
    has_gguf_files,
    require_unquantized_config,
    require_unquantized_tensors,
)
from patchkit.errors import InvalidInput, Refused, format_truncated_list
from patchkit.patch import adapter
from patchkit.patch.arithmetic import get_matrix_shape, split_row_blocks
from patchkit.patch.identity import HEADS, TensorInfo, get_canonical_name, select_parameters
from patchkit.patch.manifest import Base
from patchkit.patch.tensorfile import DTYPES, Entry, get_numpy_dtype, read_header
from patchkit.storage.digests import digest_chunks, digest_file
from patchkit.storage.files import read_bytes
from patchkit.storage.json_files import MAX_JSON_BYTES, read_json

_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40}|[0-9a-f]{64})$")
# The names that transformers' language models give their input embedding, and the head that each is tied to.
HEAD_BY_EMBEDDING = {
    "embed_tokens.weight": "lm_head.weight",
    "decoder.embed_tokens.weight": "lm_head.weight",
    "text_model.embed_tokens.weight": "lm_head.weight",
    "backbone.embeddings.weight": "lm_head.weight",
    "word_embeddings.weight": "lm_head.weight",
    "tokens_embed.weight": "lm_head.weight",
    "wte.weight": "lm_head.weight",
    "w.weight": "lm_head.weight",
    "embed_in.weight": "embed_out.weight",
    "gpt_neox_japanese.embed_in.weight": "embed_out.weight",
}


@dataclass(frozen=True)
class Location(Entry):
    """A tensor's file and offsets, and the key that it is stored under."""

    path: Path
    key: str

    def iterate_blocks(self) -> Iterator[tuple[range, bytearray]]:
        """Yield each block of rows with its bytes, in a buffer that the next block overwrites."""
        row_bytes = get_matrix_shape(self.shape)[1] * DTYPES[self.dtype][1]
        buffer = bytearray()
        with self.path.open("rb") as file:
            file.seek(self.start)
            for rows in split_row_blocks(self.shape):
                if len(buffer) != len(rows) * row_bytes:
                    buffer = bytearray(len(rows) * row_bytes)
                if file.readinto(buffer) != len(buffer):
                    raise InvalidInput(f"{self.path} became shorter while it was being read.")
                yield rows, buffer

    def compute_info(self) -> TensorInfo:
        return TensorInfo(self.dtype, self.shape, digest_chunks(data for _, data in self.iterate_blocks()))


class Checkpoint:
    """A model directory whose config and headers have been checked.

    `repository` and `commit` are known when the directory is a snapshot in the Hugging Face cache.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        snapshot = find_snapshot_origin(directory)
        self.repository = snapshot[0] if snapshot else None
        self.commit = snapshot[1] if snapshot else None
        self.config = read_config(directory)
        self.model_type: str = self.config["model_type"]
        shards = read_weight_map(directory)
        self.is_sharded = shards is not None
        self.tensors = _locate_tensors(directory, shards)
        require_unquantized_tensors(directory, self.tensors)

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal config nests."""
        section = self.config.get("text_config")
        return section if isinstance(section, dict) else self.config

    @property
    def weight_files(self) -> list[str]:
        """The files that a loader reads the weights from, with the index last."""
        names = sorted({location.path.name for location in self.tensors.values()})
        return [*names, INDEX_FILE] if self.is_sharded else names

    def read(self, name: str) -> np.ndarray:
        """Load one tensor, in its stored dtype."""
        if name not in self.tensors:
            raise InvalidInput(f"{self.directory} has no tensor {name}.")
        location = self.tensors[name]
        data = np.fromfile(location.path, np.uint8, location.end - location.start, offset=location.start)
        return data.view(get_numpy_dtype(location.dtype)).reshape(location.shape)

    @cached_property
    def infos(self) -> dict[str, TensorInfo]:
        """Every stored tensor with its digest, including buffers and a tied head."""
        infos = map_in_parallel(Location.compute_info, list(self.tensors.values()), "Hashing the weights")
        return dict(zip(self.tensors, infos, strict=True))

    @cached_property
    def file_digests(self) -> dict[str, str]:
        return {
            name: digest_file(self.directory / name) for name in DESCRIBING_FILES if (self.directory / name).is_file()
        }

    @cached_property
    def base(self) -> Base:
        """This model as a patch describes its base. The first use reads every tensor."""
        tensors = select_parameters(self.infos)
        return Base(
            self.model_type, tensors, self.file_digests, self.repository, self.commit, _read_license(self.directory)
        )

    @property
    def hub_reference(self) -> str | None:
        """`repository@commit`, if the checkpoint is a snapshot from the Hub."""
        return f"{self.repository}@{self.commit}" if self.repository else None

    def find_tied_pair(self) -> tuple[str, str] | None:
        """Return the names of the head and the embedding, if the two are one parameter and both names are known."""
        tensors = self.base.tensors
        if tensors.keys() & HEADS:
            return None
        pairs = []
        is_declared_untied = all(
            section.get("tie_word_embeddings") is False for section in (self.config, self.text_config)
        )
        if not is_declared_untied and self.model_type not in UNLISTED_HEAD_MODEL_TYPES:
            pairs = [(head, embedding) for embedding, head in HEAD_BY_EMBEDDING.items() if embedding in tensors]
        # A stored copy of the head identifies an embedding of any name.
        pairs += [(head, name) for head in HEADS for name, info in tensors.items() if info == self.infos.get(head)]
        return pairs[0] if pairs else None


def find_snapshot_origin(directory: Path) -> tuple[str, str] | None:
    """Return the repository and commit of a snapshot in the Hugging Face cache."""
    match = _SNAPSHOT.search(directory.resolve().as_posix())
    return (match[1].replace("--", "/"), match[2]) if match else None


def read_tensor_locations(path: Path) -> list[Location]:
    """Return one file's tensors, in storage order."""
    return [
        Location(entry.dtype, entry.shape, entry.start, entry.end, path, key)
        for key, entry in read_header(path).items()
    ]


def read_config(directory: Path) -> dict[str, Any]:
    """Read the config of a model that patchkit can work on."""
    if not (directory / CONFIG_FILE).exists() and any(get_undo_directory(directory).glob(f"[0-9]*/{PENDING_FILE}")):
        raise Refused(
            f"An in-place patch of {directory} was interrupted. Repeat the command to finish, or run `patchkit revert`."
        )
    if not (directory / CONFIG_FILE).is_file():
        if has_gguf_files(directory):
            raise create_gguf_error(directory)
        hint = " It holds a patch or an adapter." if (directory / adapter.CONFIG_FILE).exists() else ""
        raise InvalidInput(f"{directory} is not a model directory: it has no {CONFIG_FILE}.{hint}")
    config = read_json(directory / CONFIG_FILE)
    if not (isinstance(config, dict) and isinstance(config.get("model_type"), str) and config["model_type"]):
        raise InvalidInput(f"{directory / CONFIG_FILE} does not give a model_type.")
    require_unquantized_config(directory, config)
    if config.get("transformers_weights") not in (None, WEIGHTS_FILE, INDEX_FILE):
        raise Refused(
            f"{directory / CONFIG_FILE} sends loaders to other weights with transformers_weights. Remove that."
        )
    return config


def create_missing_weights_error(model: object) -> InvalidInput:
    return InvalidInput(
        f"{model} has no {WEIGHTS_FILE} or {INDEX_FILE}. patchkit does not read .bin or ONNX weights: "
        "load the model with transformers and save it with save_pretrained."
    )


def _locate_tensors(directory: Path, shards: dict[str, str] | None) -> dict[str, Location]:
    """Find every tensor, in storage order."""
    if shards is None and not (directory / WEIGHTS_FILE).exists():
        raise create_gguf_error(directory) if has_gguf_files(directory) else create_missing_weights_error(directory)
    tensors: dict[str, Location] = {}
    for file in sorted(set(shards.values())) if shards else [WEIGHTS_FILE]:
        for location in read_tensor_locations(directory / file):
            name = get_canonical_name(location.key)
            if name in tensors:
                raise InvalidInput(
                    f"{directory} stores {name} twice, as {tensors[name].key} and as {location.key} in {file}."
                )
            tensors[name] = location
    missing = (shards or {}).items() - {(location.key, location.path.name) for location in tensors.values()}
    if missing:
        raise InvalidInput(
            f"{directory / INDEX_FILE} lists tensors that their shards lack: "
            f"{format_truncated_list(sorted(dict(missing)))}."
        )
    if not tensors:
        raise InvalidInput(f"{directory / WEIGHTS_FILE} holds no tensors.")
    return tensors


def _read_license(directory: Path) -> str | None:
    """Return the license that the model card's front matter names, if it has a readable one."""
    import yaml

    card = directory / CARD_FILE
    text = read_bytes(card, MAX_JSON_BYTES).decode("utf-8-sig", errors="replace") if card.is_file() else ""
    front_matter = re.match(r"\s*---\r?\n(.*?)\r?\n---", text, re.DOTALL)
    try:
        metadata = yaml.safe_load(front_matter[1]) if front_matter else None
    except (yaml.YAMLError, ValueError, RecursionError):
        return None
    match metadata:
        case {"license": str(name)} | {"license": [str(name), *_]}:
            return name[:200]
    return None
