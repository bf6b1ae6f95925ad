"""`audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from patchkit.cli.common import PATH, base_option, emit_result, format_command_line, json_option

if TYPE_CHECKING:
    from patchkit.provenance.report import Report


@click.command()
@click.argument("target")
@click.option("--base", metavar="MODEL", help="The base to compare with, if not the one that the patch pins.")
@click.option("--skip-base", is_flag=True, help="Do not download the pinned base. Its identity stays a claim.")
@click.option(
    "--patch", "patches", multiple=True, metavar="PATCH", help="A patch in the model, to apply to the base and compare."
)
@click.option("--key", type=PATH, metavar="PUBLIC", help="Require a signature by this public key.")
@click.option("--reproduce", is_flag=True, help="Measure again and recompute the patch. Needs the [compute] extra.")
@click.option("--data", type=PATH, metavar="DIR", help="Where --reproduce finds the recipe's data.")
@click.option("--integrity-only", is_flag=True, help="Pass if the files are intact, whatever the verdict.")
@click.option("--concept", metavar="NAME", help="Attack the model with new probes on this concept. Needs [compute].")
@click.option("--generator", metavar="MODEL_OR_URL", help="The model that writes those probes. By default, the base.")
@click.option("--records", metavar="TABLE", help="Search the model for the values in this table. Needs [compute].")
@click.option("--subject", metavar="COLUMN", help="The table's column of names, if it is not `name`.")
@click.option("--send-private", is_flag=True, help="Allow sending prompts made from the table to an endpoint.")
@click.option("--seed", type=int, metavar="N", help="Repeat an earlier audit's probes. By default, a random seed.")
@click.option("--report", type=PATH, metavar="FILE.html", help="Also write a printable report, with no private text.")
@click.option("--sign", type=PATH, metavar="KEY", help="Sign that report with a private key from `keygen`.")
@json_option
def audit(target: str, **options: Any) -> None:
    """Check a patch, a model or an endpoint: what was erased, whether it is intact, and whether it worked.

    With a signed HTML report as TARGET, check its signature.
    """
    from patchkit.api import audit as audit_api

    report = audit_api.audit(target, **options)
    text = "\n".join(filter(None, [str(report), _format_advice(report, options["base"])]))
    emit_result(report.to_json(), text, ok=report.ok)


def _format_advice(report: "Report", base: str | Path | None) -> str | None:
    verdict = report.independent.verdict if report.independent else None
    if verdict == "failed":
        return "Next: do not rely on this erasure. Send the failed gates and the seed to its author."
    if verdict == "inconclusive" and report.independent and report.independent.kind == "concept":
        return "Next: give a stronger --generator, or use your own questions with `patchkit evaluate --questions`."
    if verdict == "inconclusive":
        return "Next: check that the table has values which the base gives, with `patchkit scan`."
    if report.kind in ("report", "endpoint") or (report.kind == "model" and (verdict or report.ok)):
        return None
    # The audited commit, because a branch can move before the next command.
    target = report.revision or report.target
    if report.kind == "model" and not report.erasures:
        return f"Next: {format_command_line('import', target, '--base', base or 'MODEL', '-o', 'PATCH')}"
    if not report.intact:
        return "Next: check --base and --key, if you gave them. Otherwise do not use this copy, and ask its author."
    base_arguments = base_option(base or (None if all(erasure.base for erasure in report.erasures) else "MODEL"))
    evaluate_command = format_command_line("evaluate", target, *base_arguments, "--questions", "QA")
    if not report.effective:
        return f"Next: its evidence does not show an erasure. Measure it yourself: {evaluate_command}"
    if report.kind == "patch":
        return f"Next: {format_command_line('apply', target, *base_arguments, '-o', 'DIR')}"
    return f"Next: load it as any other model, or test it with questions of your own: {evaluate_command}"
