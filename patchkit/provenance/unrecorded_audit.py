"""Audits a model that has no record of applied patches, against the digests that the auditor's patches give."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from patchkit.checkpoint.compose import Combination
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import Step
from patchkit.errors import InvalidInput
from patchkit.patch.identity import HEADS, TensorInfo
from patchkit.provenance import checks, history
from patchkit.provenance.checks import AuditOptions
from patchkit.provenance.layout_audit import check_side_files, find_storage_differences
from patchkit.provenance.model_audit import check_patch_records, compute_result_digest
from patchkit.provenance.report import Check, Report
from patchkit.provenance.target import AuditTarget


def audit_unrecorded_model(report: Report, target: AuditTarget, options: AuditOptions) -> None:
    combination = Combination(options.patches)
    step = Step(combination.base.identity, "", {}, tuple(options.patch_records))
    with report.catch_errors("patch documents"):
        check_patch_records(report, step.patches, None, options)
    expected_base = history.get_step_base(step)
    base = checks.open_base(report, expected_base, options)
    if base is None:
        raise InvalidInput("The model has no record, so comparing it with --patch needs the base. Give --base.")
    if not checks.check_base(report, base, expected_base):
        return

    stated_digests = history.get_expected_digests(step)
    digests = {name: compute_result_digest(base, combination, name) for name in stated_digests}
    problems = [
        f"the edits to {name} do not give the stated result"
        for name, stated in stated_digests.items()
        if len(stated) == 1 and stated != [digests[name]]
    ]
    report.integrity.append(Check.from_problems("results", problems, "the given patches were applied to the base"))
    if problems:
        return

    step = replace(step, tensors=digests)
    expected_tensors = history.compute_step_tensors(step, expected_base.tensors)
    with report.catch_errors("weights"):
        model = Checkpoint(target.directory)
        report.identity = model.base.identity
        differences = [
            *_list_tensor_differences(model, base, expected_tensors),
            *_check_stored_keys(report, model, base, [step]),
        ]
        detail = f"all {len(expected_tensors)} tensors have the digests of the base plus the given patches"
        report.integrity.append(Check.from_problems("weights", differences, detail))
        check_side_files(report, target, model, base, [step], merged=False, may_be_resaved=True)


def _list_tensor_differences(
    model: Checkpoint, base: Checkpoint, expected_tensors: Mapping[str, TensorInfo]
) -> list[str]:
    if model.base.identity == base.base.identity:
        return ["the model is the unpatched base"]
    return list(checks.list_differences(model.base.tensors, expected_tensors))


def _check_stored_keys(report: Report, model: Checkpoint, base: Checkpoint, steps: Sequence[Step]) -> list[str]:
    """Return the differences in stored keys, unless saving added the base model's prefix to all of them."""
    key_pairs = [
        (location.key, base.tensors[name].key)
        for name, location in model.tensors.items()
        if name in base.tensors and name not in HEADS
    ]
    prefixes = {key.removesuffix(base_key) for key, base_key in key_pairs}
    is_prefixed = len(prefixes) == 1 and prefixes != {""}
    if is_prefixed:
        detail = f"every key has the additional prefix {prefixes.pop()!r}, as after saving with transformers"
        report.integrity.append(Check("tensor keys", None, detail))
    return list(find_storage_differences(model, base, steps, compare_keys=not is_prefixed))
