"""Carrying a patch's edits to a model that derives from its base."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from patchkit.checkpoint.derivation import has_base_values, match_tensors
from patchkit.checkpoint.reader import HEAD_BY_EMBEDDING, Checkpoint, Location
from patchkit.errors import InvalidInput
from patchkit.patch.edits import Edit, Replace, Untie, get_untied_sources
from patchkit.patch.identity import HEADS
from patchkit.patch.manifest import Patch
from patchkit.patch.tensorfile import get_numpy_dtype


def transfer_edits(patch: Patch, model: Checkpoint, open_base: Callable[[], Checkpoint]) -> list[Edit]:
    """Return edits that change `model` as the patch changes its base. Additions are carried as they are.

    `open_base` is called only for a replacement in a tensor that differs from the base's.
    """
    locations = match_tensors(patch, model)
    untied_sources = get_untied_sources(patch.edits)
    edits: list[Edit] = []
    for edit in patch.edits:
        if isinstance(edit, Untie):
            continue
        base_name = untied_sources.get(edit.tensor, edit.tensor)
        for name in _list_destinations(edit.tensor, patch, model):
            if isinstance(edit, Replace):
                location = model.tensors[name] if name in model.base.tensors else locations[base_name]
                is_unchanged = has_base_values(location, patch.base.tensors[base_name], model)
                base_location = None if is_unchanged else _locate_in_base(base_name, open_base)
                edits.append(replace(edit, tensor=name, values=_transfer_values(edit, location, base_location)))
            else:
                edits.append(replace(edit, tensor=name))
    return [*_list_untie_edits(edits, patch, model), *edits]


def _list_destinations(name: str, patch: Patch, model: Checkpoint) -> list[str]:
    """An edit to a tied embedding also changes the head, which `model` may store separately."""
    is_tied_in_result = patch.base.tensors.keys().isdisjoint(HEADS) and not get_untied_sources(patch.edits)
    if is_tied_in_result and name in HEAD_BY_EMBEDDING:
        return [name, *(head for head in HEADS if head in model.base.tensors)]
    return [name]


def _list_untie_edits(edits: Sequence[Edit], patch: Patch, model: Checkpoint) -> list[Untie]:
    """A tied model is untied if the patch edits its head or its embedding, and has the two apart."""
    tied_pair = model.find_tied_pair()
    if tied_pair is None or not any(edit.tensor in tied_pair for edit in edits):
        return []
    head = tied_pair[0]
    return [Untie(*tied_pair)] if head in patch.base.tensors or head in get_untied_sources(patch.edits) else []


def _locate_in_base(name: str, open_base: Callable[[], Checkpoint]) -> Location:
    try:
        return open_base().tensors[name]
    except InvalidInput as error:
        raise InvalidInput(
            f"The patch replaces values in {name}, so carrying that change needs the base's own values. {error}"
        ) from None


def _transfer_values(edit: Replace, location: Location, base_location: Location | None) -> np.ndarray:
    """Return model + (replacement − base), since copying the replacement would undo the fine-tuning there.

    A slice that the patch sets to zero stays zero: it is a removal, which a difference would leave incomplete.
    """
    values = edit.values.astype(np.float32)
    if base_location is not None:
        is_removed = ~values.any(axis=tuple(range(min(1, values.ndim), values.ndim)), keepdims=True)
        moved_values = _read_slices(location, edit) + (values - _read_slices(base_location, edit))
        values = np.where(is_removed, values, moved_values)
    with np.errstate(over="ignore"):  # `build_patch` rejects an infinite value.
        return values.astype(get_numpy_dtype(location.dtype))


def _read_slices(location: Location, edit: Replace) -> np.ndarray:
    tensor = np.memmap(location.path, get_numpy_dtype(location.dtype), "r", location.start, location.shape)
    slices = tensor if edit.indices is None else np.moveaxis(tensor, edit.axis, 0)[edit.indices]
    return np.array(slices, np.float32)
