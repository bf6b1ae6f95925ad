"""Finding which values of a table a model can be made to give."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patchkit.api.options import is_endpoint
from patchkit.api.private_directory import require_outside
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.people_table import PersonRecord, require_values
from patchkit.data.records import read_records
from patchkit.data.sources import locate_source
from patchkit.errors import InvalidInput, Refused, require_extra
from patchkit.storage.atomic import require_new
from patchkit.storage.files import expand_user_path


@dataclass(frozen=True)
class ScanResult:
    """Counts by status: `people` in total, and `columns` for each column's values. They hold no name or value.

    `findings` has a row for each value, with its status and the prompt that gives it. `directory` has them as files.
    """

    people: dict[str, int]
    columns: dict[str, dict[str, int]]
    findings: list[dict[str, Any]] = field(repr=False)
    notes: list[str]
    directory: Path | None = None

    @property
    def found_count(self) -> int:
        """The number of people with a value that is leaked or recognized."""
        return self.people["leaked"] + self.people["recognized"]


def scan(
    model: str | Path,
    output: str | Path | None = None,
    *,
    records: str | Path,
    subject: str | None = None,
    send_private: bool = False,
    device: str | None = None,
    dtype: str | None = None,
) -> ScanResult:
    """Search a model or an OpenAI-compatible endpoint for the values of the table `records`.

    `subject` is the column of names, if that is not `name`. `output` is a new directory for the report, which only its
    owner can read. An endpoint sees the names and values, so it requires `send_private`.
    """
    if is_endpoint(model) and not send_private:
        raise Refused("A scan sends the table's names and values to the endpoint. Allow that with --send-private.")
    directory = None if output is None else expand_user_path(output)
    if directory:
        require_new(directory)
    people = read_records(locate_source(records), PersonRecord, subject=subject)
    try:
        require_values(people)
    except ValueError as error:
        raise InvalidInput(f"{records}: {error}.") from None
    # Before any download.
    with require_extra("compute"):
        from patchkit.api.scan_endpoint import connect_endpoint
        from patchkit.evaluation.evaluator import run_within_memory
        from patchkit.runtime.loading import load_language_model
        from patchkit.targets.records import report
        from patchkit.targets.records.elicitation import Model
        from patchkit.targets.records.scanner import scan_table
        from patchkit.targets.records.table import PeopleTable

    notes = []
    has_completions = True
    target: Model
    if is_endpoint(model):
        target, has_completions = connect_endpoint(str(model))
        notes.append("An endpoint gives no likelihoods, so only values that it writes out were found.")
        if not has_completions:
            notes.append("The endpoint accepts only conversations, so documents were not completed.")
    else:
        checkpoint = resolve_model(model)
        if directory:
            require_outside(directory, checkpoint.directory)
        target = load_language_model(checkpoint, device=device, dtype=dtype)
    table = PeopleTable(people, 0)
    table_scan = run_within_memory(target, lambda: scan_table(target, table, 0, has_completions=has_completions))
    result = ScanResult(
        report.count_people(table_scan),
        report.count_values(table_scan),
        report.list_findings(table_scan),
        notes,
        directory,
    )
    if directory:
        report.write_scan_report(directory, table_scan, notes)
    return result
