"""Finds weights in the files that an audit does not compare with a digest, including a clone's git objects."""

import filecmp
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from patchkit.checkpoint.file_content import (
    MAX_INSPECTED_BYTES,
    is_allowed_binary,
    is_container,
    is_text,
    may_hold_weights,
)
from patchkit.provenance.target import AuditTarget
from patchkit.storage.files import read_bytes

_OBJECT_DIRECTORY = ".git/objects"
_LOOSE_OBJECT = re.compile(r"\.git/objects/[0-9a-f]{2}/[0-9a-f]{38}")
_PACK = re.compile(r"\.git/objects/pack/[^/]+\.pack")
# The index, and the pack index, reverse index, bitmap, multi-pack index, modification times and commit graph.
_GIT_INDEX_SIGNATURES = (b"DIRC", b"\xfftOc", b"RIDX", b"BITM", b"MIDX", b"MTME", b"CGPH")


def describe_weight_files(names: Iterable[str]) -> list[str]:
    return [f"{name} may hold other weights" for name in sorted(names)]


def find_weights_in_patch(target: AuditTarget, weights_file: str) -> list[str]:
    """Return the files of a patch, other than its own `weights_file`, that may contain weights."""
    names = filter(target.has_file, target.names - {weights_file})
    return [name for name in names if may_hold_weights(target.directory / name, name)]


def find_weights_in_metadata(target: AuditTarget) -> Iterator[str]:
    """Yield the entries of git and the Hub client that may contain weights, except git's copies of audited files."""
    audited_paths = [target.directory / name for name in target.names if target.has_file(name)]
    has_git_objects = False
    for name in target.metadata_names:
        path = target.directory / name
        if _is_git_object_file(path, name):
            has_git_objects = True
        elif (
            may_hold_weights(path, name)
            and not _is_git_index(path, name)
            and not _is_lfs_copy(path, name, audited_paths)
        ):
            yield name
    if has_git_objects and _may_git_objects_hold_weights(target.directory / _OBJECT_DIRECTORY, audited_paths):
        yield _OBJECT_DIRECTORY


def _is_git_object_file(path: Path, name: str) -> bool:
    """Return whether git reads this file when it lists all objects. It ignores a pack that has no index."""
    is_indexed_pack = _PACK.fullmatch(name) is not None and path.with_suffix(".idx").is_file()
    return path.is_file() and (is_indexed_pack or _LOOSE_OBJECT.fullmatch(name) is not None)


def _is_git_index(path: Path, name: str) -> bool:
    if not name.startswith(".git/") or not path.is_file() or path.stat().st_size > MAX_INSPECTED_BYTES:
        return False
    content = read_bytes(path, MAX_INSPECTED_BYTES)
    return content.startswith(_GIT_INDEX_SIGNATURES) and not is_container(content)


def _is_lfs_copy(path: Path, name: str, originals: Iterable[Path]) -> bool:
    if not name.startswith(".git/lfs/") or not path.is_file():
        return False
    return any(filecmp.cmp(path, original, shallow=False) for original in originals)


def _may_git_objects_hold_weights(object_directory: Path, audited_paths: list[Path]) -> bool:
    """Objects that cannot be read, because they are damaged or git is not installed, may contain weights."""
    try:
        for content in _read_git_blobs(object_directory):
            same_size_paths = (path for path in audited_paths if path.stat().st_size == len(content))
            is_audited = any(path.read_bytes() == content for path in same_size_paths)
            if not (is_audited or is_text(content) or is_allowed_binary(content)):
                return True
    except (OSError, ValueError, subprocess.CalledProcessError):
        return True
    return False


def _read_git_blobs(object_directory: Path) -> Iterator[bytes]:
    """Read every blob through an empty repository, so that git uses none of the audited clone's configuration."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    with TemporaryDirectory(prefix="patchkit-") as git_directory:

        def run_git(*arguments: str) -> bytes:
            command = ["git", f"--git-dir={git_directory}", *arguments]
            result = subprocess.run(command, env=environment, capture_output=True, check=True)
            if b"error:" in result.stderr:  # git skips a damaged pack or object, and exits with status 0.
                raise ValueError(result.stderr)
            return result.stdout

        environment["LC_ALL"] = "C"
        run_git("init", "--bare", "--quiet")
        environment["GIT_OBJECT_DIRECTORY"] = str(object_directory.resolve())
        for line in run_git("cat-file", "--batch-all-objects", "--batch-check").decode().splitlines():
            object_id, object_type, size = line.split()
            if int(size) > MAX_INSPECTED_BYTES:
                raise ValueError(f"The git object {object_id} has {size} bytes.")
            if object_type == "blob":
                yield run_git("cat-file", "blob", object_id)
