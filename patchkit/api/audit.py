"""Audits a patch, a model, an endpoint or a signed report. Only reproduction and independent audits need torch."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from patchkit.api.audit_independent import check_independently
from patchkit.api.audit_subject import ProbeOptions, read_people_table
from patchkit.api.options import is_endpoint
from patchkit.api.private_directory import resolve_data_directory
from patchkit.checkpoint.file_layout import CONFIG_FILE
from patchkit.checkpoint.reader import Checkpoint, find_snapshot_origin
from patchkit.checkpoint.record import RECORD_FILE, AppliedPatchRecord
from patchkit.checkpoint.resolve import resolve_model, resolve_patch
from patchkit.errors import InvalidInput, Refused, require_extra
from patchkit.patch.store import MANIFEST_FILE, read_patch
from patchkit.provenance.checks import AuditOptions
from patchkit.provenance.model_audit import audit_model
from patchkit.provenance.patch_audit import audit_patch
from patchkit.provenance.report import Check, Report
from patchkit.provenance.report_signature import verify_report
from patchkit.provenance.signing import read_private_key, read_public_key
from patchkit.provenance.statement import PROVENANCE_FILE, Statement, parse_statement
from patchkit.provenance.target import AuditTarget, fetch_audit_target
from patchkit.provenance.unrecorded_audit import audit_unrecorded_model
from patchkit.reporting.audit_report import require_report_path, write_audit_report
from patchkit.storage.files import expand_user_path

_SEED_LIMIT = 2**30


def audit(
    target: str | Path,
    *,
    base: str | Path | None = None,
    skip_base: bool = False,
    patches: Sequence[str | Path] = (),
    key: str | Path | None = None,
    reproduce: bool = False,
    data: str | Path | None = None,
    integrity_only: bool = False,
    concept: str | None = None,
    generator: str | Path | None = None,
    records: str | Path | None = None,
    subject: str | None = None,
    send_private: bool = False,
    seed: int | None = None,
    report: str | Path | None = None,
    sign: str | Path | None = None,
) -> Report:
    """Audit a directory, a Hub id, an endpoint or a signed HTML report.

    A fault in `target` is a finding, and only unusable arguments raise. With `concept` or `records`, the model is also
    attacked with newly generated probes. `report` names an HTML file to write, and `sign` a private key to sign it.
    """
    probe_options = _build_probe_options(concept, generator, records, subject, send_private, seed)
    _validate_options(target, base, probe_options, reproduce=reproduce, data=data, integrity_only=integrity_only)
    if records is not None and is_endpoint(target) and not send_private:
        raise Refused("--records sends the table's names and values to the endpoint. Allow that with --send-private.")
    if sign is not None and report is None:
        raise InvalidInput("--sign signs the HTML report, so it needs --report.")
    signing_key = None if sign is None else read_private_key(sign)
    public_key = None if key is None else read_public_key(key)
    if _is_report_file(target):
        if public_key is None or base or patches or reproduce or probe_options or report:
            raise InvalidInput(f"{target} is a report, so it needs --key, and takes no other option.")
        return verify_report(expand_user_path(target), public_key)
    if report is not None:
        require_report_path(expand_user_path(report), is_signed=signing_key is not None)

    data_directory = resolve_data_directory(data)
    patch_directories = [resolve_patch(reference) for reference in patches]
    options = AuditOptions(
        base,
        skip_base,
        public_key,
        [read_patch(directory) for directory in patch_directories],
        [AppliedPatchRecord.from_directory(directory) for directory in patch_directories],
        is_independent=probe_options is not None,
    )
    location: Path | str
    if is_endpoint(target):
        result = _audit_endpoint(options, reproduce=reproduce)
        location = str(target)
    else:
        files = fetch_audit_target(target)
        result = Report(str(target), "patch", integrity_only=integrity_only)
        _audit_files(result, files, options, reproduce=reproduce)
        location = files.directory
        if reproduce:
            _check_reproduction(result, files, base, data_directory)
    if any(claims.evaluation for claims in result.claims) and not reproduce:
        result.claimed.append(
            "The measurements that it stores. `patchkit audit --reproduce`, on a patch, repeats them."
        )
    if result.erasures:
        result.claimed.append("The label and the date.")
    if probe_options:
        check_independently(result, location, options, probe_options)
    if not result.efficacy:
        result.efficacy.append(Check("verdict", False, "there is no readable evaluation"))
    if report is not None:
        result.report_sha256 = write_audit_report(result, expand_user_path(report), signing_key)
        result.report_file = str(report)
    return result


def _build_probe_options(
    concept: str | None,
    generator: str | Path | None,
    records: str | Path | None,
    subject: str | None,
    send_private: bool,
    seed: int | None,
) -> ProbeOptions | None:
    """Return None if no independent audit is requested. The default seed is random, so an author cannot predict it."""
    if concept is not None and records is not None:
        raise InvalidInput("--concept and --records cannot be combined. Run one audit for each.")
    if concept is not None and not (concept.strip() and concept.isprintable()):
        raise InvalidInput(f"--concept {concept!r} is not a name on one line.")
    if concept is None and generator is not None:
        raise InvalidInput("--generator writes probes on a concept, so it needs --concept.")
    if records is None and (subject is not None or send_private):
        raise InvalidInput("--subject and --send-private apply to a table, so they need --records.")
    if concept is None and records is None:
        if seed is not None:
            raise InvalidInput("--seed applies to generated probes, so it needs --concept or --records.")
        return None
    if seed is None:
        seed = secrets.randbelow(_SEED_LIMIT)
    if not 0 <= seed < _SEED_LIMIT:
        raise InvalidInput(f"--seed {seed} is outside the range 0 to {_SEED_LIMIT - 1}.")
    return ProbeOptions(concept, generator, () if records is None else read_people_table(records, subject), seed)


def _validate_options(
    target: str | Path,
    base: str | Path | None,
    probe_options: ProbeOptions | None,
    *,
    reproduce: bool,
    data: str | Path | None,
    integrity_only: bool,
) -> None:
    if data is not None and not reproduce:
        raise InvalidInput("--data is only read by --reproduce.")
    if integrity_only and (reproduce or probe_options):
        raise InvalidInput("--reproduce, --concept and --records test efficacy, which --integrity-only ignores.")
    if is_endpoint(target) and not probe_options:
        raise InvalidInput("An endpoint has no files to check, so it needs --concept or --records.")
    if is_endpoint(base) and not is_endpoint(target):
        raise InvalidInput("--base can be an endpoint only when the target is one.")


def _is_report_file(target: str | Path) -> bool:
    path = expand_user_path(target)
    return not is_endpoint(target) and path.suffix.lower() == ".html" and not path.is_dir()


def _audit_endpoint(options: AuditOptions, *, reproduce: bool) -> Report:
    if options.key or options.patches or reproduce:
        raise InvalidInput("--key, --patch and --reproduce need files, which an endpoint does not provide.")
    # The URL can contain credentials, so the report omits it.
    return Report("an endpoint", "endpoint", integrity=[Check("weights", None, "an endpoint does not provide them")])


def _audit_files(report: Report, files: AuditTarget, options: AuditOptions, *, reproduce: bool) -> None:
    snapshot = find_snapshot_origin(files.directory)
    if snapshot:
        report.revision = "@".join(snapshot)
    if files.from_cache:
        detail = "the Hub did not list its files, so the cached copy was audited and extra files could be missed"
        report.integrity.append(Check("repository", None, detail))
    statement = None
    with report.catch_errors("provenance"):
        payload = files.read_file(PROVENANCE_FILE)
        statement = None if payload is None else parse_statement(payload)

    report.kind = _detect_kind(files, statement)
    if reproduce and report.kind != "patch":
        raise InvalidInput(f"{report.target} is a model. Reproduce its patch, or measure it with `patchkit evaluate`.")
    if options.patches and report.kind == "patch":
        raise InvalidInput(f"--patch names the patches in a model, and {report.target} is a patch.")
    if report.kind == "patch":
        audit_patch(report, files, statement, options)
    elif report.kind == "patched model":
        audit_model(report, files, statement, options)
    elif options.patches:
        audit_unrecorded_model(report, files, options)
    else:
        _describe_unknown_model(report, files, options)


def _detect_kind(files: AuditTarget, statement: Statement | None) -> str:
    if statement:
        return "patched model" if statement.is_merged else "patch"
    if files.has_file(CONFIG_FILE) or files.has_file(RECORD_FILE):
        return "patched model" if files.has_file(RECORD_FILE) else "model"
    if files.has_file(MANIFEST_FILE) or files.has_file(PROVENANCE_FILE):
        return "patch"
    raise InvalidInput(
        f"{files.directory} is neither a patch nor a model. `patchkit import` makes a patch of an adapter."
    )


def _describe_unknown_model(report: Report, files: AuditTarget, options: AuditOptions) -> None:
    """Missing provenance fails the audit, unless the auditor measures efficacy and requires no signature."""
    from patchkit.provenance.changes import describe_changes

    finding = "give --base to see what changed, and --patch to verify the change"
    if options.base is not None or options.is_independent:
        model = Checkpoint(files.directory)
        report.identity = model.base.identity
        if options.base is not None:
            report.changes = describe_changes(model, resolve_model(options.base))
            finding = "the changes are listed below"
            if not report.changes:
                finding = "its weights, config and tokenizer are the base's"
    passed = None if options.is_independent and not options.key else False
    report.integrity.append(Check("provenance", passed, f"the model has no {RECORD_FILE}; {finding}"))


def _check_reproduction(report: Report, files: AuditTarget, base: str | Path | None, data: Path | None) -> None:
    if not report.intact:
        report.efficacy.append(Check("reproduction", False, "not attempted, because the patch is not intact"))
        return
    with require_extra("compute"):
        from patchkit.api.reproduce import reproduce_patch

    checks = [Check(*finding) for finding in reproduce_patch(files.directory, base=base, data=data)]
    report.efficacy += checks
    if all(check.held is None for check in checks):
        report.efficacy.append(Check("reproduction", False, "nothing could be reproduced"))
