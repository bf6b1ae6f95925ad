"""Translating an adapter's edits for a base whose output head and input embedding are one parameter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from patchkit.checkpoint.architectures import REMOTE_CODE_MODEL_TYPES
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import Refused
from patchkit.patch.edits import Edit, Untie
from patchkit.patch.identity import HEADS

# Weights of a numbered layer, and the embeddings of positions and token types.
_NON_VOCABULARY_NAME = re.compile(r"\.\d+\.|pos|wpe|type")


@dataclass(frozen=True)
class AdapterEdit:
    """An edit to one module. If `is_shared`, it also applies to a module whose weight is tied to that one's."""

    edit: Edit
    is_shared: bool


def resolve_tied_edits(adapter_edits: Sequence[AdapterEdit], base: Checkpoint) -> list[Edit]:
    """Return edits to the tensors of `base`. They untie its head if the adapter changes only one of a tied pair."""
    pair = base.find_tied_pair()
    if pair is None:
        _require_no_unidentified_tie(adapter_edits, base)
        return [adapter_edit.edit for adapter_edit in adapter_edits]

    head, embedding = pair
    edits = [adapter_edit.edit for adapter_edit in adapter_edits if adapter_edit.edit.tensor not in pair]
    pair_edits = [adapter_edit for adapter_edit in adapter_edits if adapter_edit.edit.tensor in pair]
    separate_edits = [adapter_edit.edit for adapter_edit in pair_edits if not adapter_edit.is_shared]
    shared_edits = [adapter_edit.edit for adapter_edit in pair_edits if adapter_edit.is_shared]
    # An adapter that keeps the two tied may save the same change under both names.
    shared_edits = [edit for edit in shared_edits if edit.tensor == embedding] or shared_edits
    edits += [replace(edit, tensor=embedding) for edit in shared_edits]
    if not separate_edits:
        return edits
    is_head_named = head in base.tensors or any(adapter_edit.edit.tensor == head for adapter_edit in pair_edits)
    # Custom code may name its head otherwise, or have no such module.
    if not is_head_named and base.config.get("auto_map") and base.model_type not in REMOTE_CODE_MODEL_TYPES:
        raise _create_tie_error(embedding, base)
    return [*edits, Untie(head, embedding), *(replace(edit, tensor=head) for edit in shared_edits), *separate_edits]


def _require_no_unidentified_tie(adapter_edits: Sequence[AdapterEdit], base: Checkpoint) -> None:
    """Raise if an edit is to a vocabulary matrix that may serve as both the embedding and the head."""
    tensors = base.base.tensors
    matrices = _find_vocabulary_matrices(base)
    if len(matrices) > 1 and any(name in HEADS for name in matrices):
        return
    for adapter_edit in adapter_edits:
        name = adapter_edit.edit.tensor
        if name not in matrices:
            continue
        counterparts = [tensors[other] for other in matrices if other != name]
        is_stored_twice = tensors[name] in counterparts
        has_counterpart = any(info.shape == tensors[name].shape for info in counterparts)
        if is_stored_twice or not (has_counterpart or adapter_edit.is_shared):
            raise _create_tie_error(name, base)


def _find_vocabulary_matrices(base: Checkpoint) -> list[str]:
    """Return the matrices that have a row for each token. Without a matching vocab_size, those with the most rows."""
    row_counts = {
        name: info.shape[0]
        for name, info in base.base.tensors.items()
        if len(info.shape) == 2 and not _NON_VOCABULARY_NAME.search(name)
    }
    vocabulary_size = base.text_config.get("vocab_size")
    if vocabulary_size not in row_counts.values():
        vocabulary_size = max(row_counts.values(), default=0)
    return [name for name, row_count in row_counts.items() if row_count == vocabulary_size]


def _create_tie_error(name: str, base: Checkpoint) -> Refused:
    return Refused(
        f"The adapter changes {name}, which {base.directory} may use as both its input embedding and its output head, "
        f"and a patch cannot untie them for model_type {base.model_type!r}. Train the adapter without that module, "
        "or on a copy of the base that stores its own head."
    )
