"""Measuring a rebased patch on its new base, and refitting it once if it fails."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from patchkit.api.fitting import fit_patch
from patchkit.api.measuring import collect_examples, measure_base
from patchkit.api.preparation import prepare_recipe, recheck_earlier
from patchkit.api.private_directory import Sources, open_private_directory
from patchkit.api.rebase_output import RebaseRun
from patchkit.api.source_patch import SourcePatch
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import InvalidInput
from patchkit.evaluation.evaluator import Evaluator
from patchkit.methods.base import FitResult
from patchkit.patch.manifest import Patch, assemble_patch
from patchkit.progress import log
from patchkit.recipe.gates import Document
from patchkit.recipe.recipe import Recipe
from patchkit.runtime.loading import LanguageModel, load_language_model
from patchkit.targets.base import Target


def evaluate_rebased_patch(
    patch: Patch,
    source: SourcePatch,
    recipe: Recipe,
    sources: Mapping[str, Sources],
    model: Checkpoint,
    data_directory: Path | None,
    output: Path,
    *,
    refit: bool,
    device: str | None,
    dtype: str | None,
) -> list[RebaseRun]:
    """Return the run of `patch` on `model`, followed by that of a refitted patch if `patch` failed."""
    lm = load_language_model(model, device=device, dtype=dtype)
    private_directory = open_private_directory(output)
    target, evaluator = prepare_recipe(lm, recipe)
    recheck_earlier(lm, target, evaluator, source.patch.includes, sources, data_directory)
    measure_base(evaluator, lm, target, recipe.seed, private_directory=private_directory)
    first_run = _measure_patch(evaluator, lm, patch)
    if not refit or first_run.evaluation["verdict"] != "failed":
        return [first_run]

    log.info("The carried edits failed, so they are being refitted")
    # A method limits damage relative to the model that it starts from, so it cannot undo damage by adding edits.
    # It can start again unless that would drop an earlier erasure.
    rebased_ids = (source.claims.recipe or {}).get("rebased_from", ())
    is_cumulative = any(entry["id"] not in rebased_ids for entry in source.patch.includes)
    restarts = _has_failed_retain_gate(first_run.evaluation) and not is_cumulative
    with TemporaryDirectory(dir=private_directory) as progress_directory:
        try:
            refitted_patch, fit = _refit_patch(lm, recipe, target, patch, Path(progress_directory), restarts=restarts)
        except InvalidInput as error:
            log.warning("The edits could not be refitted: %s", error)
            return [first_run]
    start = "the unpatched model, because the carried edits caused damage" if restarts else "the carried edits"
    evaluator.notes += [f"The refit started from {start}.", fit.summary]
    return [first_run, _measure_patch(evaluator, lm, refitted_patch)]


def _measure_patch(evaluator: Evaluator, lm: LanguageModel, patch: Patch) -> RebaseRun:
    measurements = evaluator.measure_patch(lm, patch)
    evaluator.notes[:] = dict.fromkeys(evaluator.notes)
    return RebaseRun(patch, evaluator.build_document(measurements, patch), collect_examples(measurements))


def _has_failed_retain_gate(evaluation: Document) -> bool:
    failed_names = {gate["name"] for gate in evaluation["gates"] if gate["outcome"] == "failed"}
    return any(
        measurement["name"] in failed_names and measurement["role"] in ("specificity", "general")
        for measurement in evaluation["measurements"]
    )


def _refit_patch(
    lm: LanguageModel, recipe: Recipe, target: Target, carried: Patch, progress_directory: Path, *, restarts: bool
) -> tuple[Patch, FitResult]:
    """Fit on the target's training and validation splits. The result has the label and lineage of `carried`."""
    patch, fit = fit_patch(
        lm, recipe, target, None if restarts else carried, progress_directory / "progress.safetensors"
    )
    return assemble_patch(carried.label, patch.base, patch.edits, patch.results, carried.lineage), fit
