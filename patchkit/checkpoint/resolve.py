"""Resolving a directory, or a Hub id with an optional @revision, to local files."""

import re
from contextlib import AbstractContextManager
from pathlib import Path

from patchkit.checkpoint import mlx_import
from patchkit.checkpoint.file_layout import CONFIG_FILE, WEIGHT_PATTERNS, WEIGHTS_FILE, read_weight_map
from patchkit.checkpoint.reader import Checkpoint, create_missing_weights_error, read_config
from patchkit.checkpoint.unsupported import GGUF_SUFFIX, create_gguf_error, is_gguf_file
from patchkit.errors import InvalidInput
from patchkit.patch import adapter
from patchkit.patch.manifest import Base, Patch
from patchkit.patch.store import MANIFEST_FILE, read_manifest, read_patch
from patchkit.progress import log
from patchkit.storage.files import expand_user_path

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?", re.ASCII)


def resolve_model(ref: str | Path) -> Checkpoint:
    """Open a model, downloading its safetensors weights and side files if it is on the Hub."""
    return Checkpoint(resolve_directory(ref))


def resolve_base(base: Base, ref: str | Path | None = None) -> Checkpoint:
    """Open the given model, or else the one that a patch pins. Its weights are not compared here."""
    if ref is not None:
        return resolve_model(ref)
    if base.repository is None:
        raise InvalidInput("The patch was made from a local model, so it pins none to download. Give --base.")
    # Never a directory that happens to have the repository's name.
    return Checkpoint(_download_snapshot(base.repository, base.commit))


def resolve_patch(ref: str | Path) -> Path:
    """Return the directory of a patch."""
    return resolve_directory(ref)


def load(ref: str | Path) -> Patch:
    """Read a patch from a directory or the Hub, and check all of it that can be checked without its base."""
    return read_patch(resolve_patch(ref))


def resolve_directory(ref: str | Path) -> Path:
    """Return the directory of a model, patch or adapter. A local one takes precedence over an equal Hub id."""
    path = expand_user_path(ref)
    if ref and path.is_dir():
        return path
    if path.is_file() and is_gguf_file(path):
        raise create_gguf_error(ref)
    if path.is_file():
        raise InvalidInput(f"{ref} is a file. Give the directory that holds it.")
    match = _HUB_ID.fullmatch(ref) if isinstance(ref, str) else None
    if match is None:
        raise InvalidInput(f"There is no directory {ref}.")
    return _download_snapshot(match[1], match[2])


def _download_snapshot(repository: str, revision: str | None) -> Path:
    """Download the side files first, because they name the weight files and show whether those are supported."""
    from huggingface_hub import errors, hf_hub_download

    with translate_download_errors(f"{repository}@{revision}" if revision else repository):
        directory = _download_side_files(repository, revision)
        if (directory / CONFIG_FILE).exists():
            read_config(directory)
            weights = sorted(set((read_weight_map(directory) or {"": WEIGHTS_FILE}).values()))
        elif (directory / MANIFEST_FILE).exists():
            weights = [read_manifest(directory)["weights"]["file"]]
        elif (directory / adapter.CONFIG_FILE).exists():
            weights = [mlx_import.WEIGHTS_FILE if mlx_import.is_mlx_adapter(directory) else adapter.WEIGHTS_FILE]
        else:
            _reject_gguf_repository(repository, directory.name)
            raise InvalidInput(f"{repository} holds neither a transformers model, a patch nor a PEFT adapter.")
        for name in weights:
            try:
                hf_hub_download(repository, name, revision=directory.name)
            except errors.RemoteEntryNotFoundError:
                _reject_gguf_repository(repository, directory.name)
                if name == WEIGHTS_FILE:
                    raise create_missing_weights_error(repository) from None
                raise InvalidInput(f"{repository} has no {name}, and patchkit reads only safetensors.") from None
    return directory


def _reject_gguf_repository(repository: str, commit: str) -> None:
    """Raise if `repository` lists a GGUF file. Those are never downloaded, so its snapshot does not show them."""
    from huggingface_hub import list_repo_files

    if any(name.lower().endswith(GGUF_SUFFIX) for name in list_repo_files(repository, revision=commit)):
        raise create_gguf_error(repository) from None


def _download_side_files(repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import tqdm

    class DisabledProgressBar(tqdm):
        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    try:
        return Path(
            snapshot_download(
                repository, revision=revision, ignore_patterns=list(WEIGHT_PATTERNS), tqdm_class=DisabledProgressBar
            )
        )
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        # Another program may have cached only the files that it needed.
        for name in (CONFIG_FILE, MANIFEST_FILE, adapter.CONFIG_FILE):
            cached_path = try_to_load_from_cache(repository, name, revision=revision)
            if isinstance(cached_path, str):
                log.warning("The Hub cannot be reached, and the cached %s lacks some of its files.", repository)
                return Path(cached_path).parent
        raise


def translate_download_errors(name: str) -> AbstractContextManager[None]:
    """Call `translate_hub_errors`, whose module is imported late because importing the Hub client is slow."""
    from patchkit.storage.hub_client import translate_hub_errors

    return translate_hub_errors(f"download {name}")
