"""Describing how a model differs from the base that a patch is bound to."""

from collections.abc import Iterable, Mapping

from patchkit.checkpoint.reader import Checkpoint, Location
from patchkit.errors import BaseMismatch, format_truncated_list
from patchkit.patch.identity import HEADS, TensorInfo, is_buffer, select_parameters
from patchkit.patch.manifest import Base


def describe_tensor_differences(differences: Mapping[str, Iterable[str]]) -> str:
    """Join each description in `differences` to expected tensor names. The result is empty if there are no names."""
    name_lists = {description: format_truncated_list(sorted(names)) for description, names in differences.items()}
    return "; ".join(f"{description} {names}" for description, names in name_lists.items() if names)


def require_same(model: object, base: Base, differences: str) -> None:
    if differences:
        pinned = "@".join(filter(None, (base.repository, base.commit))) or "the model that the patch was made from"
        raise BaseMismatch(
            f"{model} is not the patch's base: {differences}. Use {pinned}. "
            "If this model is a fine-tuned or recast copy of that one, carry the patch to it with `patchkit rebase`."
        )


def describe_layout_differences(tensors: Mapping[str, Location | TensorInfo], base: Mapping[str, TensorInfo]) -> str:
    """Describe how names, shapes and dtypes differ."""
    common = {name: (tensors[name], info) for name, info in base.items() if name in tensors}
    dtypes = [
        f"{name} ({actual.dtype}, not {expected.dtype})"
        for name, (actual, expected) in common.items()
        if actual.dtype != expected.dtype
    ]
    return describe_tensor_differences(
        {
            "it lacks": base.keys() - tensors.keys(),
            "it also has": [name for name in tensors.keys() - base.keys() if not is_buffer(name)],
            "it has other shapes for": [
                name for name, (actual, expected) in common.items() if actual.shape != expected.shape
            ],
            "it has other dtypes for": dtypes,
        }
    )


def require_layout(checkpoint: Checkpoint, base: Base) -> None:
    """Compare the headers. A head that `base` lacks is skipped: only its bytes show if it is a tied copy."""
    tensors = {
        name: location for name, location in checkpoint.tensors.items() if name in base.tensors or name not in HEADS
    }
    require_same(checkpoint.directory, base, describe_layout_differences(tensors, base.tensors))


def require_base(checkpoint: Checkpoint, base: Base) -> None:
    """Raise unless the checkpoint's weights are the base's. This reads them all."""
    require_layout(checkpoint, base)
    stored = {name: info for name, info in checkpoint.infos.items() if name in base.tensors}
    differing = [
        name for name, info in (select_parameters(checkpoint.infos) | stored).items() if info != base.tensors.get(name)
    ]
    require_same(checkpoint.directory, base, describe_tensor_differences({"it has other values in": differing}))


def list_differing_files(checkpoint: Checkpoint, base: Base) -> list[str]:
    """Return the config and tokenizer files that differ from those of `base`, or exist on one side only."""
    return sorted({name for name, _ in checkpoint.file_digests.items() ^ base.files.items()})
