"""Tiny checkpoints and patches, built with NumPy alone. transformers can load the checkpoints."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.reader import Checkpoint
from patchkit.patch.edits import AddRows, Edit, LowRank
from patchkit.patch.store import write_patch
from patchkit.patch.tensorfile import get_numpy_dtype
from patchkit.storage.atomic import create_directory_atomically

VOCAB = 24
WIDTH = 8
HIDDEN = 12
LAYERS = 2
DOWN = "layers.0.mlp.down_proj.weight"
QUERY = "layers.1.self_attn.q_proj.weight"
EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"


def draw_random_array(*shape: int, seed: int = 0, dtype: str = "F32") -> np.ndarray:
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(get_numpy_dtype(dtype))


def build_llama_tensors(dtype: str = "F32", *, tied: bool = True, seed: int = 0) -> dict[str, np.ndarray]:
    shapes = {f"model.{EMBEDDING}": (VOCAB, WIDTH), "model.norm.weight": (WIDTH,)}
    layer = {
        **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
        **{f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")},
        "mlp.down_proj": (WIDTH, HIDDEN),
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
    }
    shapes |= {f"model.layers.{index}.{name}.weight": shape for index in range(LAYERS) for name, shape in layer.items()}
    if not tied:
        shapes[HEAD] = (VOCAB, WIDTH)
    return {
        key: draw_random_array(*shape, seed=1000 * seed + index, dtype=dtype)
        for index, (key, shape) in enumerate(shapes.items())
    }


def write_checkpoint(directory: Path, tensors: Mapping[str, np.ndarray], config: Mapping, *, shards: int = 1) -> Path:
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "README.md").write_text("---\nlicense: apache-2.0\n---\nA tiny model.\n")
    names = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    files = {key: names[index % shards] if shards > 1 else "model.safetensors" for index, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({key: tensors[key].copy() for key in files if files[key] == file}, directory / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": files}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    return directory


def write_llama(
    directory: Path,
    dtype: str = "F32",
    *,
    tied: bool = True,
    shards: int = 1,
    seed: int = 0,
    extra: Mapping[str, np.ndarray] | None = None,
) -> Path:
    """Write a two-layer Llama. `extra` adds or replaces tensors by their keys on disk."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": get_numpy_dtype(dtype).name,
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "tie_word_embeddings": tied,
    }
    tensors = build_llama_tensors(dtype, tied=tied, seed=seed) | dict(extra or {})
    return write_checkpoint(directory, tensors, config, shards=shards)


def build_neuron_edit(indices: Sequence[int] = (1, 5), *, seed: int = 1) -> AddRows:
    """Return an edit to columns of the first MLP's output projection."""
    return AddRows(DOWN, 1, np.array(indices, np.int64), draw_random_array(len(indices), WIDTH, seed=seed))


def build_low_rank_edit(
    tensor: str = QUERY, shape: tuple[int, int] = (WIDTH, WIDTH), *, rank: int = 2, seed: int = 2
) -> LowRank:
    return LowRank(
        tensor, draw_random_array(rank, shape[1], seed=seed), draw_random_array(shape[0], rank, seed=seed + 100)
    )


def make_patch(directory: Path, base: Path, edits: Sequence[Edit], label: str | None = None) -> Path:
    """Bind edits to a base, and write their manifest and weights."""
    with create_directory_atomically(directory) as temporary_directory:
        write_patch(build_patch(Checkpoint(base), label or directory.name, edits), temporary_directory)
    return directory


def read_stored_tensors(directory: Path) -> dict[str, np.ndarray]:
    """Return every tensor in a directory by its key on disk, as the safetensors library reads it."""
    get_numpy_dtype("BF16")
    tensors = {}
    for path in directory.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    return tensors


def read_file_bytes(directory: Path) -> dict[str, bytes]:
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }
