"""Audits that a patched model is exactly its base plus the patches in its record."""

import hashlib
from collections.abc import Sequence

from patchkit.checkpoint.compose import Combination
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import RECORD_FILE, AppliedPatchRecord, Step, read_record
from patchkit.checkpoint.stream import compute_edited_digest
from patchkit.errors import InvalidInput
from patchkit.patch.store import EVALUATION_FILE, MANIFEST_FILE, RECIPE_FILE
from patchkit.provenance import checks, history
from patchkit.provenance.checks import AuditOptions
from patchkit.provenance.claims import Claims
from patchkit.provenance.layout_audit import check_side_files, find_storage_differences
from patchkit.provenance.report import Check, Report
from patchkit.provenance.signing import SignatureState, verify_envelope
from patchkit.provenance.statement import PROVENANCE_FILE, SIGNATURE_FILE, Statement, parse_statement
from patchkit.provenance.target import AuditTarget

_STATES_BY_TRUST = (
    SignatureState.INVALID,
    SignatureState.UNSIGNED,
    SignatureState.UNKNOWN_KEY,
    SignatureState.THIS_KEY,
)


def audit_model(report: Report, target: AuditTarget, statement: Statement | None, options: AuditOptions) -> None:
    """`statement` is that of a published merged model. It covers every file, so only its signature counts."""
    if statement:
        target = checks.check_statement(report, target, statement, options)

    expected_tensors = None
    with report.catch_errors("record"):
        steps = read_record(target.directory)
        if not steps:
            raise InvalidInput(f"{RECORD_FILE} is missing.")
        check_patch_records(report, [patch for step in steps for patch in step.patches], statement, options)
        expected_tensors = history.replay_steps(steps)
        report.integrity.append(Check("record", True, "each patch was applied to its own base"))
    if expected_tensors is None:
        return

    base, first_index = _check_base(report, steps, options)
    is_record_signed = statement is not None and report.signature == SignatureState.THIS_KEY
    _check_edits(report, steps, base, first_index, options, is_record_signed=is_record_signed)
    with report.catch_errors("weights"):
        model = Checkpoint(target.directory)
        report.identity = model.base.identity
        compared_steps = steps[first_index:] if base else steps[-1:]
        differences = [
            *checks.list_differences(model.base.tensors, expected_tensors),
            *find_storage_differences(model, base, compared_steps),
        ]
        detail = f"all {len(expected_tensors)} tensors are as the patches state"
        report.integrity.append(Check.from_problems("weights", differences, detail))
        check_side_files(report, target, model, base, compared_steps, merged=statement is not None)


def check_patch_records(
    report: Report, patches: Sequence[AppliedPatchRecord], statement: Statement | None, options: AuditOptions
) -> None:
    """Check each patch's documents. Without a merged model's `statement`, the least trusted signature counts."""
    states = [
        _check_patch_record(report, patch, f"{patch.title}: " if len(patches) > 1 else "", options) for patch in patches
    ]
    if statement:
        misstatements = checks.list_misstatements(statement, Claims.read(patches[-1].parse_document), merged=True)
        report.integrity.append(Check.from_problems("provenance", misstatements, "it describes this model"))
    else:
        checks.check_signature(report, min(states, key=_STATES_BY_TRUST.index), options.key)
    if len(patches) > 1:
        report.cautions.append(
            "Each patch was measured without the later ones. `patchkit evaluate` measures them together."
        )


def compute_result_digest(base: Checkpoint, combination: Combination, name: str) -> str:
    """Return the digest of the tensor `name` after applying `combination` to `base`."""
    source = combination.untied.get(name, name)
    edits = [edit for group in combination.get_edit_groups(name, source) for edit in group.edits]
    return compute_edited_digest(base.tensors[source], edits)


def _check_patch_record(
    report: Report, patch: AppliedPatchRecord, prefix: str, options: AuditOptions
) -> SignatureState:
    """Check one patch's documents against its provenance, and return the state of its signature."""
    claims = Claims.read(patch.parse_document)
    check_name = f"{prefix}patch documents"
    files = {name: text.encode() for name, text in patch.files.items()}
    statement = parse_statement(files[PROVENANCE_FILE]) if PROVENANCE_FILE in files else None
    checks.check_claims(report, claims, statement, options, prefix)
    if statement is None:
        report.integrity.append(Check(check_name, None, f"the patch had no {PROVENANCE_FILE}"))
        return SignatureState.UNSIGNED
    location = f" in {RECORD_FILE}" if report.kind == "patched model" else ""
    problems = [
        f"{name}{location} differs from the patch's provenance"
        for name in (MANIFEST_FILE, RECIPE_FILE, EVALUATION_FILE)
        if statement.files.get(name) != (hashlib.sha256(files[name]).hexdigest() if name in files else None)
    ]
    problems += checks.list_misstatements(statement, claims, merged=False)
    report.integrity.append(Check.from_problems(check_name, problems, "they match the patch's provenance"))
    return verify_envelope(files.get(SIGNATURE_FILE), statement.payload, options.key)


def _check_base(report: Report, steps: Sequence[Step], options: AuditOptions) -> tuple[Checkpoint | None, int]:
    """Return the verified base, which may be any model in the chain, and the index of the step that starts from it."""
    step_bases = [history.get_step_base(step) for step in steps]
    pinned_base = next((step_base for step_base in step_bases if step_base.repository), step_bases[0])
    base = checks.open_base(report, pinned_base, options)
    if base is None:
        return None, 0
    first_index = next((index for index, step in enumerate(steps) if step.base == base.base.identity), 0)
    if first_index:
        report.claimed.append("The identity of the original model. The base that was compared is itself patched.")
    return base if checks.check_base(report, base, step_bases[first_index]) else None, first_index


def _check_edits(
    report: Report,
    steps: Sequence[Step],
    base: Checkpoint | None,
    first_index: int,
    options: AuditOptions,
    *,
    is_record_signed: bool,
) -> None:
    """A record has no deltas. With `options.patches`, recompute the step that starts from `base`."""
    unverified_steps = list(steps)
    if options.patches:
        step = unverified_steps.pop(first_index)
        if {patch.id for patch in options.patches} != {patch.id for patch in step.patches}:
            labels = ", ".join(patch.title for patch in step.patches)
            raise InvalidInput(f"--patch must give exactly the patches that were applied to the base: {labels}.")
        problems = ["--patch needs the right base"]
        if base:
            combination = Combination(options.patches)
            problems = [
                f"{name} is not what they give"
                for name in history.get_expected_digests(step)
                if compute_result_digest(base, combination, name) != step.tensors[name]
            ]
        detail = "the given patches turn the base into the recorded model"
        report.integrity.append(Check.from_problems("results", problems, detail))
    if unverified_steps:
        report.claimed.append("That each patch's edits give the digests in its manifest. Give --patch to check it.")
    shared_tensors = [
        name
        for step in unverified_steps
        for name, digests in history.get_expected_digests(step).items()
        if len(digests) > 1
    ]
    if shared_tensors:
        names = ", ".join(shared_tensors)
        detail = f"several patches edit {names}, so only {RECORD_FILE} gives the result; give --patch"
        # The patches' signatures do not cover the record.
        report.integrity.append(
            Check("combined edits", False if options.key and not is_record_signed else None, detail)
        )
