"""The files under audit. Unlike `resolve_directory`, fetching them succeeds even if some are invalid."""

import glob
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from patchkit.checkpoint.resolve import resolve_directory
from patchkit.errors import InvalidInput
from patchkit.provenance.statement import ATTESTATION_FILES, PROVENANCE_FILE, read_statement
from patchkit.storage.files import expand_user_path, read_bytes
from patchkit.storage.json_files import MAX_JSON_BYTES, parse_json

# The Hub adds this file to every repository, and git and `hf download` add these directories to a local copy.
ATTRIBUTES_FILE = ".gitattributes"
_METADATA_DIRECTORIES = (".git/", ".cache/huggingface/")


@dataclass(frozen=True)
class AuditTarget:
    """`names` lists every file in the directory or repository, downloaded or not, except `metadata_names`.

    `metadata_names` lists the files that the Hub, its client and git add.
    If the Hub did not list the repository, `from_cache` is set and `names` lists only the cached files.
    """

    directory: Path
    names: frozenset[str]
    metadata_names: frozenset[str]
    from_cache: bool = False

    def read_file(self, name: str) -> bytes | None:
        return read_bytes(self.directory / name, MAX_JSON_BYTES) if self.has_file(name) else None

    def read_document(self, name: str) -> Any:
        content = self.read_file(name)
        return None if content is None else parse_json(content, name)

    def has_file(self, name: str) -> bool:
        return name in self.names and (self.directory / name).is_file()


def fetch_audit_target(reference: str | Path) -> AuditTarget:
    is_remote = isinstance(reference, str) and not expand_user_path(reference).exists()
    target = _fetch_from_hub(str(reference)) if is_remote else None
    if target:
        return target
    directory = resolve_directory(reference)
    names = set()
    for parent, subdirectories, files in os.walk(directory, onerror=_raise_unreadable):
        links = [name for name in subdirectories if Path(parent, name).is_symlink()]
        names |= {Path(parent, name).relative_to(directory).as_posix() for name in (*files, *links)}
    metadata_names = frozenset(
        name for name in names if name == ATTRIBUTES_FILE or name.startswith(_METADATA_DIRECTORIES)
    )
    return AuditTarget(directory, frozenset(names - metadata_names), metadata_names, from_cache=is_remote)


def _raise_unreadable(error: OSError) -> None:
    raise InvalidInput(f"Cannot list {error.filename}: {error.strerror}.")


def _fetch_from_hub(reference: str) -> AuditTarget | None:
    """Return None if the Hub does not list the repository. `resolve_directory` then uses the cache, or raises."""
    from huggingface_hub import HfApi, errors
    from huggingface_hub.utils import httpx

    from patchkit.storage.hub_client import TIMEOUT_SECONDS, retry_with_backoff, translate_hub_errors

    api = HfApi()
    repository, _, revision = reference.partition("@")
    try:
        info = api.model_info(repository, revision=revision or None, timeout=TIMEOUT_SECONDS)
    except (httpx.HTTPError, errors.HFValidationError, errors.OfflineModeIsEnabled):
        return None
    all_names = frozenset(sibling.rfilename for sibling in info.siblings or ())
    metadata_names = all_names & {ATTRIBUTES_FILE}
    names = all_names - metadata_names

    def download_files(*file_names: str) -> Path:
        patterns = [glob.escape(name) for name in file_names]
        download = partial(api.snapshot_download, repository, revision=info.sha, allow_patterns=patterns)
        return Path(str(retry_with_backoff(download)))

    # The audit reports a statement that is missing or invalid.
    with translate_hub_errors(f"download {reference}"), suppress(InvalidInput):
        if PROVENANCE_FILE in names:
            statement = read_statement(download_files(PROVENANCE_FILE) / PROVENANCE_FILE)
            directory = download_files(*ATTESTATION_FILES, *metadata_names, *statement.files)
            return AuditTarget(directory, names, metadata_names)
    return AuditTarget(resolve_directory(f"{repository}@{info.sha}"), names, metadata_names)
