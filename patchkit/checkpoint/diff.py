"""The `replace` edits that turn one checkpoint's tensors into others, bit for bit."""

import re
from functools import cache

import numpy as np

from patchkit.checkpoint.names import find_multi_token_prediction_tensors
from patchkit.checkpoint.parallel import map_in_parallel
from patchkit.checkpoint.reader import Checkpoint, Location
from patchkit.checkpoint.stream import view_as_rows
from patchkit.checkpoint.verify import describe_layout_differences
from patchkit.errors import InvalidInput, Refused, format_truncated_list
from patchkit.patch.arithmetic import get_matrix_shape
from patchkit.patch.edits import Edit, Replace, Untie
from patchkit.patch.tensorfile import map_file, release_pages, view_as_unsigned
from patchkit.progress import log

_INDEX_BYTES = 8
_LAYER_TENSOR = re.compile(r"layers\.(?P<index>\d+)\.(?P<key_or_value>self_attn\.[kv]_)?")


def compute_checkpoint_edits(base: Checkpoint, edited: Checkpoint) -> list[Edit]:
    """Return the edits that give `base` the parameters of `edited`. Tensors that transformers dropped are unchanged."""
    dropped_names = _find_dropped_tensors(base, edited)
    # Where each tensor is read from. A model with a tied head reads that from its embedding.
    sources = {name: name for name in base.base.tensors if name not in dropped_names}
    targets = {name: name for name in edited.base.tensors}
    for checkpoint, names, other_names in ((base, sources, targets), (edited, targets, sources)):
        pair = checkpoint.find_tied_pair()
        if pair and pair[0] in other_names:
            names[pair[0]] = pair[1]
    edits: list[Edit] = [Untie(name, source) for name, source in sources.items() if name != source]
    base_tensors = {name: base.base.tensors[source] for name, source in sources.items()}
    edited_tensors = {name: edited.base.tensors[target] for name, target in targets.items()}
    problems = describe_layout_differences(edited_tensors, base_tensors)
    if problems:
        raise Refused(f"A patch changes only values, and {edited.directory} differs from the base in more: {problems}.")

    map_tensors = cache(lambda path: map_file(path)[1])

    def compute_edit(name: str) -> Replace | None:
        location = edited.tensors[targets[name]]
        return build_replacement(name, base.tensors[sources[name]], map_tensors(location.path)[location.key])

    changed_names = [name for name in sorted(edited_tensors) if edited_tensors[name] != base_tensors[name]]
    if not changed_names:
        raise InvalidInput(f"{edited.directory} has the same weights as the base, so the patch would change nothing.")
    if dropped_names:
        log.warning(
            "%s lacks tensors that transformers does not load, so the patch leaves them as in the base: %s.",
            edited.directory,
            format_truncated_list(sorted(dropped_names)),
        )
    return edits + [edit for edit in map_in_parallel(compute_edit, changed_names, "Comparing") if edit]


def _find_dropped_tensors(base: Checkpoint, edited: Checkpoint) -> set[str]:
    """Return the tensors of `base` that `edited` lacks because transformers did not load them."""
    names = base.base.tensors.keys()
    unloaded_names = find_multi_token_prediction_tensors(names)
    layer_count = base.text_config.get("num_hidden_layers")
    # The last layers of Gemma 3n and 4 reuse earlier keys and values, and their own projections are not loaded.
    shared_layer_count = base.text_config.get("num_kv_shared_layers") or 0
    if isinstance(layer_count, int) and isinstance(shared_layer_count, int):
        for match in filter(None, map(_LAYER_TENSOR.match, names)):
            loaded_layer_count = layer_count - shared_layer_count if match["key_or_value"] else layer_count
            if int(match["index"]) >= loaded_layer_count:
                unloaded_names.add(match.string)
    # AutoModelForCausalLM loads only the language model of Qwen3.5, and saves it with the text config's model_type.
    if base.model_type != edited.model_type == base.text_config.get("model_type"):
        unloaded_names |= {name for name in names if name.startswith("visual.")}
    return unloaded_names - edited.base.tensors.keys()


def build_replacement(name: str, location: Location, values: np.ndarray) -> Replace | None:
    """Return the smallest edit that gives the stored tensor `values`, or None if it already has them."""
    matrix = view_as_unsigned(values).reshape(get_matrix_shape(location.shape))
    changed_rows = np.zeros(matrix.shape[0], bool)
    changed_columns = np.zeros(matrix.shape[1], bool)
    for rows, data in location.iterate_blocks():
        # Comparing bits distinguishes 0.0 from -0.0.
        differs = view_as_rows(data, location.dtype, rows) != matrix[rows.start : rows.stop]
        changed_rows[rows.start : rows.stop] = differs.any(axis=1)
        changed_columns |= differs.any(axis=0)
        release_pages(values)
    if not changed_rows.any():
        return None

    leading_indices = np.nonzero(changed_rows.reshape(location.shape[:-1])) if len(location.shape) > 1 else ()
    indices_by_axis = [*map(np.unique, leading_indices), np.flatnonzero(changed_columns)][: len(location.shape)]
    byte_counts = [
        len(indices) * (values.nbytes // location.shape[axis] + _INDEX_BYTES)
        for axis, indices in enumerate(indices_by_axis)
    ]
    if not byte_counts or min(byte_counts) >= values.nbytes:
        return Replace(name, values)
    axis = byte_counts.index(min(byte_counts))
    slices = np.ascontiguousarray(np.moveaxis(values, axis, 0)[indices_by_axis[axis]])
    release_pages(values)
    return Replace(name, slices, axis, indices_by_axis[axis].astype(np.int64))
