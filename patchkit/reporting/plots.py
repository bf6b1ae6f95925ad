"""Figures for an inspection and for an evaluation's report."""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from textwrap import shorten
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from patchkit.patch.manifest import format_title
from patchkit.reporting.inspection import Inspection, Summary

# A label is the author's text, so dollar signs must not start math mode.
_STYLE: Any = {"text.parse_math": False, "savefig.dpi": 130}


def write_inspection_plots(inspection: Inspection, output_directory: Path) -> None:
    with rc_context(_STYLE):
        for number, summary in enumerate(inspection.patches, 1):
            if summary.compute_layer_norms()[0]:
                plot_importance(summary).savefig(output_directory / f"importance-{number}.png")
        if inspection.correlations and inspection.points:
            labels = [
                f"{number}. {format_title(shorten(summary.label, 32, placeholder='…'), summary.id)}"
                for number, summary in enumerate(inspection.patches, 1)
            ]
            _plot_correlations(labels, inspection.correlations).savefig(output_directory / "correlations.png")
            _plot_map(labels, inspection.points).savefig(output_directory / "map.png")


def render_data_url(plot: Callable[[Any], Figure], values: Any) -> str:
    """Return a plot as a data URL."""
    with rc_context(_STYLE), BytesIO() as image:
        plot(values).savefig(image, format="svg")
        return f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"


def plot_recovery_curve(relearning: Mapping[str, Sequence[float]]) -> Figure:
    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    for model, color in (("base", "#6b7280"), ("patched", "#2563eb")):
        axes.plot(relearning["steps"], relearning[model], "o-", color=color, label=model, clip_on=False)
    axes.set(xlabel="Fine-tuning steps", ylabel="Fraction of target items answered", ylim=(0, 1))
    axes.locator_params("x", integer=True)
    axes.legend()
    return figure


def plot_trade_off(trials: Sequence[Mapping[str, Any]]) -> Figure:
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    selected = max(trials, key=lambda trial: (trial.get("whole", True), trial["score"]))
    settings = ", ".join(f"{name} {value:g}" for name, value in selected["settings"].items())
    for series, color, label in ((trials, "#9aa3af", "tried"), ([selected], "#2563eb", f"selected: {settings}")):
        points = ((trial["efficacy"], trial["specificity"] * trial["coherence"]) for trial in series)
        axes.plot(*zip(*points, strict=True), "o", color=color, label=label)
    axes.plot(1, 1, "k*", markersize=12, label="ideal")
    axes.set(xlabel="Efficacy", ylabel="Specificity × coherence")
    figure.legend(loc="outside lower center", ncols=3, fontsize="small")
    return figure


def plot_importance(summary: Summary) -> Figure:
    modules, norms = summary.compute_layer_norms()
    figure = Figure((9, 1.6 + 0.35 * len(modules)), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(norms, aspect="auto", cmap="Blues", vmin=0), label="‖Δ‖")
    axes.set(title=summary.title, xlabel="Layer", yticks=range(len(modules)), yticklabels=modules)
    axes.locator_params("x", integer=True)
    return figure


def _plot_correlations(labels: list[str], matrix: list[list[float]]) -> Figure:
    figure = Figure((4.5 + 0.6 * len(labels), 1.5 + 0.6 * len(labels)), layout="constrained")
    axes = figure.subplots()
    ticks = range(len(labels))
    figure.colorbar(axes.imshow(matrix, cmap="RdBu", vmin=-1, vmax=1), label="Pearson's r")
    axes.set(xticks=ticks, xticklabels=[tick + 1 for tick in ticks], yticks=ticks, yticklabels=labels)
    for row, values in enumerate(matrix):
        for column, correlation in enumerate(values):
            color = "white" if abs(correlation) > 0.6 else "black"
            axes.text(column, row, f"{correlation:.2f}", ha="center", va="center", color=color)
    return figure


def _plot_map(labels: list[str], points: list[list[float]]) -> Figure:
    figure = Figure((7, 5), layout="constrained")
    axes = figure.subplots()
    for label, (x, y) in zip(labels, points, strict=True):
        axes.plot(x, y, "o")
        axes.annotate(label, (x, y), (0, 7), textcoords="offset points", ha="center")
    axes.set(title="Multidimensional scaling of the correlations between patches", xticks=[], yticks=[])
    axes.set_aspect("equal", adjustable="datalim")
    axes.margins(0.3)
    return figure
