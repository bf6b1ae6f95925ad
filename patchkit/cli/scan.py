"""The command that searches a model for the values of a table: scan."""

from typing import TYPE_CHECKING, Any

import click

from patchkit.cli.common import PATH, emit_result, format_command_line
from patchkit.cli.erase import runtime_options, subject_option

if TYPE_CHECKING:
    from patchkit.api.scan import ScanResult


@click.command("scan")
@click.argument("model")
@click.option("--records", metavar="TABLE", required=True, help="A column of names, and columns of their values.")
@subject_option
@click.option("-o", "--output", metavar="DIR", type=PATH, help="A new directory for the report, which is private.")
@click.option("--send-private", is_flag=True, help="Let an endpoint see the table's names and values.")
@runtime_options
def scan_command(**arguments: Any) -> None:
    """Find which values of a table a model can be made to give. Exits with 1 if it finds any.

    MODEL can also be the URL of an OpenAI-compatible endpoint, with #MODEL after it if it serves several.
    """
    from patchkit.api.options import is_endpoint
    from patchkit.api.scan import scan

    result = scan(**arguments)
    lines = [*_format_counts(result), *result.notes]
    if result.directory:
        lines.append(f"Report, which quotes the table: {result.directory}")
    else:
        lines.append("For each person's status and the prompts that leak, repeat the command with -o DIR.")
    if result.found_count and not is_endpoint(arguments["model"]):
        subject = ["--subject", arguments["subject"]] if arguments["subject"] else []
        words = ["erase", "records", arguments["model"], "--forget", arguments["records"], *subject, "-o", "PATCH"]
        lines.append(f"Next: {format_command_line(*words)}")
    document = {"found": result.found_count, "people": result.people, "columns": result.columns}
    emit_result(
        document | {"notes": result.notes, "report": result.directory}, "\n".join(lines), ok=not result.found_count
    )


def _format_counts(result: "ScanResult") -> list[str]:
    rows = [("People", result.people), *((f"  {column}", counts) for column, counts in result.columns.items())]
    width = max(len(label) for label, _ in rows)
    lines = [" " * width + "".join(f"{status.replace('_', ' '):>12}" for status in result.people)]
    lines += [label.ljust(width) + "".join(f"{count:12,}" for count in counts.values()) for label, counts in rows]
    lines.append(f"Found {result.found_count:,} of {sum(result.people.values()):,} people.")
    if result.people["possible"]:
        lines.append('"Possible" means that the model gives the value, and that a guess could explain it.')
    if result.people["not_found"]:
        lines.append('"Not found" does not show that the model lacks a value. It may hold it in another wording.')
    return lines


COMMANDS = [scan_command]
