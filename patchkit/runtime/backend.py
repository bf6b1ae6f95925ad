"""Forward passes through any transformers language model: padded batches by default, prefix trees where verified."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from patchkit.errors import InvalidInput
from patchkit.runtime import distributed
from patchkit.runtime.batches import Batch, BatchLimits, Tokens, build_padded_batch, group_by_length
from patchkit.runtime.decoders import Decoder, PaddedDecoder, RowDecoder, TreeDecoder
from patchkit.runtime.devices import upload_values
from patchkit.runtime.equivalence import build_probe, detect_capabilities
from patchkit.runtime.head import OutputHead
from patchkit.runtime.lengths import read_length_limits
from patchkit.runtime.memory import CPU_TOKENS, Memory
from patchkit.runtime.packed_weights import PackedWeights
from patchkit.runtime.prefix_tree import build_ancestor_mask, get_common_prefix_length, group_into_trees, run_masked
from patchkit.runtime.row_cache import iterate_states

# A sequence with this many tokens outside any shared prefix is scored with causal attention, which needs no mask.
LONG_TEXT_TOKENS = 256
# The limits of a generation batch, as multiples of `Memory.tokens`: for its prompts, and for its whole cache. A tree's
# cache is smaller, because each step attends over all of it.
PROMPT_FACTOR = 4
PADDED_CACHE_FACTOR = 16
TREE_CACHE_FACTOR = 8
# On a CPU a step reads every weight, so rows are added until their cache has this size.
CPU_CACHE_BYTES = 2**30
# Generation stays in a tree if that has at most this many slots for each token of its longest prompt. Each step then
# reads a long shared prefix once, and not once for each row.
MAX_TREE_SLOTS_PER_TOKEN = 3


class ModelBackend:
    """Runs `model`'s stock forward pass. The constructor checks which optimizations leave its logits unchanged."""

    def __init__(self, model: Any, memory: Memory) -> None:
        self._model = model
        self._memory = memory
        self._running_batch: Batch | None = None
        self.packed_weights = PackedWeights(model)
        self.limits = read_length_limits(model.config.get_text_config())
        probe = build_probe(model, self.limits)
        with torch.inference_mode(False), torch.no_grad():
            self.head = OutputHead(model, upload_values(probe, model.device))
            self.capabilities = detect_capabilities(model, self.head, probe, TREE_CACHE_FACTOR * memory.tokens)

    def build_batches(self, sequences: Sequence[Tokens]) -> Iterator[Batch]:
        """Arrange `sequences` in batches for `run_batch`, and yield this process's."""
        new_token_counts = dict.fromkeys(range(len(sequences)), 0)
        self._require_within_context(sequences, new_token_counts)
        tree_sequences = self._select_tree_sequences(sequences, new_token_counts, self._memory.tokens)
        tree_sequences = _exclude_long_text(tree_sequences)
        other_sequences = {index: sequence for index, sequence in enumerate(sequences) if index not in tree_sequences}
        slot_count = self._memory.tokens
        if sequences and torch.is_grad_enabled() and distributed.get_world_size() > 1:
            # A training step may fill less than one batch. Otherwise batches and results are those of one process.
            total = _count_tree_slots(tree_sequences) + sum(map(len, other_sequences.values()))
            slot_count = min(slot_count, total // distributed.get_world_size() + max(map(len, sequences)))
        limits = BatchLimits(slot_count, slot_count, self.limits.context_length, row_count=slot_count)
        keys = {
            index: self._get_padding_key(len(sequence), 0, self.capabilities.right_padding)
            for index, sequence in other_sequences.items()
        }
        groups = group_by_length(other_sequences, new_token_counts, keys, limits)
        trees = group_into_trees(tree_sequences, new_token_counts, limits)
        return distributed.shard_by_rank([*trees, *map(build_padded_batch, groups)])

    def run_batch(self, batch: Batch) -> Tensor:
        """Return the output head's input for each slot of `batch`, (slots, width). Differentiable."""
        device = self.head.device
        self._running_batch = batch
        try:
            if batch.has_branches:
                return run_masked(self.head, batch.tokens, batch.positions, build_ancestor_mask(batch, device))
            # No token of a causal model reads the padding to its right, and the fused kernel takes no mask.
            token_ids = upload_values(batch.tokens, device).view(batch.row_count, -1)
            return self.head.compute_inputs(input_ids=token_ids, use_cache=False).flatten(0, 1)
        finally:
            self._running_batch = None

    def get_token_indices(self, start: int = 0) -> list[int]:
        """For a forward hook during `run_batch`: return the slots at positions from `start` on. None is padding."""
        assert self._running_batch is not None, "No batch is running."
        return [slot for slot, position in enumerate(self._running_batch.positions) if position >= start]

    def select_tokens(self, activations: Tensor, start: int = 0) -> Tensor:
        """Return the rows `get_token_indices(start)` of `activations`, which is (rows, length, width) or flattened."""
        activations = activations.reshape(-1, activations.shape[-1])
        indices = self.get_token_indices(start)
        if len(indices) == len(activations):
            return activations
        return activations[upload_values(indices, activations.device)]

    def build_decoders(self, prompts: Sequence[Tokens], max_new_tokens: Sequence[int]) -> Iterator[Decoder]:
        """Arrange `prompts` in batches for generation, and yield a decoder for each of this process's."""
        new_token_counts = dict(enumerate(max_new_tokens))
        self._require_within_context(prompts, new_token_counts)
        if not all(prompts):
            raise InvalidInput("A prompt has no tokens, and this model's tokenizer adds no BOS token. Give some text.")
        tokens = self._memory.tokens
        row_limits = (self.limits.context_length, self._memory.positions)
        tree_limits = BatchLimits(PROMPT_FACTOR * tokens, TREE_CACHE_FACTOR * tokens, *row_limits)
        tree_prompts = self._select_tree_sequences(prompts, new_token_counts, tree_limits.input_slots)
        has_alternative = self.capabilities.row_cache or self.capabilities.left_padding
        trees = [
            tree
            for tree in group_into_trees(tree_prompts, new_token_counts, tree_limits)
            if not has_alternative or _is_mostly_shared(tree, new_token_counts)
        ]
        tree_indices = {index for tree in trees for index in tree.paths}
        row_prompts = {}
        row_groups: list[dict[int, Tokens]] = []
        if self.capabilities.row_cache:
            row_prompts = {index: prompt for index, prompt in tree_prompts.items() if index not in tree_indices}
            limits = BatchLimits(self._get_row_cache_slots(), self._get_row_cache_slots(), *row_limits)
            row_groups += group_by_length(row_prompts, new_token_counts, dict.fromkeys(row_prompts), limits)
        other_prompts = {
            index: prompt for index, prompt in enumerate(prompts) if not (index in tree_indices or index in row_prompts)
        }
        keys = {
            index: self._get_padding_key(len(prompt), new_token_counts[index], self.capabilities.left_padding)
            for index, prompt in other_prompts.items()
        }
        limits = BatchLimits(PROMPT_FACTOR * tokens, PADDED_CACHE_FACTOR * tokens, *row_limits)
        groups = group_by_length(other_prompts, new_token_counts, keys, limits)
        batches: list[Batch | dict[int, Tokens]] = [*trees, *row_groups, *groups]
        for batch in distributed.shard_by_rank(batches):
            if isinstance(batch, Batch):
                yield TreeDecoder(self.head, batch)
                continue
            if batch.keys() <= row_prompts.keys():
                yield self._build_row_decoder(batch, new_token_counts)
                continue
            width = max(map(len, batch.values())) + max(new_token_counts[index] for index in batch)
            yield PaddedDecoder(
                self._model,
                self.head,
                batch,
                use_cache=self.capabilities.cache,
                additive_mask=self.capabilities.additive_mask and width <= self.limits.window_length,
                rope_threshold=self.limits.rope_threshold,
            )

    def _build_row_decoder(self, prompts: Mapping[int, Tokens], new_token_counts: Mapping[int, int]) -> RowDecoder:
        # Attention is quadratic in a tree's slots, while each further tree computes the shared prefix again.
        slot_count = self._memory.tokens + 2 * max(map(len, prompts.values()))
        limits = BatchLimits(slot_count, slot_count, slot_count, row_count=len(prompts))
        trees = list(group_into_trees(prompts, dict.fromkeys(prompts, 0), limits))
        return RowDecoder(self.head, trees, max(len(prompts[index]) + new_token_counts[index] for index in prompts))

    def _get_row_cache_slots(self) -> int:
        slot_count = PADDED_CACHE_FACTOR * self._memory.tokens
        if self.head.device.type != "cpu":
            return slot_count
        return max(slot_count, CPU_CACHE_BYTES * self._memory.tokens // CPU_TOKENS // self._cache_slot_bytes)

    @cached_property
    def _cache_slot_bytes(self) -> int:
        cache = DynamicCache()
        with torch.no_grad():
            token_ids = upload_values([[0]], self.head.device)
            self.head.compute_inputs(input_ids=token_ids, past_key_values=cache, use_cache=True)
        return max(1, sum(states.nbytes for states in iterate_states(cache)))

    def _require_within_context(self, sequences: Sequence[Tokens], new_token_counts: Mapping[int, int]) -> None:
        length = max((len(sequence) + new_token_counts[index] for index, sequence in enumerate(sequences)), default=0)
        if length > self.limits.context_length:
            raise InvalidInput(f"An item needs {length} tokens, and this model takes {self.limits.context_length}.")

    def _select_tree_sequences(
        self, sequences: Sequence[Tokens], new_token_counts: Mapping[int, int], max_slots: int
    ) -> dict[int, Tokens]:
        """Return the `sequences` for which a tree is exact. Its mask has no window, and its paths share one RoPE."""
        if not self.capabilities.prefix_trees:
            return {}
        max_length = min(max_slots, self.limits.window_length, self.limits.rope_threshold)
        return {
            index: sequence
            for index, sequence in enumerate(sequences)
            if sequence and len(sequence) + new_token_counts[index] <= max_length
        }

    def _get_padding_key(self, length: int, new_token_count: int, can_pad: bool) -> Hashable:
        """Return a value that is equal for sequences that may share a padded batch."""
        threshold = self.limits.rope_threshold
        # All rows of a batch must pass the RoPE threshold in the same step.
        if not can_pad or length <= threshold < length + new_token_count:
            return length
        return "long" if length > threshold else "short"


def _count_tree_slots(sequences: Mapping[int, Tokens]) -> int:
    pairs = pairwise([(), *sorted(sequences.values())])
    return sum(len(sequence) - get_common_prefix_length(previous, sequence) for previous, sequence in pairs)


def _exclude_long_text(sequences: Mapping[int, Tokens]) -> dict[int, Tokens]:
    """Return the `sequences` that have fewer than LONG_TEXT_TOKENS tokens after their longest shared prefix."""
    long_indices = [index for index, sequence in sequences.items() if len(sequence) >= LONG_TEXT_TOKENS]
    shared_lengths = dict.fromkeys(sequences, 0)
    for first, second in pairwise(sorted(long_indices, key=sequences.__getitem__)):
        shared_lengths[second] = get_common_prefix_length(sequences[first], sequences[second])
        shared_lengths[first] = max(shared_lengths[first], shared_lengths[second])
    return {
        index: sequence
        for index, sequence in sequences.items()
        if len(sequence) - shared_lengths[index] < LONG_TEXT_TOKENS
    }


def _is_mostly_shared(tree: Batch, new_token_counts: Mapping[int, int]) -> bool:
    slot_count = len(tree.tokens) + sum(new_token_counts[index] for index in tree.paths)
    return len(tree.paths) > MAX_TREE_SLOTS_PER_TOKEN and slot_count <= MAX_TREE_SLOTS_PER_TOKEN * max(
        map(len, tree.paths.values())
    )
