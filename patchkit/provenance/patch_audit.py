"""Audits a patch's files, signature, evaluation and base."""

from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import read_record
from patchkit.patch.edits import LowRank
from patchkit.patch.manifest import Patch
from patchkit.patch.store import read_patch
from patchkit.provenance import checks
from patchkit.provenance.claims import Claims
from patchkit.provenance.export_audit import check_export
from patchkit.provenance.hidden_weights import describe_weight_files, find_weights_in_metadata, find_weights_in_patch
from patchkit.provenance.history import replay_steps
from patchkit.provenance.report import Check, Report
from patchkit.provenance.statement import PROVENANCE_FILE, Statement
from patchkit.provenance.target import AuditTarget


def audit_patch(report: Report, target: AuditTarget, statement: Statement | None, options: checks.AuditOptions) -> None:
    target = check_export(report, target, options)
    if statement:
        target = checks.check_statement(report, target, statement, options)
    elif not target.has_file(PROVENANCE_FILE):
        report.integrity.append(Check("provenance", False, f"{PROVENANCE_FILE} is missing"))

    with report.catch_errors("schemas"):
        claims = Claims.read(target.read_document)
        report.integrity.append(Check("schemas", True, "the manifest, and any recipe and evaluation, are valid"))
        if statement:
            misstatements = checks.list_misstatements(statement, claims, merged=False)
            report.integrity.append(Check.from_problems("provenance", misstatements, "it describes this patch"))
        checks.check_claims(report, claims, statement, options)

    patch = None
    with report.catch_errors("edits"):
        patch = read_patch(target.directory)
        report.integrity.append(Check("edits", True, "they match the manifest, are finite and fit their tensors"))
    if patch is None:
        return
    with report.catch_errors("other weights"):
        names = [*find_weights_in_patch(target, patch.manifest["weights"]["file"]), *find_weights_in_metadata(target)]
        report.integrity.append(Check.from_problems("other weights", describe_weight_files(names), "none"))
    base = checks.open_base(report, patch.base, options)
    if base and checks.check_base(report, base, patch.base):
        with report.catch_errors("results"):
            report.integrity.append(_check_results(patch, base))
        with report.catch_errors("the base's record"):
            report.integrity += _check_base_record(base)


def _check_base_record(base: Checkpoint) -> list[Check]:
    """Replay the record of a base that is itself a patched model."""
    steps = read_record(base.directory)
    if not steps:
        return []
    labels = ", ".join(patch.title for step in steps for patch in step.patches)
    differences = checks.list_differences(base.base.tensors, replay_steps(steps))
    return [Check.from_problems("the base's record", differences, f"the base is itself patched, with {labels}")]


def _check_results(patch: Patch, base: Checkpoint) -> Check:
    """Apply the edits in memory. `build_patch` also derives the module names, by which PEFT locates layers."""
    rebuilt_patch = build_patch(base, patch.label, patch.edits)
    modules = {(edit.tensor, edit.module, edit.transposed) for edit in rebuilt_patch.edits if isinstance(edit, LowRank)}
    problems = [
        f"the edits to {name} do not give the stated result"
        for name, digest in patch.results.items()
        if rebuilt_patch.results.get(name) != digest
    ]
    problems += [
        f"PEFT would not apply the edit to {edit.tensor} as stated"
        for edit in patch.edits
        if patch.is_adapter and isinstance(edit, LowRank) and (edit.tensor, edit.module, edit.transposed) not in modules
    ]
    return Check.from_problems("results", problems, "the edits turn the base into the stated model")
