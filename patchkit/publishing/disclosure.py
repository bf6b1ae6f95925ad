"""Refuses to upload a private patch, or a model that contains one, to a public repository."""

from pathlib import Path

from huggingface_hub import constants, errors, try_to_load_from_cache
from huggingface_hub.utils import httpx

from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import RECORD_FILE
from patchkit.errors import Refused
from patchkit.patch.manifest import Base
from patchkit.provenance.privacy import declares_included_privacy, holds_private_patch, is_private_patch
from patchkit.publishing.repository import Repository
from patchkit.publishing.staging import PublicationSource
from patchkit.storage.hub_client import TIMEOUT_SECONDS, translate_hub_errors


def reveals_records(
    source: PublicationSource, base: Checkpoint | None, download_directory: Path, *, public: bool
) -> bool:
    """Return whether the patch or its base is private. Without `base`, a `public` upload reads the pinned one."""
    if is_private_patch(source.claims):
        return True
    if base:
        return holds_private_patch(base.directory)
    if not public or declares_included_privacy(source.claims):
        return False
    record_path = _fetch_record(source.patch.base, download_directory)
    return record_path is not None and holds_private_patch(record_path.parent)


def _fetch_record(base: Base, download_directory: Path) -> Path | None:
    if base.repository is None:
        return None
    if constants.HF_HUB_OFFLINE:
        cached_path = try_to_load_from_cache(base.repository, RECORD_FILE, revision=base.commit)
        return Path(cached_path) if isinstance(cached_path, str) else None
    with translate_hub_errors(f"read {RECORD_FILE} of {base.repository}"):
        repository = Repository(base.repository, download_directory)
        revision = repository.fetch_revision(base.commit)
        return repository.download_file(revision, RECORD_FILE) if revision else None


def require_private_destination(remote: Repository, *, public: bool, dry_run: bool) -> None:
    """Raise if `remote` is public, or does not exist and would be created with `public`. This only reads."""
    if dry_run:
        # A dry run needs no connection. If the Hub does not report the visibility, `public` decides.
        try:
            is_private = remote.api.model_info(remote.name, timeout=TIMEOUT_SECONDS).private
        except (httpx.HTTPError, errors.OfflineModeIsEnabled):
            is_private = not public
    else:
        with translate_hub_errors(f"publish to {remote.name}"):
            revision = remote.fetch_revision()
        is_private = revision.private if revision else not public
    if not is_private:
        raise build_disclosure_error(remote.name)


def build_disclosure_error(repository: str) -> Refused:
    return Refused(
        f"{repository} is or would be public, and the patch or its base erases private records, or includes a patch "
        "that may. Base plus patch reveals the erased records: anyone with the base can recover them from the patch "
        "or the merged model. Publish to a private repository, or give --public --disclose-records to disclose them."
    )
