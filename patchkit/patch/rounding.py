"""Converting blocks of weights to fp32 and back, rounding to nearest with ties to even."""

import numpy as np


class Accumulator:
    """Holds one block of weights in fp32. A block is a contiguous matrix of their bits, as unsigned integers.

    A bf16 value is the upper half of an fp32 one. Moving those halves takes a third of the time of ml_dtypes' casts,
    which would otherwise cost as much as hashing. Like safetensors, this is little-endian.
    """

    def __init__(self, dtype: str, shape: tuple[int, ...]) -> None:
        height, width = shape
        self._float_type = {"F32": np.float32, "F16": np.float16, "BF16": None}[dtype]
        memory = np.empty(2 * height * width + 1, np.uint16)
        self._first_half = memory[:1]
        self._halves = memory[:-1].reshape(height, -1)
        self._words = self._halves.view(np.uint32)
        # Words at an offset of two bytes: each has one value's upper half below the next value's lower half.
        self._offset_words = memory[1:].view(np.uint32).reshape(shape)
        self.total = self._halves.view(np.float32)

    def load_block(self, block: np.ndarray) -> None:
        if self._float_type:
            self.total[...] = block.view(self._float_type)
        else:
            self._first_half.fill(0)
            self._offset_words[...] = block

    def round_into(self, block: np.ndarray) -> None:
        """Write the rounded `total` into the block. This overwrites `total`."""
        if self._float_type:
            block.view(self._float_type)[...] = self.total
            return
        self._words += 0x8000
        block[...] = self._offset_words
        # That rounded ties away from zero. A tie now has a lower half of zero, and its result must be even.
        rows = (self._halves.min(axis=1) == 0).nonzero()[0]
        if len(rows):
            block[rows] &= ~(self._words[rows].astype(np.uint16) == 0).astype(np.uint16)


def round_values(values: np.ndarray, dtype: str) -> np.ndarray:
    """Return the bits of a non-empty fp32 vector after rounding it to F16 or BF16."""
    accumulator = Accumulator(dtype, (1, len(values)))
    accumulator.total[0] = values
    rounded = np.empty((1, len(values)), np.uint16)
    accumulator.round_into(rounded)
    return rounded[0]
