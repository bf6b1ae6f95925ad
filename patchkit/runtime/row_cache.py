"""A preallocated key-value cache with one row per sequence, in which a token's slot is its position."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from patchkit.runtime.devices import upload_values


class RowCache(DynamicCache):
    """Holds `capacity` slots for each of `row_count` rows. A step writes in place, and copies no earlier slot.

    Its layers are those of `template`, a `DynamicCache` without a config after one forward pass.
    """

    def __init__(self, template: DynamicCache, row_count: int, capacity: int) -> None:
        super().__init__()
        self.layers = [_RowLayer(layer, row_count, capacity) for layer in template.layers]

    def copy_paths(self, tree_cache: DynamicCache, rows: Sequence[int], paths: Sequence[Sequence[int]]) -> None:
        """Start each of `rows` with the slots in the corresponding one of `paths`, from a prefix tree's cache."""
        triples = [
            (row, position, slot) for row, path in zip(rows, paths, strict=True) for position, slot in enumerate(path)
        ]
        indices = torch.tensor(triples).T.contiguous()
        for buffer, states in zip(self._iterate_buffers(), iterate_states(tree_cache), strict=True):
            row_indices, positions, slots = upload_values(indices, buffer.device)
            buffer[row_indices, :, positions] = states[0].transpose(0, 1)[slots]

    def move_rows(self, sources: Sequence[int], destinations: Sequence[int], width: int) -> None:
        """Copy the first `width` slots of each row in `sources` to its row in `destinations`."""
        for buffer in self._iterate_buffers():
            for source, destination in zip(sources, destinations, strict=True):
                buffer[destination, :, :width] = buffer[source, :, :width]

    def prepare_step(self, positions: Tensor, width: int) -> None:
        """Make the next pass write one token at each of `positions`, and read the first `width` slots."""
        rows = torch.arange(len(positions), device=positions.device)
        for layer in self.layers:
            layer.prepare_step(rows, positions, width)

    def _iterate_buffers(self) -> Iterator[Tensor]:
        return (buffer for layer in self.layers for buffer in layer.buffers)


def iterate_states(cache: DynamicCache) -> Iterator[Tensor]:
    """Yield the keys and the values of each layer that stores its own: (rows, heads, slots, head width)."""
    return (states for layer in cache.layers if layer.is_initialized for states in (layer.keys, layer.values))


class _RowLayer(DynamicLayer):
    def __init__(self, template: DynamicLayer, row_count: int, capacity: int) -> None:
        super().__init__()
        templates = (template.keys, template.values) if template.is_initialized else ()
        # Masked slots are still multiplied, so they must be finite.
        self.buffers = [states.new_zeros(row_count, states.shape[1], capacity, states.shape[3]) for states in templates]
        self._length = 0

    def prepare_step(self, rows: Tensor, positions: Tensor, width: int) -> None:
        self._rows = rows
        self._positions = positions
        self._width = width
        self._length = width - 1

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        rows = self._rows.to(key_states.device)
        positions = self._positions.to(key_states.device)
        for buffer, states in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[rows, :, positions] = states[:, :, 0]
        self._length = self._width
        keys, values = (buffer[: len(rows), :, : self._width] for buffer in self.buffers)
        return keys, values

    def get_seq_length(self) -> int:
        return self._length
