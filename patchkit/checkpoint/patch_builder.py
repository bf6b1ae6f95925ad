"""Binding edits to a checkpoint, which makes them a patch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from patchkit.checkpoint.architectures import RENAMED_MODEL_TYPES, is_conv1d_weight
from patchkit.checkpoint.module_names import ModuleNames
from patchkit.checkpoint.names import normalize_name
from patchkit.checkpoint.parallel import map_in_parallel
from patchkit.checkpoint.reader import HEAD_BY_EMBEDDING, Checkpoint
from patchkit.checkpoint.stream import compute_edited_digest
from patchkit.errors import InvalidInput
from patchkit.patch import adapter
from patchkit.patch.edits import Edit, LowRank, Untie, check_edits, get_untied_sources, group_by_tensor
from patchkit.patch.identity import get_canonical_name
from patchkit.patch.manifest import Patch, assemble_patch


def build_patch(
    checkpoint: Checkpoint,
    label: str,
    edits: Sequence[Edit],
    includes: Sequence[Patch] = (),
    *,
    lineage: Sequence[Mapping[str, str]] = (),
) -> Patch:
    """Make a patch, computing the digests of its results. `edits` must hold those of the patches in `includes`.

    `lineage` has the id and label of each further included patch, of which only the manifest is available.

    Low-rank edits get their layers' names, and become a portable adapter when there are no others. An edit to a tied
    head unties it. An edit to a tied embedding changes the head too, unless the edits untie them.
    """
    if not edits:
        raise InvalidInput("There are no edits, so the patch would change nothing.")
    base = checkpoint.base
    pair = checkpoint.find_tied_pair()
    if pair and pair[0] in group_by_tensor(edits) and not get_untied_sources(edits):
        edits = [Untie(*pair), *edits]
    check_edits(edits, base.tensors)
    names = ModuleNames(base)
    edits = [_assign_module(edit, checkpoint, names) if isinstance(edit, LowRank) else edit for edit in edits]
    if adapter.is_low_rank(edits):
        edits = adapter.make_portable(edits)

    groups = group_by_tensor(edits)
    sources = get_untied_sources(edits)

    def compute_result(name: str) -> str:
        return compute_edited_digest(checkpoint.tensors[sources.get(name, name)], groups[name])

    results = map_in_parallel(compute_result, list(groups), "Computing the results")
    included = [*lineage, *(entry for patch in includes for entry in patch.lineage)]
    return assemble_patch(label, base, edits, dict(zip(groups, results, strict=True)), included)


def _assign_module(edit: LowRank, checkpoint: Checkpoint, names: ModuleNames) -> LowRank:
    """Name the layer and orient the factors as PEFT would. An audit repeats this to verify an adapter's layers."""
    if edit.expert is not None:
        return edit
    if edit.tensor not in checkpoint.base.tensors or edit.tensor in HEAD_BY_EMBEDDING:
        return replace(edit, module=None)
    module = _infer_module(edit.tensor, checkpoint, names)
    if edit.module and checkpoint.model_type not in RENAMED_MODEL_TYPES:
        if normalize_name(f"{edit.module}.weight") != normalize_name(edit.tensor):
            # Either transformers renames this layer or the edit is wrong. Without a module, PEFT cannot misapply it.
            return replace(edit, module=None)
        if checkpoint.config.get("auto_map"):
            return edit  # Custom code can have any prefix and layout.
    is_transposed = is_conv1d_weight(checkpoint.model_type, edit.tensor)
    return replace(edit.with_layout(transposed=is_transposed), module=module or edit.module)


def _infer_module(tensor: str, checkpoint: Checkpoint, names: ModuleNames) -> str | None:
    module = names.find_linear_module(tensor)
    stored_prefix = checkpoint.tensors[tensor].key.removesuffix(tensor)
    # A stored prefix is better evidence than an inferred one, but transformers reorders a multimodal one.
    if module and stored_prefix and "language_model" not in stored_prefix + module:
        return stored_prefix + get_canonical_name(module)
    return module
