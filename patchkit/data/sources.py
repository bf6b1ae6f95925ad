"""Finding the data that a recipe names: by path, in a Hub dataset, or by digest."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypedDict

from patchkit.checkpoint.resolve import translate_download_errors
from patchkit.data.records import digest_records, read_candidate_records, read_records
from patchkit.errors import InvalidInput
from patchkit.storage.files import expand_user_path

_DATASET_FILE = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


class PinnedData(TypedDict):
    """A recipe's reference to data by content: the records' digest and their number."""

    digest: str
    items: int


def locate_source(source: str | Path, directory: Path = Path()) -> Path:
    """Return the local file for a path relative to `directory`, or for `hf://datasets/OWNER/NAME[@REVISION]/FILE`."""
    match = _DATASET_FILE.fullmatch(str(source))
    if not match:
        return (directory / expand_user_path(source)).absolute()
    from huggingface_hub import hf_hub_download

    with translate_download_errors(str(source)):
        return Path(hf_hub_download(match[1], match[3], repo_type="dataset", revision=match[2]))


def read_source(
    source: str | PinnedData,
    kind: Any,
    directory: Path,
    search_paths: Collection[Path],
    key: bytes | None,
    *,
    subject: str | None = None,
) -> tuple[Path, list[Any]]:
    if isinstance(source, str):
        path = locate_source(source, directory)
        return path, read_records(path, kind, subject=subject)

    is_keyed = source["digest"].startswith("blake3-keyed:")
    if is_keyed and key is None:
        raise InvalidInput(
            "it is pinned by a keyed digest, whose key is only in the author's PATCH.private directory. "
            "To compute the patch again, use the recipe.json there"
        )
    directories = [path for path in search_paths if path.is_dir()]
    for path, records in chain(
        iterate_readable_files(search_paths, kind, subject), _read_candidates(directories, kind, subject)
    ):
        if digest_records(records, key=key if is_keyed else None) == source["digest"]:
            return path.absolute(), records
    raise InvalidInput(f"no file has the {source['items']} records that it pins. Give their directory with --data")


def iterate_readable_files(
    paths: Collection[Path], kind: Any, subject: str | None = None
) -> Iterator[tuple[Path, list[Any]]]:
    """Yield the records of each file in `paths`, and of each file and subdirectory of a directory in `paths`."""
    for path in paths:
        entries = sorted(path.iterdir()) if path.is_dir() else [path]
        yield from _read_candidates([entry for entry in entries if not entry.is_dir()], kind, subject)
        yield from _read_candidates(
            [entry for entry in entries if entry.is_dir() and entry.name[0] != "."], kind, subject
        )


def _read_candidates(paths: Iterable[Path], kind: Any, subject: str | None = None) -> Iterator[tuple[Path, list[Any]]]:
    for path in paths:
        try:
            yield path, read_candidate_records(path, kind, subject=subject)
        except InvalidInput:
            continue
