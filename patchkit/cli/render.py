"""An evaluation as text for a terminal."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from patchkit.recipe.cautions import list_cautions

if TYPE_CHECKING:
    from patchkit.api.preflight import Preflight


def format_evaluation(evaluation: Mapping[str, Any]) -> str:
    gates = {gate["name"]: gate for gate in evaluation["gates"] if "evaluation" not in gate}
    table = Table("Measurement", "Base", "Patched", "Score (95% interval)", "Gate", box=box.SIMPLE_HEAD, pad_edge=False)
    for measurement in evaluation["measurements"]:
        gate = gates.get(measurement["name"])
        limits = (
            f"{sign} {gate['limits'][key]:g}"
            for key, sign in (("min", "≥"), ("max", "≤"))
            if gate and key in gate["limits"]
        )
        cells = (
            measurement["title"] + (" (derived)" if measurement["source"] == "derived" else ""),
            _format_estimate(measurement["base"]),
            _format_estimate(measurement["patched"]),
            _format_estimate(measurement["score"]) + _format_interval(measurement["score"]),
            f"{', '.join(limits)}: {gate['outcome']}" if gate else "",
        )
        table.add_row(*map(Text, cells))
    console = Console(color_system=None, width=max(Console().width, 120))
    with console.capture() as captured:
        console.print(table)
    return "\n".join(
        [
            *(line.rstrip() for line in captured.get().splitlines()),
            *evaluation["notes"],
            *(f"Not run: {check}." for check in evaluation["not_run"]),
            *(f"Caution: {caution}" for caution in list_cautions(evaluation)),
            f"Verdict: {evaluation['verdict']}",
            *(f"  {gate['reason']}" for gate in evaluation["gates"] if gate["outcome"] != "passed"),
        ]
    )


def format_preflight(preflight: "Preflight") -> str:
    lines = []
    for role, descriptions in preflight.data.items():
        lines += [f"Data for {role}:", *(f"  {description}" for description in descriptions)]
    lines.append("The base:")
    for result in preflight.base:
        lines.append(
            f"  {result['name']}: {_format_estimate(result['base'])}, and {result['usable_items']} usable items"
        )
    lines += preflight.notes
    lines.append(_format_time_estimate(preflight.estimated_seconds))
    if preflight.is_verdict_possible:
        return "\n".join([*lines, "A verdict is possible. Nothing was trained or written."])
    reasons = [f"  {reason}" for reason in preflight.obstacles.values()]
    return "\n".join([*lines, "No patch could pass, because:", *reasons])


def _format_time_estimate(stage_seconds: Mapping[str, float]) -> str:
    total = _format_duration(sum(stage_seconds.values()))
    fitting = _format_duration(stage_seconds["fitting"])
    return f"Rough estimate for this machine and default settings: {total} in total, with {fitting} of fitting."


def _format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _format_estimate(estimate: Mapping[str, Any] | None) -> str:
    if estimate is None:
        return "-"
    return f"{estimate['count']}/{estimate['n']}" if "count" in estimate else f"{estimate['value']:.4g}"


def _format_interval(estimate: Mapping[str, Any] | None) -> str:
    return (
        " ({:.4g} to {:.4g})".format(*(round(bound, 9) for bound in estimate["interval"]))
        if estimate and "interval" in estimate
        else ""
    )
