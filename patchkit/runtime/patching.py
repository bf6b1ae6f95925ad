"""Applying a patch to a transformers model, after verifying that the model is the patch's base."""

import json
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from patchkit.checkpoint.compose import Combination
from patchkit.checkpoint.plan import Plan
from patchkit.checkpoint.record import AppliedPatchRecord
from patchkit.checkpoint.resolve import load, resolve_base
from patchkit.checkpoint.verify import describe_tensor_differences, require_same
from patchkit.checkpoint.writer import write_model
from patchkit.errors import require_extra
from patchkit.patch.edits import get_initial_tensors
from patchkit.patch.identity import TensorInfo, get_canonical_name
from patchkit.patch.manifest import Base, Patch
from patchkit.patch.store import MANIFEST_FILE
from patchkit.patch.tensorfile import get_array_bytes
from patchkit.runtime.conversion import UneditableTensor, WeightIndex
from patchkit.runtime.editing import (
    apply_edits_temporarily,
    assign_values,
    convert_to_numpy,
    get_torch_dtype,
)
from patchkit.runtime.meta_model import select_auto_class
from patchkit.runtime.parameters import find_copied_head, iterate_edit_targets
from patchkit.storage.digests import digest_chunks

with require_extra("compute"):
    import torch
    from torch import Tensor, nn

_NUMBERS = re.compile(r"(?<=\.)\d+")


@contextmanager
def applied(model: nn.Module, patch: Patch | str | Path) -> Iterator[nn.Module]:
    """Patch a loaded model inside the context, after verifying that it is the patch's base."""
    patch = patch if isinstance(patch, Patch) else load(patch)
    _require_base(model, patch.base)
    with apply_edits_temporarily(model, patch.edits, patch.base):
        index = WeightIndex(model)
        tensors = get_initial_tensors(patch.edits, patch.base.tensors)
        for name in patch.results.keys() - index.find_dropped_tensors(tensors):
            patch.require_result(name, _compute_digest(index.get_view(name, tensors[name].shape), tensors[name].dtype))
        yield model


def load_model(
    patch: Patch | str | Path | Sequence[Patch | str | Path],
    base: str | Path | None = None,
    **from_pretrained_kwargs: Any,
) -> Any:
    """Load a patch's base with its transformers auto class and patch it permanently. `base` replaces the pinned model.

    Several patches combine as in `apply`. The base is verified and edited in its stored dtypes, so any `dtype` or
    `quantization_config` gives what loading the patched directory would. Quantizing writes that directory temporarily.
    """
    references = [patch] if isinstance(patch, Patch | str | Path) else patch
    combination = Combination(
        reference if isinstance(reference, Patch) else load(reference) for reference in references
    )
    records = [AppliedPatchRecord({MANIFEST_FILE: json.dumps(member.manifest)}) for member in combination.patches]
    plan = Plan(resolve_base(combination.pinned_base, base), combination, records)
    options = {"trust_remote_code": False} | from_pretrained_kwargs
    auto_class = select_auto_class(plan.checkpoint, trust_remote_code=options["trust_remote_code"])
    # transformers quantizes each tensor as it loads it, so the files themselves must hold the patched values.
    if options.get("quantization_config") is None:
        with suppress(UneditableTensor):
            return _load_and_edit(plan, auto_class, options)
    return _load_from_temporary_directory(plan, auto_class, options)


def _load_and_edit(plan: Plan, auto_class: Any, options: Mapping[str, Any]) -> Any:
    plan.require_base()
    model = auto_class.from_pretrained(plan.checkpoint.directory, **options)
    jobs = {job.name: job for job in plan.jobs}
    edits = [edit for patch in plan.combination.patches for edit in patch.edits]
    for name, _, _, weight in iterate_edit_targets(model, edits, plan.combination.base, ExitStack()):
        data = bytearray()
        info = jobs[name].run(data.extend)
        assign_values(weight, ..., torch.frombuffer(data, dtype=get_torch_dtype(info.dtype)).reshape(info.shape))
    return model


def _load_from_temporary_directory(plan: Plan, auto_class: Any, options: Mapping[str, Any]) -> Any:
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(TemporaryDirectory(prefix="patchkit-", ignore_cleanup_errors=True)))
        write_model(plan, directory / "model", [])
        model = auto_class.from_pretrained(directory / "model", **options)
        # accelerate reads disk-offloaded weights from the checkpoint's files in every forward pass.
        if any(weight.is_meta for weight in model.parameters()):
            weakref.finalize(model, cleanup.pop_all().close)
    model.name_or_path = model.config.name_or_path = str(plan.checkpoint.directory)
    return model


def _require_base(model: nn.Module, base: Base) -> None:
    """Compare every parameter with the base. Tensors that transformers drops on loading have nothing to compare."""
    index = WeightIndex(model)
    candidates = {name: index.find_values(name, info.shape) for name, info in base.tensors.items()}
    weights = {name: weight for name, weight in candidates.items() if weight is not None}
    covered_ids = {id(owner) for owner in index.list_owners(weights)}
    copied_head = find_copied_head(model, base, index)
    if copied_head and torch.equal(copied_head[0].cpu(), copied_head[1].cpu()):
        covered_ids.add(id(copied_head[0]))
    # A tensor that is missing while another layer has one of the same kind means a shorter model.
    kinds = {_NUMBERS.sub("", name) for name in weights}
    missing_names = base.tensors.keys() - weights.keys() - index.find_dropped_tensors(base.tensors)
    differing = {name: weight for name, weight in weights.items() if not _has_stored_values(weight, base.tensors[name])}
    unrepresentable_names = {
        name for name, weight in differing.items() if not _can_represent(weight, base.tensors[name])
    }
    differences = {
        "it lacks": [name for name in missing_names if _NUMBERS.sub("", name) in kinds],
        "it also has": [
            get_canonical_name(key) for key, weight in model.named_parameters() if id(weight) not in covered_ids
        ],
        "it is offloaded, or loaded in a dtype that cannot hold the stored values, for": unrepresentable_names,
        "it has other values in": differing.keys() - unrepresentable_names,
    }
    require_same("The model", base, describe_tensor_differences(differences))


def _can_represent(weight: Tensor, info: TensorInfo) -> bool:
    return not weight.is_meta and weight.dtype in (get_torch_dtype(info.dtype), torch.float32, torch.float64)


def _has_stored_values(weight: Tensor, info: TensorInfo) -> bool:
    if not _can_represent(weight, info) or weight.shape != info.shape:
        return False
    stored = weight.detach().to(get_torch_dtype(info.dtype))
    is_exact = stored.dtype == weight.dtype or torch.equal(stored.to(weight.dtype), weight)
    return is_exact and _compute_digest(stored, info.dtype) == info.digest


def _compute_digest(weight: Tensor, dtype: str) -> str:
    return digest_chunks([get_array_bytes(convert_to_numpy(weight, dtype))])
