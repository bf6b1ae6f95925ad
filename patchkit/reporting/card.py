"""Renders a patch's model card: the Hub metadata, the Markdown and the chart."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from jinja2 import TemplateError
from markupsafe import Markup

from patchkit.errors import InvalidInput
from patchkit.patch import adapter
from patchkit.patch.manifest import format_title
from patchkit.provenance.claims import Claims, Document
from patchkit.provenance.privacy import is_private_patch
from patchkit.provenance.statement import CARD_FILE, FIGURE_FILE
from patchkit.recipe.target_kinds import PRIVATE_KINDS
from patchkit.reporting.licenses import License
from patchkit.reporting.markup import collapse_whitespace, get_template_environment
from patchkit.reporting.summaries import count_records, summarize_runs

ROLES = {
    "efficacy": "What was erased",
    "specificity": "What should be kept",
    "general": "General ability",
    "stress": "Attacks",
}


def render_card(
    claims: Claims,
    *,
    created: str,
    repository: str | None = None,
    merged: bool = False,
    base_license: License | None = None,
    templates: Path | None = None,
) -> dict[str, str]:
    """Return the text of the card and its chart, by file name. `repository` is where they will be published."""
    if templates and not templates.is_dir():
        raise InvalidInput(f"--templates {templates} is not a directory.")
    base = claims.manifest["base"]
    base_license = base_license or License(base["license"])
    label = claims.manifest["label"]
    is_adapter = claims.manifest["weights"]["file"] == adapter.WEIGHTS_FILE
    bars = list(_build_bars(claims))
    context = {
        "claims": claims,
        "label": label,
        "title": format_title(label, claims.id) if is_private_patch(claims) else label,
        "base": base,
        "created": created,
        "repository": repository,
        "merged": merged,
        "is_adapter": is_adapter,
        "licence": base_license,
        "roles": ROLES,
        "private_kinds": PRIVATE_KINDS,
        "edits": Counter(edit["kind"] for edit in claims.manifest["edits"]),
        "bars": bars,
        "runs": summarize_runs(claims),
        "record_counts": count_records(claims.measurements),
        "figure": FIGURE_FILE if bars else None,
        "format_estimate": format_estimate,
    }
    try:
        text = get_template_environment("md", templates).get_template("card.md.j2").render(context)
        chart = get_template_environment("svg", templates).get_template("results.svg.j2").render(context)
    except TemplateError as error:
        raise InvalidInput(f"Cannot render the card's templates: {error}.") from None
    library = "transformers" if merged else "peft" if is_adapter else "patchkit"
    metadata = _build_metadata(claims, base_license, library, "finetune" if merged else "adapter")
    header = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True, width=math.inf)
    return {CARD_FILE: f"---\n{header}---\n\n{text.lstrip()}"} | ({FIGURE_FILE: chart} if bars else {})


def format_estimate(estimate: Document | None) -> Markup:
    """Return the value with its interval and sample size, such as `0.25 [0.09, 0.49], 5/20`."""
    if estimate is None:
        return Markup("–")
    interval = " [{:.3g}, {:.3g}]".format(*estimate["interval"]) if "interval" in estimate else ""
    sample_size = f"{estimate['count']}/{estimate['n']}" if "count" in estimate else f"n = {estimate['n']}"
    return Markup(f"{estimate['value']:.4g}{interval}, {sample_size}")


def _build_metadata(claims: Claims, base_license: License, library: str, relation: str) -> dict[str, Any]:
    repository = claims.manifest["base"]["repository"]
    strings = {
        "base_model": repository,
        "base_model_relation": repository and relation,
        "library_name": library,
        "pipeline_tag": "text-generation",
        "license": base_license.id,
        "license_name": base_license.name,
        "license_link": base_license.link,
    }
    metadata: dict[str, Any] = {key: collapse_whitespace(value) for key, value in strings.items() if value}
    metadata["tags"] = ["patchkit", "unlearning"]
    if claims.method:
        metadata["tags"].append(claims.method)
    if claims.verdict != "passed":
        metadata["tags"].append("unvalidated")
    results = [_build_index_result(measurement) for measurement in claims.measurements if measurement["score"]]
    if results:
        metadata["model-index"] = [{"name": collapse_whitespace(claims.manifest["label"]), "results": results}]
    return metadata


def _build_index_result(measurement: Document) -> dict[str, Any]:
    role = measurement["role"]
    title = collapse_whitespace(measurement["title"])
    return {
        "task": {"type": "text-generation"},
        "dataset": {"type": f"patchkit-{role}", "name": f"{ROLES[role]} ({measurement['source']} items)"},
        "metrics": [{"type": measurement["name"], "name": title, "value": measurement["score"]["value"]}],
    }


def _build_bars(claims: Claims) -> Iterator[dict[str, Any]]:
    """Yield each measurement's base and patched bars, as fractions of an axis that spans 0, 1 and their values."""
    for measurement in sorted(claims.measurements, key=lambda measurement: list(ROLES).index(measurement["role"])):
        estimates = {model: measurement[model] for model in ("base", "patched")}
        if not all(estimates.values()):
            continue
        points = {
            model: [estimate["value"], *estimate.get("interval", [estimate["value"]] * 2)]
            for model, estimate in estimates.items()
        }
        minimum = min(0, *points["base"], *points["patched"])
        axis_length = max(1, *points["base"], *points["patched"]) - minimum
        yield {
            "name": measurement["name"],
            "role": measurement["role"],
            "zero": -minimum / axis_length,
            "models": [
                (model, estimates[model], *((value - minimum) / axis_length for value in values))
                for model, values in points.items()
            ],
        }
