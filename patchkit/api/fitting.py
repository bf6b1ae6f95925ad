"""From a recipe to a patch, on a loaded base."""

from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from patchkit.checkpoint.patch_builder import build_patch
from patchkit.methods.base import FitResult, Method, RunContext
from patchkit.methods.response import fit_response
from patchkit.patch.manifest import Patch
from patchkit.progress import time_stage
from patchkit.recipe.recipe import Recipe
from patchkit.recipe.registry import load_method_spec
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import LanguageModel
from patchkit.targets.base import Target
from patchkit.targets.concept import ConceptTarget


def fit_patch(
    lm: LanguageModel, recipe: Recipe, target: Target, earlier: Patch | None, progress_path: Path
) -> tuple[Patch, FitResult]:
    """Fit on top of any earlier patch, and return one cumulative patch on the original base."""
    method: Method = resolve_name(load_method_spec(recipe.method).implementation)
    inherited = earlier.edits if earlier else ()
    with time_stage("fitting"):
        with apply_edits_temporarily(lm.model, inherited, lm.checkpoint.base):
            fit = lm.memory.retry_on_out_of_memory(
                lambda: method(lm, target.get_training_data(), recipe.settings, RunContext(recipe.seed, progress_path))
            )
        response_data = target.get_response_data() if isinstance(target, ConceptTarget) else None
        if response_data:
            with apply_edits_temporarily(lm.model, [*inherited, *fit.edits], lm.checkpoint.base):
                response_edits = lm.memory.retry_on_out_of_memory(lambda: fit_response(lm, response_data))
            fit = replace(fit, edits=[*fit.edits, *response_edits])
        return build_patch(lm.checkpoint, recipe.name, [*inherited, *fit.edits], [earlier] if earlier else []), fit
