"""The checks that are common to the audits of a patch and of a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import AppliedPatchRecord
from patchkit.checkpoint.resolve import resolve_base, resolve_model
from patchkit.checkpoint.verify import list_differing_files
from patchkit.errors import PatchkitError
from patchkit.patch.manifest import Base, Patch
from patchkit.patch.store import EVALUATION_FILE
from patchkit.provenance.claims import Claims
from patchkit.provenance.model_signature import verify_model_signature
from patchkit.provenance.report import Check, Erasure, Report
from patchkit.provenance.signing import PublicKey, SignatureState, compute_key_id, verify_envelope
from patchkit.provenance.statement import (
    ATTESTATION_FILES,
    MODEL_SIGNATURE_FILE,
    PROVENANCE_FILE,
    SIGNATURE_FILE,
    Statement,
    build_definition,
    compute_sha256,
)
from patchkit.provenance.target import AuditTarget


@dataclass(frozen=True)
class AuditOptions:
    """`patches` are those that a model is expected to hold, and `patch_records` has their documents.

    With `is_independent`, the auditor measures efficacy, so a patch without an evaluation does not fail.
    """

    base: str | Path | None = None
    skip_base: bool = False
    key: PublicKey | None = None
    patches: Sequence[Patch] = ()
    patch_records: Sequence[AppliedPatchRecord] = ()
    is_independent: bool = False


def list_altered_files(target: AuditTarget, statement: Statement) -> Iterator[str]:
    for name, expected_digest in statement.files.items():
        if not target.has_file(name):
            yield f"{name} is missing"
        elif compute_sha256(target.directory / name) != expected_digest:
            yield f"{name} differs from its digest in {PROVENANCE_FILE}"


def list_unlisted_files(target: AuditTarget, statement: Statement) -> list[str]:
    return sorted(target.names - statement.files.keys() - ATTESTATION_FILES)


def check_statement(report: Report, target: AuditTarget, statement: Statement, options: AuditOptions) -> AuditTarget:
    """Check the files that `statement` lists, and its signatures. Return `target` without a checked `model.sig`."""
    altered = list_altered_files(target, statement)
    unlisted = (f"{name} is not listed in {PROVENANCE_FILE}" for name in list_unlisted_files(target, statement))
    report.integrity += [
        Check.from_problems("files", altered, f"all {len(statement.files)} match {PROVENANCE_FILE}"),
        Check.from_problems("extra files", unlisted, "none"),
    ]
    envelope = target.read_file(SIGNATURE_FILE)
    check_signature(report, verify_envelope(envelope, statement.payload, options.key), options.key)
    bundle = target.read_file(MODEL_SIGNATURE_FILE)
    if bundle is None:
        return target
    state = verify_model_signature(bundle, statement, envelope, options.key)
    passed = {SignatureState.THIS_KEY: True, SignatureState.INVALID: False}.get(state)
    report.integrity.append(Check(MODEL_SIGNATURE_FILE, passed, str(state)))
    # Its base64 payload would otherwise be reported as possible weights.
    return replace(target, names=target.names - {MODEL_SIGNATURE_FILE})


def list_misstatements(statement: Statement, claims: Claims, *, merged: bool) -> list[str]:
    if statement.definition == build_definition(claims, merged=merged):
        return []
    return [f"{PROVENANCE_FILE} describes another patch, base or data than the other files do"]


def check_signature(report: Report, state: SignatureState, key: PublicKey | None) -> None:
    """Without `key`, only an invalid envelope fails. With `key`, only its signature passes."""
    report.signature = state
    passed, detail = {
        SignatureState.THIS_KEY: (True, ""),
        SignatureState.INVALID: (False, ": the envelope is damaged, or signs other content"),
        SignatureState.UNKNOWN_KEY: (False, ", not by this one") if key else (None, "; give --key to check it"),
        SignatureState.UNSIGNED: (False if key else None, ""),
    }[state]
    report.integrity.append(Check("signature", passed, f"{state}{detail}"))
    if key and passed:
        report.signer = compute_key_id(key)
    else:
        report.claimed.append("Who made it. Without a trusted signature, anyone could have rewritten the provenance.")


def check_claims(
    report: Report, claims: Claims, statement: Statement | None, options: AuditOptions, prefix: str = ""
) -> None:
    """Add one patch's erasure and verdict. `prefix` distinguishes its checks from those of a model's other patches."""
    report.erasures.append(Erasure.from_claims(claims, statement))
    report.claims.append(claims)
    report.cautions += [f"{prefix}{caution}" for caution in claims.list_cautions()]
    if not claims.evaluation:
        report.efficacy.append(Check(f"{prefix}verdict", None if options.is_independent else False, "not evaluated"))
        return
    contradictions = [f"{EVALUATION_FILE}: {contradiction}" for contradiction in claims.find_contradictions()]
    report.integrity.append(
        Check.from_problems(f"{prefix}evaluation", contradictions, "it agrees with its own figures")
    )
    passed = claims.verdict == "passed" and not contradictions
    report.efficacy += [
        Check(f"{prefix}verdict", passed, f"{claims.verdict}, recomputed from the author's figures"),
        *(Check(f"{prefix}gate {gate['name']}", gate["outcome"] == "passed", gate["reason"]) for gate in claims.gates),
    ]
    report.cautions += [f"{prefix}Not run: {description}" for description in claims.evaluation["not_run"]]


def open_base(report: Report, pinned_base: Base, options: AuditOptions) -> Checkpoint | None:
    """Return the base to compare with. `options.base` must open, but `pinned_base` may be unavailable."""
    if options.base is not None:
        return resolve_model(options.base)
    reason = "skipped"
    if not options.skip_base:
        try:
            return resolve_base(pinned_base)
        except PatchkitError as error:
            reason = str(error)
    report.integrity.append(Check("base", None, reason))
    report.claimed.append("The base's identity, and what the edits make of it. Give --base to check them.")
    return None


def check_base(report: Report, base: Checkpoint, expected: Base) -> bool:
    differences = list_differences(base.base.tensors, expected.tensors)
    check = Check.from_problems("base", differences, f"its identity is {expected.identity}")
    report.integrity.append(check)
    if expected.repository and (base.repository, base.commit) != (expected.repository, expected.commit):
        report.claimed.append(f"That the base is {expected.repository}. It was compared with the model given instead.")
    differing_files = list_differing_files(base, expected)
    if differing_files:
        report.cautions.append(
            f"The base's {', '.join(differing_files)} differ from those that the patch was made with."
        )
    return bool(check.held)


def list_differences(actual: Mapping[str, object], expected: Mapping[str, object]) -> Iterator[str]:
    for name in sorted(actual.keys() | expected.keys()):
        if actual.get(name) != expected.get(name):
            yield f"{name} {'is missing' if name not in actual else 'differs' if name in expected else 'is extra'}"
