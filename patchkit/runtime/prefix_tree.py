"""Running many sequences as one prefix tree: nothing is padded, and a shared prefix is computed once.

A tree is one row of tokens. Each keeps the position that it has in its own sequence and attends only to its ancestors,
so a model whose layers mix tokens only through masked attention computes what it would for each sequence alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from patchkit.runtime.batches import Batch, BatchLimits, Tokens
from patchkit.runtime.devices import upload_values
from patchkit.runtime.head import OutputHead


def get_common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    mismatches = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(mismatches, min(len(first), len(second)))


def group_into_trees(
    sequences: Mapping[int, Tokens], new_token_counts: Mapping[int, int], limits: BatchLimits
) -> Iterator[Batch]:
    """Arrange non-empty `sequences` in trees, with the slots in depth-first order. Only the slot limits apply."""
    tree = Batch()
    reserved_slots = 0
    previous: Tokens = ()
    path: list[int] = []
    for index in sorted(sequences, key=sequences.__getitem__):
        sequence = sequences[index]
        shared_length = get_common_prefix_length(previous, sequence)
        input_slots = len(tree.tokens) + len(sequence) - shared_length
        total_slots = input_slots + reserved_slots + new_token_counts[index]
        adds_slots = shared_length < len(sequence) + new_token_counts[index]
        if tree.paths and adds_slots and (input_slots > limits.input_slots or total_slots > limits.total_slots):
            yield tree
            tree = Batch()
            reserved_slots = 0
            shared_length = 0
        path = [*path[:shared_length], *range(len(tree.tokens), len(tree.tokens) + len(sequence) - shared_length)]
        tree.tokens += sequence[shared_length:]
        tree.positions += range(shared_length, len(sequence))
        tree.paths[index] = path
        reserved_slots += new_token_counts[index]
        previous = sequence
    if tree.paths:
        yield tree


def build_ancestor_mask(tree: Batch, device: torch.device) -> Tensor:
    """Return a boolean (slots, slots) mask: whether the row's slot may attend to the column's."""
    # In depth-first order, a subtree runs from its root to the last slot of the last path through it.
    subtree_ends = [0] * len(tree.tokens)
    for path in tree.paths.values():
        for slot in path:
            subtree_ends[slot] = path[-1]
    slots = torch.arange(len(subtree_ends), device=device)
    return (slots[:, None] >= slots) & (slots[:, None] <= upload_values(subtree_ends, device))


def convert_to_additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return 0 where `mask` is true, and the minimum of `dtype` elsewhere. Eager attention and SDPA both take this."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def run_masked(
    head: OutputHead, tokens: Sequence[int] | Tensor, positions: Sequence[int], mask: Tensor, cache: Any = None
) -> Tensor:
    """Return the hidden states of one row, (tokens, width). Token i attends to slot j where `mask[i, j]` is true."""
    device = mask.device
    return head.compute_inputs(
        input_ids=(tokens if isinstance(tokens, Tensor) else upload_values(tokens, device))[None],
        position_ids=upload_values(positions, device)[None],
        attention_mask=convert_to_additive_mask(mask, head.dtype)[None, None],
        past_key_values=cache,
        use_cache=cache is not None,
    )[0]
