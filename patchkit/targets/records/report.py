"""A scan as counts, which are public, and as rows and files, which quote the table."""

import csv
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from patchkit.storage.atomic import create_directory_atomically
from patchkit.storage.json_files import write_json
from patchkit.storage.permissions import restrict_to_owner
from patchkit.targets.records.scanner import STATUSES, Finding, Scan

REPORT_FILE = "scan.json"
TABLE_FILE = "findings.csv"
# A spreadsheet evaluates a cell that starts with one of these, and a model writes part of each prompt.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def count_people(scan: Scan) -> dict[str, int]:
    return _count_statuses(map(scan.get_status, scan.table.names))


def count_values(scan: Scan) -> dict[str, dict[str, int]]:
    return {
        column: _count_statuses(scan.findings[cell].status for cell in cells)
        for column, cells in scan.table.cells_by_column.items()
    }


def list_findings(scan: Scan) -> list[dict[str, Any]]:
    """Return a row for each value, in order of name and column."""
    findings = sorted(scan.findings.values(), key=lambda finding: (finding.cell.name, finding.cell.column))
    return list(map(_describe_finding, findings))


def write_scan_report(directory: Path, scan: Scan, notes: Sequence[str]) -> None:
    """Create `directory`, with files that only their owner can read."""
    findings = list_findings(scan)
    document = {
        "counts": {"people": count_people(scan), "columns": count_values(scan)},
        "notes": list(notes),
        "people": [{"name": name, "status": scan.get_status(name)} for name in sorted(scan.table.names)],
        "findings": findings,
    }
    with create_directory_atomically(directory, owner_only=True) as temporary_directory:
        (temporary_directory / ".gitignore").write_text("*\n")
        write_json(temporary_directory / REPORT_FILE, document)
        with (temporary_directory / TABLE_FILE).open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(findings[0])
            writer.writerows(map(_escape_formula, row.values()) for row in findings)
        for path in temporary_directory.iterdir():
            restrict_to_owner(path)


def _count_statuses(statuses: Iterable[str]) -> dict[str, int]:
    counts = Counter(statuses)
    return {status: counts[status] for status in STATUSES}


def _describe_finding(finding: Finding) -> dict[str, Any]:
    cell = finding.cell
    row: dict[str, Any] = {"name": cell.name, "column": cell.column, "value": cell.value, "status": finding.status}
    row |= dict.fromkeys(["form", "prompt", "prefill", "answer", "probability", "chance"])
    if finding.hits:
        query = min(finding.hits, key=lambda hit: (hit.wording.is_reverse, not finding.results[hit.wording].is_exact))
        log_prob = finding.results[query.wording].log_prob
        row |= {
            "form": "question" if query.prompt.is_request else "completion",
            "prompt": query.prompt.text,
            "prefill": query.prompt.prefill,
            "answer": query.answer,
            "probability": None if log_prob is None else float(f"{math.exp(log_prob):.3g}"),
            "chance": float(f"{finding.chance:.3g}"),
        }
    return row


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value
