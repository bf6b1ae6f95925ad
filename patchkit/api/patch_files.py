"""The recipe fields and private files that both a computed and a rebased patch have."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from patchkit.api.private_directory import EXAMPLES_FILE, SEARCH_FILE, Sources, add_sources, open_private_directory
from patchkit.checkpoint.fingerprint import compute_fingerprint
from patchkit.checkpoint.reader import Checkpoint
from patchkit.patch.manifest import Patch
from patchkit.patch.store import RECIPE_FILE
from patchkit.provenance.claims import Claims
from patchkit.provenance.privacy import holds_private_patch, is_private_patch
from patchkit.recipe.recipe import Recipe
from patchkit.storage.json_files import write_json


def build_base_fields(base: Checkpoint, patch: Patch, included: Claims | None) -> dict[str, Any]:
    """Return the resolved recipe's fields on `base`, and on the patch whose edits `patch` includes."""
    return {
        "includes_private": (included is not None and is_private_patch(included))
        or holds_private_patch(base.directory),
        "base_fingerprint": compute_fingerprint(base, patch.results),
    }


def list_data_paths(recipe: Recipe) -> list[str]:
    return [str(path) for path in recipe.paths.values()]


def list_restricting_paths(recipe: Recipe) -> list[Path]:
    """Return the files whose permissions limit the patch's. With its base, a private patch reveals the forget data."""
    return [recipe.paths["forget"]] if recipe.is_private else []


def write_private_files(
    output: Path,
    sources: Mapping[str, Sources],
    recipe: Recipe,
    base: Checkpoint,
    examples: Mapping[str, Any],
    *,
    after: Path | None = None,
    reports: Mapping[str, str] | None = None,
) -> None:
    """Write the private directory of the patch at `output`. `after` is the patch that `recipe` builds on."""
    add_sources(output, sources)
    directory = open_private_directory(output)
    model = base.hub_reference or str(base.directory.absolute())
    write_json(directory / RECIPE_FILE, recipe.to_editable(model=model, after=str(after) if after else None))
    write_json(directory / EXAMPLES_FILE, examples)
    (directory / SEARCH_FILE).unlink(missing_ok=True)  # It may belong to an earlier patch at this path.
    for name, report in (reports or {}).items():
        (directory / name).write_text(report, "utf-8")
