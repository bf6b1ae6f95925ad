"""The tensors that patches change, and the correlations between patches."""

import re
from collections.abc import Sequence
from pathlib import Path

from patchkit.checkpoint.resolve import load
from patchkit.errors import InvalidInput, require_extra
from patchkit.patch.edits import group_by_tensor
from patchkit.patch.geometry import (
    compute_correlations,
    compute_mds_coordinates,
    compute_tensor_norms,
    get_delta_factors,
)
from patchkit.patch.manifest import Patch
from patchkit.reporting.inspection import Change, Inspection, Summary
from patchkit.storage.atomic import create_directory_atomically

_LAYER_TENSOR = re.compile(
    r"(?:(?:backbone|decoder|text_model|llm)\.)?(?:h|layers|blocks)\.(\d{1,4})\.(.+?)(?:\.weight)?"
)


def inspect(patches: Sequence[Patch | str | Path], *, figures: str | Path | None = None) -> Inspection:
    """Describe patches. `figures` is a new directory for heat maps, and needs the [compute] extra."""
    loaded_patches = [patch if isinstance(patch, Patch) else load(patch) for patch in patches]
    deltas = [get_delta_factors(patch) for patch in loaded_patches]
    summaries = [
        _summarize_patch(patch, compute_tensor_norms(delta))
        for patch, delta in zip(loaded_patches, deltas, strict=True)
    ]
    result = Inspection(summaries, None, None)
    if len(loaded_patches) > 1:
        if len({patch.base.identity for patch in loaded_patches}) > 1:
            raise InvalidInput("These patches have different bases, so they cannot be compared. Inspect each alone.")
        if not all(any(change.norm for change in summary.changes) for summary in summaries):
            raise InvalidInput("A patch that only replaces values has no delta to correlate. Inspect it alone.")
        matrix = compute_correlations(deltas)
        result = Inspection(summaries, matrix.tolist(), compute_mds_coordinates(matrix).tolist())
    if figures is not None:
        with require_extra("compute"):
            from patchkit.reporting.plots import write_inspection_plots

        with create_directory_atomically(Path(figures)) as directory:
            write_inspection_plots(result, directory)
    return result


def _summarize_patch(patch: Patch, norms: dict[str, float]) -> Summary:
    changes = []
    for name, edits in group_by_tensor(patch.edits).items():
        match = _LAYER_TENSOR.fullmatch(name)
        layer = int(match[1]) if match else None
        module = match[2] if match else name
        changes.append(Change(name, layer, module, sorted({edit.kind for edit in edits}), norms.get(name)))
    return Summary(patch.id, patch.label, patch.base.repository or patch.base.identity, changes)
