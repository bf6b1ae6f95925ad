"""Computing next-token logits for a batch of prompts, one step at a time."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation.utils import ALL_CACHE_NAMES

from patchkit.runtime.batches import PADDING_TOKEN, Batch, Tokens
from patchkit.runtime.devices import upload_values
from patchkit.runtime.head import OutputHead
from patchkit.runtime.prefix_tree import build_ancestor_mask, convert_to_additive_mask, run_masked
from patchkit.runtime.row_cache import RowCache


class Decoder(Protocol):
    """`indices` has the caller's index of each prompt, in the order of the initial rows."""

    indices: list[int]

    def run_prompts(self) -> Tensor:
        """Return the fp32 logits that follow each prompt, (rows, vocabulary)."""

    def select_rows(self, rows: Sequence[int]) -> None:
        """Keep only `rows`."""

    def run_step(self, tokens: Tensor) -> Tensor:
        """Append one of `tokens` to each row, and return the logits that follow."""


class PaddedDecoder:
    """One row per prompt, padded on the left, with the cache that the model creates.

    Without `use_cache`, each step runs the whole rows again. So does the step that passes `rope_threshold`, which
    invalidates the cached keys. `additive_mask` passes steps a 4-D mask, which transformers uses as it is: it reads a
    2-D mask on the host, which waits for the device.
    """

    def __init__(
        self,
        model: Any,
        head: OutputHead,
        prompts: Mapping[int, Tokens],
        *,
        use_cache: bool = True,
        additive_mask: bool = False,
        rope_threshold: int | None = None,
    ) -> None:
        self.indices = list(prompts)
        self._head = head
        self._use_cache = use_cache
        self._additive_mask = additive_mask
        self._rope_threshold = rope_threshold
        self._takes_positions = "position_ids" in signature(model.forward).parameters
        self._cache_inputs: dict[str, Any] = {}
        width = max(map(len, prompts.values()))
        rows = [(PADDING_TOKEN,) * (width - len(prompt)) + tuple(prompt) for prompt in prompts.values()]
        self._token_ids = upload_values(rows, head.device)
        padding_lengths = [width - len(prompt) for prompt in prompts.values()]
        self._padding_lengths = upload_values(padding_lengths, head.device) if any(padding_lengths) else None

    def run_prompts(self) -> Tensor:
        return self._run_columns(0)

    def select_rows(self, rows: Sequence[int]) -> None:
        row_indices = upload_values(rows, self._head.device)
        self._token_ids = self._token_ids[row_indices]
        if self._padding_lengths is not None:
            self._padding_lengths = self._padding_lengths[row_indices]
        for cache in self._cache_inputs.values():
            # Unlike `batch_select_indices`, this beam-search method also covers recurrent and convolutional states.
            cache.reorder_cache(row_indices)

    def run_step(self, tokens: Tensor) -> Tensor:
        cached_length = self._token_ids.shape[1]
        self._token_ids = torch.cat([self._token_ids, tokens[:, None]], dim=1)
        if cached_length == self._rope_threshold and self._padding_lengths is None:
            self._cache_inputs = {}
        return self._run_columns(cached_length if self._cache_inputs else 0)

    def _run_columns(self, start: int) -> Tensor:
        inputs = {"input_ids": self._token_ids[:, start:], "use_cache": self._use_cache, **self._cache_inputs}
        if self._padding_lengths is not None:
            columns = torch.arange(self._token_ids.shape[1], device=self._head.device)
            positions = columns - self._padding_lengths[:, None]
            if start and self._additive_mask:
                inputs["attention_mask"] = convert_to_additive_mask(positions >= 0, self._head.dtype)[:, None, None]
            elif not start or "cache_params" not in inputs:
                # Mamba's mask has one column per input token, and only a prompt has padding.
                inputs["attention_mask"] = (positions >= 0).long()
            if self._takes_positions:
                inputs["position_ids"] = positions[:, start:].clamp(min=0)
        logits, output = self._head.compute_last_logits(**inputs)
        if self._use_cache:
            self._cache_inputs = {name: output[name] for name in ALL_CACHE_NAMES if name in output}
        return logits


class TreeDecoder:
    """The prompts are the paths of `tree`, and each generated token is a new leaf in the same row."""

    def __init__(self, head: OutputHead, tree: Batch, cache: Any = None) -> None:
        self.indices = list(tree.paths)
        self._head = head
        self._tree = tree
        # Without a config, no layer of the cache discards slots outside a sliding window.
        self._cache = DynamicCache() if cache is None else cache
        self._positions = [len(path) for path in tree.paths.values()]
        # (rows, slots): the slots that each row attends to.
        self._mask = torch.empty(0)

    def run_prompts(self) -> Tensor:
        leaves = upload_values([path[-1] for path in self._tree.paths.values()], self._head.device)
        mask = build_ancestor_mask(self._tree, self._head.device)
        hidden = run_masked(self._head, self._tree.tokens, self._tree.positions, mask, self._cache)
        self._mask = mask[leaves]
        return self._head.compute_logits(hidden[leaves])

    def select_rows(self, rows: Sequence[int]) -> None:
        self._mask = self._mask[upload_values(rows, self._head.device)]
        self._positions = [self._positions[row] for row in rows]

    def skip_slots(self, slot_count: int) -> None:
        """Account for `slot_count` slots that the cache has appended and that no row attends to."""
        self._mask = torch.cat([self._mask, self._mask.new_zeros(len(self._mask), slot_count)], dim=1)

    def run_step(self, tokens: Tensor) -> Tensor:
        new_leaves = torch.eye(len(tokens), dtype=torch.bool, device=self._head.device)
        self._mask = torch.cat([self._mask, new_leaves], dim=1)
        hidden = run_masked(self._head, tokens, self._positions, self._mask, self._cache)
        self._positions = [position + 1 for position in self._positions]
        return self._head.compute_logits(hidden)


class RowDecoder:
    """The prompts run as the prefix trees `trees`. Each then gets a row of a `RowCache` with `capacity` slots.

    Unlike a `TreeDecoder`'s, a step attends only over each sequence's own tokens.
    """

    def __init__(self, head: OutputHead, trees: Sequence[Batch], capacity: int) -> None:
        self.indices = [index for tree in trees for index in tree.paths]
        self._head = head
        self._trees = trees
        self._capacity = capacity
        # For each row of the caller: its number of cached tokens, and its row of the cache.
        self._lengths = [len(path) for tree in trees for path in tree.paths.values()]
        self._cache_rows = list(range(len(self.indices)))

    def run_prompts(self) -> Tensor:
        leaf_states = []
        row_count = 0
        for tree in self._trees:
            tree_cache = DynamicCache()
            mask = build_ancestor_mask(tree, self._head.device)
            hidden = run_masked(self._head, tree.tokens, tree.positions, mask, tree_cache)
            paths = list(tree.paths.values())
            leaf_states.append(hidden[upload_values([path[-1] for path in paths], self._head.device)])
            if not row_count:
                self._cache = RowCache(tree_cache, len(self.indices), self._capacity)
            self._cache.copy_paths(tree_cache, range(row_count, row_count + len(paths)), paths)
            row_count += len(paths)
        return self._head.compute_logits(torch.cat(leaf_states))

    def select_rows(self, rows: Sequence[int]) -> None:
        self._lengths = [self._lengths[row] for row in rows]
        cache_rows = [self._cache_rows[row] for row in rows]
        # Only the rows past the new end move, into the free ones before it.
        sources = [row for row in cache_rows if row >= len(rows)]
        destinations = sorted(set(range(len(rows))) - set(cache_rows))
        self._cache.move_rows(sources, destinations, max(self._lengths))
        moves = dict(zip(sources, destinations, strict=True))
        self._cache_rows = [moves.get(row, row) for row in cache_rows]

    def run_step(self, tokens: Tensor) -> Tensor:
        device = self._head.device
        order = sorted(range(len(tokens)), key=self._cache_rows.__getitem__)
        positions = upload_values([self._lengths[row] for row in order], device)
        self._lengths = [length + 1 for length in self._lengths]
        width = max(self._lengths)
        self._cache.prepare_step(positions, width)
        mask = torch.arange(width, device=device) <= positions[:, None, None, None]
        hidden = self._head.compute_inputs(
            input_ids=tokens[upload_values(order, device), None],
            position_ids=positions[:, None],
            attention_mask=convert_to_additive_mask(mask, self._head.dtype),
            past_key_values=self._cache,
            use_cache=True,
        )
        return self._head.compute_logits(hidden[upload_values(self._cache_rows, device), 0])
