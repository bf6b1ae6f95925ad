"""Carrying a patch to a fine-tuned or recast copy of its base, and measuring it there if its data is available."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from patchkit.api.private_directory import Sources, read_sources, require_outside, resolve_data_directory
from patchkit.api.rebase_output import RebaseRun, write_rebased_patch
from patchkit.api.source_patch import SourcePatch, open_source_patch
from patchkit.checkpoint.derivation import Derivation, check_derivation
from patchkit.checkpoint.edit_transfer import transfer_edits
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import read_record
from patchkit.checkpoint.resolve import resolve_base, resolve_model
from patchkit.checkpoint.verify import require_base
from patchkit.errors import BaseMismatch, InvalidInput, MissingExtra, Refused, require_extra
from patchkit.patch.manifest import Patch, format_title
from patchkit.patch.store import get_private_directory
from patchkit.progress import log, record_stage_times, time_stage
from patchkit.recipe.recipe import Recipe
from patchkit.recipe.target_kinds import get_recipe_target_kind
from patchkit.recipe.verdict import append_evaluation, build_evaluation, compute_gates, compute_verdict
from patchkit.storage.atomic import require_new


@dataclass(frozen=True)
class Rebased:
    """What `rebase` wrote. `evaluation` is as in `evaluation.json`, with the original patch's runs in its history."""

    folder: Path
    patch: Patch
    original: str  # The id of the patch that was rebased.
    derivation: Derivation
    evaluation: dict[str, Any] = field(repr=False)
    refitted: bool = False
    skip_reason: str | None = None  # Why the patch was not measured on its new base, if it was not.

    @property
    def verdict(self) -> str:
        return self.evaluation["verdict"]

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"


def rebase(
    patch: str | Path,
    onto: str | Path,
    output: str | Path,
    *,
    base: str | Path | None = None,
    data: str | Path | None = None,
    evaluate: bool = True,
    refit: bool = True,
    allow_not_found: bool = False,
    device: str | None = None,
    dtype: str | None = None,
) -> Rebased:
    """Write a patch for `onto`, a fine-tuned or recast copy of the base of `patch`, in the new directory `output`.

    The result is measured if torch is installed and the patch's data is where its author had it, or in the directory
    `data`. If it fails, it is refitted and measured again. Otherwise its verdict is "not evaluated". `base` is the
    original base, which is needed only if the patch has no fingerprint of it or replaces values.
    """
    output = Path(output)
    require_new(output)
    data = resolve_data_directory(data)
    if data is not None and not evaluate:
        raise InvalidInput("--data is read only to evaluate the patch, so it cannot go with --no-evaluate.")
    source = open_source_patch(patch)
    sources = read_sources(source.directory, source.patch.id)
    recipe, skip_reason = (
        _load_recipe(sources.get(source.patch.id), data) if evaluate else (None, "it was switched off")
    )
    if recipe and allow_not_found:
        recipe = recipe.allow_not_found()
    model = resolve_model(onto)
    require_outside(get_private_directory(output), model.directory)

    with record_stage_times():
        with time_stage("carrying the edits"):
            carried_patch, derivation = _carry_patch(source, model, base)
        if recipe:
            try:
                with require_extra("compute"):
                    from patchkit.api.rebase_evaluation import evaluate_rebased_patch
            except MissingExtra:
                recipe = None
                skip_reason = "the [compute] extra is not installed"
        if recipe:
            runs = evaluate_rebased_patch(
                carried_patch, source, recipe, sources, model, data, output, refit=refit, device=device, dtype=dtype
            )
        else:
            runs = [RebaseRun(carried_patch, _build_unmeasured_run(carried_patch, source, str(skip_reason)))]

    evaluation = _build_history(source, derivation, runs)
    write_rebased_patch(output, source, sources, model, runs, evaluation, recipe)
    return Rebased(output, runs[-1].patch, source.patch.id, derivation, evaluation, len(runs) > 1, skip_reason)


def _load_recipe(sources: Sources | None, data_directory: Path | None) -> tuple[Recipe | None, str | None]:
    """Return the recipe with its data, or the reason why there is none. Data that the caller names must match."""
    if sources is None:
        if data_directory is not None:
            raise InvalidInput("The patch has no recipe that says what to measure, so --data cannot be used.")
        return None, "the patch has no recipe"
    try:
        return sources.load(data_directory), None
    except InvalidInput as error:
        if data_directory is not None:
            raise
        log.debug("%s", error)
        return None, "its data was not found"


def _carry_patch(source: SourcePatch, model: Checkpoint, base: str | Path | None) -> tuple[Patch, Derivation]:
    patch = source.patch
    _require_unpatched(patch, model)
    open_base = cache(partial(_open_base, source, base))
    fingerprint = (source.claims.recipe or {}).get("base_fingerprint")
    if base is not None:
        open_base()  # A wrong --base is an error even if it would not be needed.
        fingerprint = None
    derivation = check_derivation(patch, model, fingerprint, open_base)
    log.info("The model is derived from the patch's base: %s", derivation.description)
    return build_patch(model, patch.label, transfer_edits(patch, model, open_base), [patch]), derivation


def _require_unpatched(patch: Patch, model: Checkpoint) -> None:
    if model.base.identity == patch.base.identity:
        raise Refused(f"{model.directory} is the patch's own base, so it needs no rebase. Use `patchkit apply`.")
    applied_patches = [applied for step in read_record(model.directory) for applied in step.patches]
    applied_ids = {applied.id for applied in applied_patches}
    applied_ids.update(entry["id"] for applied in applied_patches for entry in applied.manifest["includes"])
    for entry in patch.lineage:
        if entry["id"] in applied_ids:
            title = format_title(entry["label"], entry["id"])
            raise Refused(f"{model.directory} already holds {title!r}, which would be applied twice.")
    if all(name in model.infos and model.infos[name].digest == digest for name, digest in patch.results.items()):
        raise Refused(f"{model.directory} already holds {patch.title!r}, which would be applied twice.")


def _open_base(source: SourcePatch, base: str | Path | None) -> Checkpoint:
    pinned_base = source.patch.base
    if base is None and pinned_base.repository is None and (directory := source.find_local_base()):
        try:
            return _open_base(source, directory)
        except BaseMismatch:
            log.info("%s is no longer the patch's base", directory)
    checkpoint = resolve_base(pinned_base, base)
    require_base(checkpoint, pinned_base)
    return checkpoint


def _build_unmeasured_run(patch: Patch, source: SourcePatch, reason: str) -> dict[str, Any]:
    recipe = source.claims.recipe
    kind = get_recipe_target_kind(recipe) if recipe else "concept"
    return build_evaluation([], kind, {}, patch_id=patch.id, not_run=[f"Every check on this model, because {reason}"])


def _build_history(source: SourcePatch, derivation: Derivation, runs: list[RebaseRun]) -> dict[str, Any]:
    """Append `runs` to the original patch's evaluation."""
    history: Mapping[str, Any] | None = source.claims.evaluation
    for index, run in enumerate(runs):
        origin = {
            "from": source.patch.id,
            "base": source.patch.base.identity,
            "derivation": derivation.description,
            "refitted": index > 0,
        }
        note = f"The patch was rebased from another model. This one derives from it: {derivation.description}."
        evaluation = run.evaluation | {"rebase": origin, "notes": [note, *run.evaluation["notes"]]}
        evaluation |= {"gates": compute_gates(evaluation), "verdict": compute_verdict(evaluation)}
        history = append_evaluation(history, evaluation) if history else evaluation
    assert history is not None
    return dict(history)
