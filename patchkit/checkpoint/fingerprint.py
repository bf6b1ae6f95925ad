"""A short sketch of a model's weights that survives fine-tuning and rounding, and that independent training does not.

Each bit says which of two elements in one row of a matrix is larger. If two models' weights are jointly normal with
correlation ρ, a bit differs with probability arccos(ρ) / π, so the Hamming distance estimates ρ.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np
from blake3 import blake3

from patchkit.checkpoint.reader import Checkpoint, Location
from patchkit.patch.arithmetic import get_matrix_shape
from patchkit.patch.edits import FLOATS
from patchkit.patch.identity import TensorInfo
from patchkit.patch.tensorfile import get_numpy_dtype

# The estimate of a correlation of 0 has a standard error of 0.1.
BIT_COUNT = 256
# Up to this many edited matrices, and as many others.
MATRIX_COUNT = 16
MIN_MATRIX_WIDTH = 4


def is_weight_matrix(info: TensorInfo) -> bool:
    """Return whether a tensor is initialized randomly. Norms and biases start equal in unrelated models."""
    return info.dtype in FLOATS and len(info.shape) >= 2 and min(get_matrix_shape(info.shape)) >= MIN_MATRIX_WIDTH


def compute_fingerprint(checkpoint: Checkpoint, edited_names: Collection[str]) -> dict[str, str]:
    """Return `BIT_COUNT` bits in hexadecimal for each of a sample of the matrices, by canonical name."""
    tensors = checkpoint.base.tensors
    names = [name for name, info in sorted(tensors.items()) if is_weight_matrix(info)]
    edited_matrices = [name for name in names if name in edited_names]
    other_matrices = [name for name in names if name not in edited_names]
    selected_names = _select_evenly(edited_matrices) + _select_evenly(other_matrices)
    return {
        name: np.packbits(_read_bits(name, checkpoint.tensors[name], tensors[name].shape)).tobytes().hex()
        for name in sorted(selected_names)
    }


def estimate_correlations(
    fingerprint: Mapping[str, str], base_tensors: Mapping[str, TensorInfo], locations: Mapping[str, Location]
) -> dict[str, float]:
    """Return the correlation of each fingerprinted matrix of the base with the one in `locations`."""
    correlations = {}
    for name, digits in fingerprint.items():
        if name in locations and name in base_tensors and is_weight_matrix(base_tensors[name]):
            base_bits = np.unpackbits(np.frombuffer(bytes.fromhex(digits), np.uint8))
            bits = _read_bits(name, locations[name], base_tensors[name].shape)
            correlations[name] = math.cos(math.pi * float(np.mean(bits != base_bits)))
    return correlations


def map_matrix(location: Location) -> np.ndarray:
    """Map a tensor into memory as a matrix whose rows run along its last axis."""
    dtype = get_numpy_dtype(location.dtype)
    return np.memmap(location.path, dtype, "r", location.start, get_matrix_shape(location.shape))


def _select_evenly(names: list[str]) -> list[str]:
    count = min(len(names), MATRIX_COUNT)
    return [names[index * len(names) // count] for index in range(count)]


def _read_bits(name: str, location: Location, base_shape: tuple[int, ...]) -> np.ndarray:
    """The positions follow from the name and the base's shape, so they stay the same if the vocabulary grows."""
    height, width = get_matrix_shape(base_shape)
    # NumPy's generators may change between releases, and stored fingerprints may not.
    draws = np.frombuffer(blake3(name.encode()).digest(3 * 4 * BIT_COUNT), "<u4").reshape(3, -1).astype(np.int64)
    rows = draws[0] % height
    first_columns = draws[1] % width
    second_columns = (first_columns + 1 + draws[2] % (width - 1)) % width
    matrix = map_matrix(location)
    return matrix[rows, first_columns].astype(np.float32) > matrix[rows, second_columns].astype(np.float32)
