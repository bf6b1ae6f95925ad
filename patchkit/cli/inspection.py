"""The inspect command."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from patchkit.cli.common import PATH, emit_result, json_option

if TYPE_CHECKING:
    from patchkit.reporting.inspection import Inspection, Summary

_SHADES = "·░▒▓█"


@click.command("inspect")
@click.argument("patches", metavar="PATCH...", nargs=-1, required=True)
@click.option("--figures", metavar="DIR", type=PATH, help="A new directory for heat maps and a map of the patches.")
@json_option
def inspect_command(patches: tuple[str, ...], figures: Path | None) -> None:
    """Show what patches change and where, and how several relate."""
    from patchkit.api.inspection import inspect

    result = inspect(patches, figures=figures)
    emit_result(
        asdict(result), "\n".join([*_format_inspection(result), *([f"Wrote figures to {figures}."] if figures else [])])
    )


def _format_inspection(result: "Inspection") -> Iterator[str]:
    for number, summary in enumerate(result.patches, 1):
        yield f"{number}. {summary.title}: {len(summary.changes)} tensors of {summary.base}"
        yield f"   {summary.id}"
        yield from _format_heat_map(summary)
        for change in summary.changes:
            if change.layer is None or not change.norm or "replace" in change.kinds:
                yield f"   {change.tensor}: {', '.join(change.kinds)}"
    if result.correlations:
        yield "Correlations between the deltas:"
        for number, row in enumerate(result.correlations, 1):
            yield f"{number:3}." + "".join(f"{correlation:7.2f}" for correlation in row)


def _format_heat_map(summary: "Summary") -> Iterator[str]:
    modules, norms = summary.compute_layer_norms()
    if not modules:
        return
    max_norm = max(map(max, norms))
    width = max(map(len, modules))
    yield f"   {'':{width}}  " + "".join(f"{layer:<10}" for layer in range(0, len(norms[0]), 5)).rstrip()
    for module, row in zip(modules, norms, strict=True):
        yield f"   {module:{width}}  " + "".join(2 * _SHADES[math.ceil(4 * (norm / max_norm))] for norm in row)
    totals = [sum(column) for column in zip(*norms, strict=True)]
    yield f"   Norm of the change by layer, up to {max_norm:.3g}. Layer {totals.index(max(totals))} changes most."


COMMANDS = [inspect_command]
