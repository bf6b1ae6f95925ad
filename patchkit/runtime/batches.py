"""The inputs of one forward pass, and the grouping of sequences into length-sorted, padded batches."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

Tokens = tuple[int, ...]

# Padding is never read, so any valid token id serves.
PADDING_TOKEN = 0
PADDING_POSITION = -1


@dataclass
class Batch:
    """A (row_count, width) array of slots, flattened. Each slot has a token and its position in its own sequence.

    `paths` maps the index of each sequence in the caller's list to the slots of its tokens. Sequences share slots
    only in a prefix tree, which has one row.
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    row_count: int = 1

    @property
    def has_branches(self) -> bool:
        """Whether this is a prefix tree whose row is not itself a sequence, so that it needs a tree mask."""
        return self.row_count == 1 and 0 <= self.positions[-1] < len(self.positions) - 1


def build_padded_batch(sequences: Mapping[int, Tokens]) -> Batch:
    """Put each of `sequences` in a row of its own, with padding on the right."""
    width = max(1, *map(len, sequences.values()))
    batch = Batch(row_count=len(sequences))
    for index, sequence in sequences.items():
        padding_length = width - len(sequence)
        batch.paths[index] = list(range(len(batch.tokens), len(batch.tokens) + len(sequence)))
        batch.tokens += [*sequence, *[PADDING_TOKEN] * padding_length]
        batch.positions += [*range(len(sequence)), *[PADDING_POSITION] * padding_length]
    return batch


@dataclass(frozen=True)
class BatchLimits:
    """Upper bounds for one batch. A sequence that exceeds them alone gets a batch of its own."""

    input_slots: int
    # These two also count the tokens that will be generated.
    total_slots: int
    width: int
    row_count: int


def group_by_length(
    sequences: Mapping[int, Tokens],
    new_token_counts: Mapping[int, int],
    keys: Mapping[int, Hashable],
    limits: BatchLimits,
) -> Iterator[dict[int, Tokens]]:
    """Yield groups of `sequences` that have similar lengths and equal `keys`, and are within `limits` when padded."""
    partitions: dict[Hashable, list[int]] = {}
    for index in sorted(sequences, key=lambda index: (len(sequences[index]), new_token_counts[index])):
        partitions.setdefault(keys[index], []).append(index)
    for indices in partitions.values():
        group: dict[int, Tokens] = {}
        max_new_tokens = 0
        for index in indices:
            length = len(sequences[index])
            width = length + max(max_new_tokens, new_token_counts[index])
            row_count = len(group) + 1
            if group and (
                row_count * length > limits.input_slots
                or row_count * width > limits.total_slots
                or width > limits.width
                or row_count > limits.row_count
            ):
                yield group
                group = {}
                max_new_tokens = 0
            group[index] = sequences[index]
            max_new_tokens = max(max_new_tokens, new_token_counts[index])
        yield group
