"""Reading and writing the files that define a patch: its manifest and weights."""

from pathlib import Path
from typing import Any

from patchkit.errors import InvalidInput
from patchkit.patch import adapter, tensorfile
from patchkit.patch.manifest import Patch, parse_manifest
from patchkit.patch.schema import require_valid
from patchkit.storage.digests import digest_chunks
from patchkit.storage.json_files import read_json, write_json

MANIFEST_FILE = "patch.json"
RECIPE_FILE = "recipe.json"
EVALUATION_FILE = "evaluation.json"


def get_private_directory(directory: Path) -> Path:
    """Return the sibling directory of a patch that holds the files which must not be distributed with it."""
    directory = directory.resolve()
    return directory.with_name(f"{directory.name}.private")


def read_manifest(directory: Path) -> dict[str, Any]:
    """Read `patch.json` and check it against its schema."""
    if not (directory / MANIFEST_FILE).is_file():
        hint = (
            " To make one from this adapter, use `patchkit import`."
            if (directory / adapter.CONFIG_FILE).exists()
            else ""
        )
        raise InvalidInput(f"{directory} is not a patch: it has no {MANIFEST_FILE}.{hint}")
    manifest = read_json(directory / MANIFEST_FILE)
    require_valid(manifest, "patch", str(directory / MANIFEST_FILE))
    return manifest


def read_patch(directory: Path) -> Patch:
    """Read a patch and check all of it that can be checked without its base."""
    manifest = read_manifest(directory)
    path = directory / manifest["weights"]["file"]
    data, arrays = tensorfile.map_file(path)
    if digest_chunks(tensorfile.split_chunks([data])) != manifest["weights"]["digest"]:
        raise InvalidInput(f"{path} does not match its digest in {MANIFEST_FILE}. Download or copy it again.")
    patch = parse_manifest(manifest, arrays, (data,))
    if patch.is_adapter and read_json(directory / adapter.CONFIG_FILE) != _build_adapter_config(patch):
        raise InvalidInput(f"{directory / adapter.CONFIG_FILE} does not match {MANIFEST_FILE}. It has been altered.")
    return patch


def write_patch(patch: Patch, directory: Path) -> None:
    """Write the manifest and weights into `directory`, which usually comes from `create_directory_atomically`."""
    with (directory / patch.manifest["weights"]["file"]).open("xb") as file:
        file.writelines(tensorfile.split_chunks(patch.weights))
    if patch.is_adapter:
        write_json(directory / adapter.CONFIG_FILE, _build_adapter_config(patch))
    write_json(directory / MANIFEST_FILE, patch.manifest)


def _build_adapter_config(patch: Patch) -> dict[str, Any]:
    assert adapter.is_portable(patch.edits)
    return adapter.build_adapter_config(patch.edits, patch.base.repository, patch.base.commit)
