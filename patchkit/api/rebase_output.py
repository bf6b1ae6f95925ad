"""Writing a rebased patch with its recipe and evidence, and its private directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patchkit.api.patch_files import build_base_fields, list_data_paths, list_restricting_paths, write_private_files
from patchkit.api.private_directory import Sources, add_sources
from patchkit.api.source_patch import SourcePatch
from patchkit.checkpoint.reader import Checkpoint
from patchkit.patch.edits import Replace
from patchkit.patch.manifest import Patch
from patchkit.patch.store import write_patch
from patchkit.publishing.bundle import write_evidence
from patchkit.recipe.recipe import Recipe
from patchkit.storage.atomic import create_directory_atomically


@dataclass(frozen=True)
class RebaseRun:
    """A patch on the new base with its evaluation. `examples` quote the data, by the name of their measurement."""

    patch: Patch
    evaluation: dict[str, Any] = field(repr=False)
    examples: Mapping[str, Any] = field(default_factory=dict, repr=False)


def write_rebased_patch(
    output: Path,
    source: SourcePatch,
    sources: Mapping[str, Sources],
    model: Checkpoint,
    runs: Sequence[RebaseRun],
    evaluation: Mapping[str, Any],
    recipe: Recipe | None,
) -> None:
    """Write the last patch of `runs`. `recipe` has the data that it was measured on, if it was."""
    patch = runs[-1].patch
    resolved_recipe = _build_resolved_recipe(source, model, runs, recipe)
    restricting_paths = [source.directory, *(list_restricting_paths(recipe) if recipe else [])]
    if any(isinstance(edit, Replace) for edit in patch.edits):
        restricting_paths.append(model.directory)  # A replacement is close to the model's own weights.
    with create_directory_atomically(output, sources=restricting_paths) as temporary_directory:
        write_patch(patch, temporary_directory)
        write_evidence(temporary_directory, patch, resolved_recipe, evaluation)
        if resolved_recipe:
            _write_private_files(output, source, sources, model, runs[-1], resolved_recipe, recipe)


def _build_resolved_recipe(
    source: SourcePatch, model: Checkpoint, runs: Sequence[RebaseRun], recipe: Recipe | None
) -> dict[str, Any] | None:
    """Return the original's recipe, bound to `model`. Its data digests stay, so the original's key still opens it."""
    original_recipe = source.claims.recipe
    if original_recipe is None:
        return None
    superseded_ids = [source.patch.id, *(run.patch.id for run in runs[:-1])]
    return {
        **original_recipe,
        "model": model.hub_reference,
        "gates": recipe.gates if recipe else original_recipe.get("gates", {}),
        **build_base_fields(model, runs[-1].patch, source.claims),
        "rebased_from": [*original_recipe.get("rebased_from", ()), *superseded_ids],
    }


def _write_private_files(
    output: Path,
    source: SourcePatch,
    sources: Mapping[str, Sources],
    model: Checkpoint,
    run: RebaseRun,
    resolved_recipe: dict[str, Any],
    recipe: Recipe | None,
) -> None:
    original = sources[source.patch.id]
    paths = list_data_paths(recipe) if recipe else original.paths
    sources = {**sources, run.patch.id: Sources(resolved_recipe, paths, original.key)}
    if recipe:
        write_private_files(output, sources, recipe, model, run.examples)
    elif paths or original.key:
        add_sources(output, sources)
