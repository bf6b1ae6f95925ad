"""File modes that keep an output from being more readable than its inputs."""

import stat
from collections.abc import Sequence
from pathlib import Path

_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def get_mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def restrict_to_owner(path: Path) -> None:
    path.chmod(get_mode(path) & ~_GROUP_AND_OTHERS)


def compute_denied_bits(output: Path, sources: Sequence[Path]) -> int:
    """Return the group and other mode bits that would give `output` to a user who cannot read all of `sources`.

    A source's ancestor directories count too, except for those that also contain `output`.
    """
    output_group = output.stat().st_gid
    output_ancestors = set(output.resolve().parents)
    denied_bits = 0
    for source in map(Path.resolve, sources):
        if source.is_dir() == output.is_dir():
            denied_bits |= ~get_mode(source) & _GROUP_AND_OTHERS
        for path in (source, *set(source.parents) - output_ancestors):
            status = path.stat()
            granted_bits = status.st_mode & (0o111 if path.is_dir() else 0o444)
            if not granted_bits & stat.S_IRWXG:
                return _GROUP_AND_OTHERS
            if not granted_bits & stat.S_IRWXO:
                denied_bits |= stat.S_IRWXO if status.st_gid == output_group else _GROUP_AND_OTHERS
    return denied_bits


def restrict_to_sources(output: Path, sources: Sequence[Path]) -> None:
    denied_bits = compute_denied_bits(output, sources)
    if get_mode(output) & denied_bits:
        output.chmod(get_mode(output) & ~denied_bits)


def restrict_contents(directory: Path, sources: Sequence[Path]) -> None:
    """Restrict each entry under `directory` by all `sources`, and by the same relative path in a source directory."""
    for path in directory.rglob("*"):
        originals = (source / path.relative_to(directory) for source in sources)
        restrict_to_sources(path, [*sources, *filter(Path.exists, originals)])
