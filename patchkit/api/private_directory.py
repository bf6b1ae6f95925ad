"""`PATCH.private/`: what an author needs to measure a patch again, and what must not be published with it."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from patchkit.errors import InvalidInput, Refused
from patchkit.patch.store import RECIPE_FILE, get_private_directory
from patchkit.recipe.recipe import Recipe, parse_recipe
from patchkit.storage.atomic import write_file_atomically
from patchkit.storage.files import expand_user_path
from patchkit.storage.json_files import read_json, write_json

SOURCES_FILE = "sources.json"
EXAMPLES_FILE = "examples.json"
SEARCH_FILE = "search.json"
GENERATED_FILE = "generated-{}.jsonl"
CACHE_DIRECTORY = "cache"
_IGNORE_ALL = "*\n"


@dataclass(frozen=True)
class Sources:
    """A patch's resolved recipe, where its data was, and the key to its digests in hex."""

    recipe: dict[str, Any]
    paths: list[str]
    key: str | None

    @property
    def key_bytes(self) -> bytes | None:
        return bytes.fromhex(self.key) if self.key else None

    def load(self, data: str | Path | None = None) -> Recipe:
        """Join the recipe to its data, from the directory `data` or from where it was."""
        sources = self.recipe.get("data") if isinstance(self.recipe, dict) else None
        # Someone else's recipe must not choose files on this machine.
        if isinstance(sources, dict) and any(isinstance(source, str) for source in sources.values()):
            raise InvalidInput("The patch's recipe names files where it should pin its data by digest.")
        search = [Path(path) for path in ([data] if data else []) + self.paths]
        return parse_recipe(
            self.recipe, Path(), where="The patch's recipe", search=search, key=self.key_bytes, requires_method=False
        )


def open_private_directory(patch: Path) -> Path:
    return _create_private_directory(get_private_directory(patch))


def require_outside(directory: Path, model: Path) -> None:
    """`apply` copies a model's other files with it, and so would copy what is private."""
    if directory.resolve().is_relative_to(model.resolve()):
        raise Refused(f"{directory} would be inside {model}, and would be copied with it. Choose a path outside it.")


def resolve_data_directory(data: str | Path | None) -> Path | None:
    if data is not None and not expand_user_path(data).exists():
        raise InvalidInput(f"--data must be the directory that holds the data files, and there is no directory {data}.")
    return None if data is None else expand_user_path(data)


def choose_private_directory(named: str | Path | None, target: Path | None, *, beside: bool) -> Path | None:
    """Return the directory for an evaluation's private files: `named`, or else one `beside` the target."""
    if named is None:
        if target is None or not beside:
            return None
        directory = get_private_directory(target)
        return (
            _create_private_directory(directory)
            if os.access(directory if directory.exists() else directory.parent, os.W_OK)
            else None
        )
    directory = expand_user_path(named)
    if target:
        require_outside(directory, target)
    marker = directory / ".gitignore"
    if directory.is_dir() and any(directory.iterdir()) and not (marker.is_file() and marker.read_text() == _IGNORE_ALL):
        raise Refused(f"{directory} holds other files. Give --private a new directory, or one that patchkit made.")
    return _create_private_directory(directory)


def _create_private_directory(directory: Path) -> Path:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    (directory / ".gitignore").write_text(_IGNORE_ALL)
    return directory


def read_sources(patch: Path, patch_id: str | None = None) -> dict[str, Sources]:
    """By patch id, the sources stored beside a patch. With `patch_id`, its public recipe takes precedence."""
    path = get_private_directory(patch) / SOURCES_FILE
    try:
        sources = {name: Sources(**entry) for name, entry in read_json(path).items()} if path.exists() else {}
    except (AttributeError, TypeError):
        raise InvalidInput(f"{path} is damaged. Restore it, or remove it and give the data with --data.") from None
    if patch_id and (patch / RECIPE_FILE).exists():
        stored = sources.get(patch_id, Sources({}, [], None))
        # Generated data is found in the private directory, even if that has been moved with its patch.
        generated_paths = sorted(str(file.absolute()) for file in path.parent.glob(GENERATED_FILE.format("*")))
        paths = list(dict.fromkeys([*stored.paths, *generated_paths]))
        sources[patch_id] = Sources(read_json(patch / RECIPE_FILE), paths, stored.key)
    return sources


def add_sources(patch: Path, sources: Mapping[str, Sources]) -> None:
    """Add `sources` to those stored. Entries for earlier patches with this name remain, since they hold keys."""
    entries = {patch_id: asdict(entry) for patch_id, entry in (read_sources(patch) | dict(sources)).items()}
    with write_file_atomically(open_private_directory(patch) / SOURCES_FILE) as temporary_path:
        write_json(temporary_path, entries)
