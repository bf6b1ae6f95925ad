"""Writes an evaluation as one HTML file, with plots and examples. It quotes the data, so it is private."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from patchkit.api.inspection import inspect
from patchkit.api.private_directory import SEARCH_FILE
from patchkit.evaluation.measurement import Measurement
from patchkit.patch.manifest import Patch
from patchkit.patch.store import get_private_directory
from patchkit.recipe.cautions import list_cautions
from patchkit.reporting import plots
from patchkit.reporting.card import ROLES, format_estimate
from patchkit.reporting.markup import render_html
from patchkit.storage.atomic import write_file_atomically
from patchkit.storage.json_files import read_json

REPORT_FILE = "report.html"
MAX_EXAMPLES = 200


def write_report(
    private_directory: Path,
    evaluation: Mapping[str, Any],
    measurements: Sequence[Measurement],
    patch: Patch | None,
    patch_directory: Path | None,
) -> Path:
    content = render_html(
        "report.html.j2",
        label=patch.title if patch else "A model beside its base",
        evaluation=evaluation,
        gates={gate["name"]: gate for gate in evaluation["gates"] if "evaluation" not in gate},
        cautions=list_cautions(evaluation),
        measurements=measurements,
        roles=ROLES,
        plots=dict(_render_plots(measurements, patch, patch_directory)),
        max_examples=MAX_EXAMPLES,
        format_estimate=format_estimate,
    )
    with write_file_atomically(private_directory / REPORT_FILE) as temporary_path:
        temporary_path.write_bytes(content)
    return private_directory / REPORT_FILE


def _render_plots(
    measurements: Sequence[Measurement], patch: Patch | None, patch_directory: Path | None
) -> Iterator[tuple[str, str]]:
    """Yield the caption and data URL of each plot that has data."""
    for measurement in measurements:
        if measurement.name == "relearning":
            yield (
                f"Relearning: {measurement.title}",
                plots.render_data_url(plots.plot_recovery_curve, measurement.details),
            )
    if not (patch and patch_directory):
        return
    search_path = get_private_directory(patch_directory) / SEARCH_FILE
    if search_path.exists():
        yield (
            "The search's trade-off, on its validation split",
            plots.render_data_url(plots.plot_trade_off, read_json(search_path)),
        )
    summary = inspect([patch]).patches[0]
    if summary.compute_layer_norms()[0]:
        yield "Edits by layer", plots.render_data_url(plots.plot_importance, summary)
