"""Whether a patch, or a model that contains patches, reveals private records to someone who has the base."""

from pathlib import Path

from patchkit.checkpoint.record import AppliedPatchRecord, read_record
from patchkit.errors import InvalidInput
from patchkit.patch.store import RECIPE_FILE
from patchkit.provenance.claims import Claims
from patchkit.recipe.target_kinds import is_private_recipe


def is_private_patch(claims: Claims) -> bool:
    """Return whether the patch erases a private target, or includes earlier patches whose targets are unknown."""
    recipe = claims.recipe
    if recipe and is_private_recipe(recipe):
        return True
    return bool(claims.manifest["includes"]) and not declares_included_privacy(claims)


def declares_included_privacy(claims: Claims) -> bool:
    """Return whether the recipe states the privacy of the included patches, and of those that the base holds."""
    return claims.recipe is not None and "includes_private" in claims.recipe


def holds_private_patch(model_directory: Path) -> bool:
    """Return whether any step in the model's `applied_patches.json` applied a private patch."""
    return any(_is_private_entry(entry) for step in read_record(model_directory) for entry in step.patches)


def _is_private_entry(entry: AppliedPatchRecord) -> bool:
    try:
        claims = Claims(entry.manifest, entry.parse_document(RECIPE_FILE))
    except InvalidInput:
        return True  # An invalid recipe does not show that the target is public.
    return is_private_patch(claims)
