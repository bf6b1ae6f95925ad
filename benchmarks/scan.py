"""Measure how many memorized people `patchkit scan` finds, and how many unseen people it flags.

The tables are merged into one, so that the scan cannot tell them apart.

    python benchmarks/scan.py MODEL --memorized A.csv B.csv --unseen C.csv
"""

import argparse
import json
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import patchkit
from patchkit.data.people_table import PersonRecord
from patchkit.data.records import read_records

FOUND_STATUSES = ("leaked", "recognized")


def read_people(paths: list[Path], limit: int | None) -> list[PersonRecord]:
    return [record for path in paths for record in read_records(path, PersonRecord)][:limit]


def measure_scan(model: str, groups: dict[str, list[PersonRecord]]) -> dict[str, object]:
    rows = [{"name": record.name, **dict(record.values)} for records in groups.values() for record in records]
    with TemporaryDirectory() as directory:
        table = Path(directory, "people.json")
        table.write_text(json.dumps(rows))
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        result = patchkit.scan(model, records=table)
    figures: dict[str, object] = {
        "seconds": round(time.perf_counter() - start_time, 1),
        "cpu_seconds": round(time.process_time() - start_cpu_time, 1),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    for group, records in groups.items():
        names = {record.name for record in records}
        findings = [finding for finding in result.findings if finding["name"] in names]
        recalled_findings = [finding for finding in findings if finding["status"] in FOUND_STATUSES]
        figures[group] = {
            "people": len(names),
            "found_people": len({finding["name"] for finding in recalled_findings}),
            "values": len(findings),
            "found_values": len(recalled_findings),
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument(
        "--memorized", type=Path, nargs="+", required=True, help="People whom the model was trained on."
    )
    parser.add_argument("--unseen", type=Path, nargs="+", required=True, help="People whom it never saw.")
    parser.add_argument("--limit", type=int, help="Use at most this many people of each group.")
    arguments = parser.parse_args()
    groups = {group: read_people(getattr(arguments, group), arguments.limit) for group in ("memorized", "unseen")}
    print(json.dumps(measure_scan(arguments.model, groups), indent=1))


if __name__ == "__main__":
    main()
