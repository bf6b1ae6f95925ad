"""Renders an audit as one self-contained HTML page for a reader who is not an engineer.

The page omits every check's detail, which can quote paths and file names, and the label of a private patch.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from patchkit import __version__
from patchkit.errors import InvalidInput
from patchkit.patch.manifest import format_title
from patchkit.provenance.claims import Claims, Document
from patchkit.provenance.independent_result import NOT_RECOVERED
from patchkit.provenance.privacy import is_private_patch
from patchkit.provenance.report import Check, Erasure, Report
from patchkit.provenance.report_signature import get_envelope_path, sign_report
from patchkit.provenance.signing import PrivateKey, compute_key_id
from patchkit.provenance.statement import format_current_time
from patchkit.reporting import plain_language
from patchkit.reporting.markup import render_html
from patchkit.reporting.summaries import RunSummary, count_records, summarize_runs
from patchkit.storage.atomic import require_new, write_file_atomically

_OUTCOMES = ("passed", "failed", "inconclusive")
_CHECK_STATUSES = {True: "passed", False: "failed", None: "not checked"}


@dataclass(frozen=True)
class MeasurementRow:
    """`outcome` is that of the measurement's gate, or None if it has no gate.

    `recovery_rate` is the fraction of the target that came back, or None if the score is not such a fraction.
    """

    description: str
    is_attack: bool
    result: str
    limit: str
    outcome: str | None
    recovery_rate: float | None


@dataclass(frozen=True)
class Evidence:
    """One evaluation's tables. `gate_counts` is keyed by outcome, and `record_counts` by status."""

    rows: Sequence[MeasurementRow]
    gate_counts: dict[str, int]
    record_counts: dict[str, int]
    not_run: Sequence[str]


@dataclass(frozen=True)
class PatchSection:
    title: str
    is_private: bool
    erasure: Erasure
    model_type: str
    evidence: Evidence
    runs: Sequence[RunSummary]
    cautions: Sequence[str]


def require_report_path(path: Path, *, is_signed: bool) -> None:
    """Raise unless the report, and its envelope if `is_signed`, can be written without replacing a file."""
    if path.suffix.lower() != ".html":
        raise InvalidInput(f"--report {path} does not end in .html.")
    if not path.parent.is_dir():
        raise InvalidInput(f"--report {path} is in a directory that does not exist.")
    require_new(path)
    if is_signed:
        require_new(get_envelope_path(path))


def write_audit_report(report: Report, path: Path, key: PrivateKey | None) -> str:
    """Write the page to `path` and, with `key`, its envelope. Return the page's SHA-256."""
    content = render_audit_report(report, compute_key_id(key.public_key()) if key else None)
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
        if key:
            with write_file_atomically(get_envelope_path(path)) as temporary_envelope_path:
                temporary_envelope_path.write_bytes(sign_report(content, key).encode())
    return hashlib.sha256(content).hexdigest()


def render_audit_report(report: Report, auditor_key_id: str | None) -> bytes:
    independent = report.independent
    evidence = independent and _build_evidence(independent.measurements, independent.gates, independent.not_run)
    if independent and evidence and not independent.has_base and "erased" in evidence.record_counts:
        # Without a base, nothing shows that the model ever had these records.
        counts = evidence.record_counts
        evidence = replace(evidence, record_counts={NOT_RECOVERED: counts["erased"], "recovered": counts["survives"]})
    # An imported patch does not state its kind of target, but the auditor's table does.
    has_table = independent is not None and independent.kind == "records"
    checks = [_describe_check(check) for check in report.integrity]
    return render_html(
        "audit.html.j2",
        report=report,
        date=format_current_time(),
        version=__version__,
        auditor_key_id=auditor_key_id,
        patches=[
            _build_section(claims, erasure, is_private=has_table or is_private_patch(claims))
            for claims, erasure in zip(report.claims, report.erasures, strict=True)
        ],
        independent=independent,
        independent_evidence=evidence,
        checks=checks,
        check_counts=Counter(status for _, status in checks),
        reproduction=[_describe_check(check) for check in report.efficacy if _is_reproduction(check)],
        describe_gate=plain_language.describe_measurement,
    )


def _build_section(claims: Claims, erasure: Erasure, *, is_private: bool) -> PatchSection:
    not_run = claims.evaluation["not_run"] if claims.evaluation else []
    return PatchSection(
        title=format_title("Private data", claims.id) if is_private else erasure.label,
        is_private=is_private,
        erasure=erasure,
        model_type=claims.manifest["base"]["model_type"],
        evidence=_build_evidence(claims.measurements, claims.gates if claims.measurements else [], not_run),
        runs=summarize_runs(claims),
        cautions=claims.list_cautions(),
    )


def _build_evidence(measurements: Sequence[Document], gates: Sequence[Document], not_run: Sequence[str]) -> Evidence:
    """A required measurement that is missing has a gate, and so has a row too."""
    measurements_by_name = {measurement["name"]: measurement for measurement in measurements}
    gates_by_name = {gate["name"]: gate for gate in gates if "evaluation" not in gate}
    rows = []
    for name in measurements_by_name | gates_by_name:
        measurement = measurements_by_name.get(name, {})
        gate = gates_by_name.get(name, {})
        rows.append(
            MeasurementRow(
                plain_language.describe_measurement(name, measurement.get("title")),
                plain_language.is_attack(name, measurement.get("role")),
                plain_language.format_score(name, measurement["score"]) if measurement else "Not measured",
                plain_language.format_limits(name, measurement.get("score"), gate.get("limits", {})),
                gate.get("outcome"),
                _get_recovery_rate(measurement),
            )
        )
    gate_counts = {outcome: sum(gate["outcome"] == outcome for gate in gates) for outcome in _OUTCOMES}
    return Evidence(rows, gate_counts, count_records(measurements), [*map(plain_language.describe_omission, not_run)])


def _get_recovery_rate(measurement: Document) -> float | None:
    score = measurement.get("score") or {}
    is_recovery = measurement.get("role") == "stress" or measurement.get("name") in ("target_recall", "target_records")
    return score["value"] if is_recovery and "count" in score else None


def _describe_check(check: Check) -> tuple[str, str]:
    return plain_language.describe_check(check.name), _CHECK_STATUSES[check.held]


def _is_reproduction(check: Check) -> bool:
    return check.name in ("reproduction", "figures", "recomputation", "coverage")
