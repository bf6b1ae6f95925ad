"""Creating files and directories that appear complete or not at all."""

import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from patchkit.errors import Refused
from patchkit.storage.permissions import compute_denied_bits, get_mode, restrict_contents, restrict_to_owner


def require_new(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise Refused(f"{path} already exists. Choose another name, or remove it first.")


@contextmanager
def create_directory_atomically(
    path: Path, *, sources: Sequence[Path] = (), owner_only: bool = False
) -> Iterator[Path]:
    """Yield an owner-only temporary directory that becomes `path` if the block succeeds, and is removed if it fails.

    The result has the modes that the umask gives, restricted so that it is no more readable than any of `sources`.
    With `owner_only`, the directory stays inaccessible to other users.
    """
    require_new(path)
    temporary_directory = _get_temporary_path(path)
    temporary_directory.mkdir(mode=0o700 if owner_only else 0o777, parents=True)
    try:
        final_mode = get_mode(temporary_directory) & ~compute_denied_bits(temporary_directory, sources)
        with suppress(PermissionError):  # File systems without modes, such as FAT, reject chmod.
            restrict_to_owner(temporary_directory)
        yield temporary_directory
        restrict_contents(temporary_directory, sources)
        require_new(path)
        if get_mode(temporary_directory) != final_mode:
            temporary_directory.chmod(final_mode)
        temporary_directory.rename(path)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is removed if it fails."""
    temporary_path = _get_temporary_path(path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
