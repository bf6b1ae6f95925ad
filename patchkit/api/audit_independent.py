"""Adds an independent audit of efficacy to a report. It reads none of the author's data, recipe or evaluation."""

from pathlib import Path

from patchkit.api.audit_subject import AuditSubject, ProbeOptions
from patchkit.api.options import is_endpoint
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.resolve import resolve_base, resolve_model
from patchkit.errors import InvalidInput, PatchkitError, require_extra
from patchkit.patch.manifest import Base
from patchkit.patch.store import read_patch
from patchkit.provenance.checks import AuditOptions
from patchkit.provenance.independent_result import IndependentResult
from patchkit.provenance.report import Check, Report

_VERDICT_CHECK = "independent verdict"


def check_independently(report: Report, target: Path | str, options: AuditOptions, probe_options: ProbeOptions) -> None:
    """`target` is the directory of a patch or a model, or an endpoint's URL."""
    failed_checks = {check.name for check in report.integrity if check.held is False}
    if report.kind == "patch" and failed_checks & {"edits", "base", "results"}:
        report.efficacy.append(Check(_VERDICT_CHECK, False, "not attempted, because the patch does not apply"))
        return
    base = _resolve_comparison_base(report, options)
    if isinstance(target, str):
        subject = AuditSubject(target, base)
    elif report.kind != "patch":
        subject = AuditSubject(Checkpoint(target), base)
    elif base is None:
        raise InvalidInput("A patch can be attacked only on its base. Give --base, or audit the patched model.")
    else:
        subject = AuditSubject(read_patch(target), base)

    result = _run_attacks(subject, probe_options)
    report.independent = result
    items = "generated probes" if result.kind == "concept" else "values of the table"
    detail = f"{result.verdict}, on {result.probe_count} {items}, with --seed {result.seed}"
    report.efficacy += [
        Check(_VERDICT_CHECK, result.ok, detail),
        *(
            Check(f"independent gate {gate['name']}", gate["outcome"] == "passed", gate["reason"])
            for gate in result.gates
        ),
    ]
    report.cautions += [f"Not run in the independent audit: {description}" for description in result.not_run]
    if result.verdict == "failed" and any(erasure.verdict == "passed" for erasure in report.erasures):
        report.cautions.append(
            "The author's evidence passes, and the independent audit fails. That evidence covers only the author's "
            "own probes, is on another target, or was not measured on these weights."
        )


def _resolve_comparison_base(report: Report, options: AuditOptions) -> Checkpoint | str | None:
    """Return `options.base`, or else the first base that the audited patches pin, if it is available."""
    if options.base is not None:
        return str(options.base) if is_endpoint(options.base) else resolve_model(options.base)
    if options.skip_base or not report.claims:
        return None
    try:
        return resolve_base(Base.from_json(report.claims[0].manifest["base"]))
    except PatchkitError:
        return None  # The integrity check "base" has the reason.


def _run_attacks(subject: AuditSubject, options: ProbeOptions) -> IndependentResult:
    with require_extra("compute"):
        from patchkit.api.audit_concept import audit_concept
        from patchkit.api.audit_records import audit_records

    if options.concept is None:
        return audit_records(subject, options.people, options.seed)
    return audit_concept(subject, options.concept, options.generator, options.seed)
