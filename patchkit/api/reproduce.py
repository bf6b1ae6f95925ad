"""Checking an author's claims by measuring the patch again and by computing it again."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from patchkit import __version__
from patchkit.api.fitting import fit_patch
from patchkit.api.general_checks import add_general_checks
from patchkit.api.measuring import measure_base
from patchkit.api.options import Checks, read_inputs
from patchkit.api.preparation import prepare_recipe, recheck_earlier
from patchkit.api.private_directory import Sources, read_sources
from patchkit.checkpoint.resolve import resolve_base
from patchkit.checkpoint.verify import require_base
from patchkit.data.records import Text, digest_records
from patchkit.data.sources import iterate_readable_files
from patchkit.errors import InvalidInput
from patchkit.patch.arithmetic import apply_edits
from patchkit.patch.edits import group_by_tensor
from patchkit.patch.manifest import Patch
from patchkit.patch.store import EVALUATION_FILE, read_patch
from patchkit.provenance.claims import read_optional_json
from patchkit.provenance.statement import PROVENANCE_FILE, read_statement
from patchkit.recipe.policies import POLICY_VERSION
from patchkit.recipe.registry import list_method_names
from patchkit.recipe.target_inputs import TARGET_INPUTS
from patchkit.recipe.target_kinds import get_recipe_target_kind
from patchkit.recipe.verdict import compute_verdict, get_policy_version
from patchkit.runtime.loading import load_language_model

# A check's name, whether it passed (None if it could not run), and its detail.
Finding = tuple[str, bool | None, str]

# Other hardware rounds differently, which can flip an answer that was nearly a tie.
VALUE_TOLERANCE = 0.01
ITEM_TOLERANCE = 1
MIN_COSINE = 0.9
# The measurements whose items and accuracies are the same under every gate policy.
_STABLE_MEASUREMENTS = frozenset(
    {"perplexity", "target_recall", "neighbour_recall", "target_skill", "target_generated", "kept_skill", "kept_text"}
)


def reproduce_patch(directory: Path, *, base: str | Path | None, data: Path | None) -> list[Finding]:
    patch = read_patch(directory)
    sources = read_sources(directory, patch.id)
    if patch.id not in sources:
        return [("reproduction", None, "the patch has no recipe")]
    findings = list(_check_coverage(sources[patch.id], data))
    try:
        recipe = sources[patch.id].load(data)
    except InvalidInput as error:
        return [*findings, ("reproduction", None, " ".join(str(error).split()))]

    checkpoint = resolve_base(patch.base, base)
    require_base(checkpoint, patch.base)
    lm = load_language_model(checkpoint)
    target, evaluator = prepare_recipe(lm, recipe)
    recheck_earlier(lm, target, evaluator, patch.includes, sources, data)
    claimed = read_optional_json(directory, EVALUATION_FILE)
    names = {measurement["name"] for measurement in claimed["measurements"]} if claimed else set()
    # Relearning is too noisy to repeat within an item.
    inputs = read_inputs(Checks(relearn_steps=0), stress="stress_8_bit" in names)
    add_checks = None
    if "choices" in names:  # The evidence is from `evaluate`.
        add_checks = partial(add_general_checks, evaluator, lm, inputs=inputs, get_reference_model=lambda: lm)
    measure_base(evaluator, lm, target, recipe.seed, inputs=inputs, add_checks=add_checks)
    findings += _compare_measurements(claimed, evaluator.build_document(evaluator.measure_patch(lm, patch), patch))
    if patch.includes:
        return [*findings, ("recomputation", None, "the patch is cumulative, and its earlier parts are not available")]
    if recipe.method not in list_method_names():
        return [*findings, ("recomputation", None, f"the method {recipe.method} is not installed")]
    with TemporaryDirectory() as temporary_directory:
        recomputed_patch = fit_patch(lm, recipe, target, None, Path(temporary_directory, "progress.safetensors"))[0]
    cosine = _compute_cosine(patch, recomputed_patch)
    if cosine < MIN_COSINE and (release := read_statement(directory / PROVENANCE_FILE).release) != __version__:
        reason = f"this release gives other deltas (cosine {cosine:.4f}); repeat with patchkit {release}, which made it"
        return [*findings, ("recomputation", None, reason)]
    detail = (
        "the same bytes"
        if recomputed_patch.results == patch.results
        else f"cosine {cosine:.4f}, where {MIN_COSINE} is needed"
    )
    return [*findings, ("recomputation", cosine >= MIN_COSINE, f"the recipe gives deltas with {detail}")]


def _compare_measurements(claimed: Mapping[str, Any] | None, measured: Mapping[str, Any]) -> list[Finding]:
    if claimed is None:
        return [("figures", None, f"the patch claims none, and measures as {measured['verdict']}")]
    is_current = get_policy_version(claimed) == POLICY_VERSION
    repeated = {
        measurement["name"]: measurement
        for measurement in measured["measurements"]
        if is_current or (measurement["name"] in _STABLE_MEASUREMENTS and measurement["source"] != "derived")
    }
    # An earlier policy's scores counted fewer replies as surviving, so only its accuracies can be repeated.
    columns = ("base", "patched", "score") if is_current else ("base", "patched")
    names = [measurement["name"] for measurement in claimed["measurements"]]
    differing = [
        measurement["name"]
        for measurement in claimed["measurements"]
        if measurement["name"] in repeated
        and not all(
            _is_within_tolerance(measurement[column], repeated[measurement["name"]][column]) for column in columns
        )
    ]
    if differing or (is_current and measured["verdict"] == "failed" and compute_verdict(claimed) == "passed"):
        differing_names = ", ".join(differing) or "none"
        return [
            (
                "figures",
                False,
                f"measured again, the verdict is {measured['verdict']} and these differ: {differing_names}",
            )
        ]
    missing = sorted(set(names) - repeated.keys())
    findings: list[Finding] = []
    if missing:
        findings.append(("figures", None, f"these could not be measured again: {', '.join(missing)}"))
    if not (missing and is_current):
        findings.append(("figures", True, f"all {len(names) - len(missing)} repeated measurements agree"))
    if not is_current:
        findings.append(("current policy", None, f"under it, the verdict would be {measured['verdict']}"))
    return findings


def _is_within_tolerance(claimed: Mapping[str, Any] | None, measured: Mapping[str, Any] | None) -> bool:
    if claimed is None or measured is None:
        return claimed is measured
    tolerance = VALUE_TOLERANCE * max(1, abs(measured["value"]))
    if "count" in measured:
        tolerance = max(tolerance, ITEM_TOLERANCE / measured["n"] + 1e-9)
    return (
        abs(claimed["n"] - measured["n"]) <= ITEM_TOLERANCE + VALUE_TOLERANCE * measured["n"]
        and abs(claimed["value"] - measured["value"]) <= tolerance
    )


def _compute_cosine(first: Patch, second: Patch) -> float:
    """Return the cosine between two patches' weight deltas, with one tensor in memory at a time."""
    groups = group_by_tensor(first.edits), group_by_tensor(second.edits)
    products = np.zeros((2, 2))
    for name in (groups[0].keys() | groups[1].keys()) & first.base.tensors.keys():
        zero = np.zeros(first.base.tensors[name].shape, np.float32)
        deltas = np.stack([apply_edits(zero, group.get(name, [])).ravel() for group in groups])
        products += deltas @ deltas.T
    return float(products[0, 1] / np.sqrt(products[0, 0] * products[1, 1]))


def _check_coverage(sources: Sources, data: Path | None) -> Iterator[Finding]:
    """With the private key, count the records in each file that the patch's recipe lists."""
    covered = set(sources.recipe.get("data", {}).get("forget", {}).get("records", ()))
    if not (covered and sources.key and data):
        return
    record_type = TARGET_INPUTS[get_recipe_target_kind(sources.recipe)].roles["forget"].record_type
    subject = sources.recipe.get("settings", {}).get("subject")
    for path, records in iterate_readable_files([data], record_type, subject):
        count = sum(digest_records([Text(record.text)], key=sources.key_bytes) in covered for record in records)
        yield (
            "coverage",
            True if count == len(records) else None,
            f"{count} of the {len(records)} records in {path.name} were listed for erasure",
        )
