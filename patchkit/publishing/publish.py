"""Publishes a patch, or the patched model, in one commit."""

import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import errors, get_token
from huggingface_hub.utils import validate_repo_id

from patchkit.checkpoint.apply import list_patch_paths
from patchkit.checkpoint.resolve import resolve_base
from patchkit.checkpoint.verify import require_base
from patchkit.errors import InvalidInput, Refused
from patchkit.provenance.signing import read_private_key
from patchkit.provenance.statement import PROVENANCE_FILE, compute_sha256, read_statement
from patchkit.publishing import notices, staging
from patchkit.publishing.disclosure import require_private_destination, reveals_records
from patchkit.publishing.merging import write_merged_model
from patchkit.publishing.publication import Publication
from patchkit.publishing.repository import Repository
from patchkit.publishing.upload import review_history, upload_files
from patchkit.storage.atomic import create_directory_atomically, require_new
from patchkit.storage.hub_client import translate_hub_errors

_TAG = re.compile(r"(?!main$|.*\.\.|.*\.(lock)?$)\w[\w.-]*", re.ASCII)


def publish(
    patch: str | Path,
    repository: str,
    *,
    merged: bool = False,
    base: str | Path | None = None,
    public: bool = False,
    disclose_records: bool = False,
    sign: str | Path | None = None,
    unvalidated: bool = False,
    tag: str | None = None,
    pull_request: bool = False,
    replace: bool = False,
    squash: bool = False,
    license_file: str | Path | None = None,
    templates: str | Path | None = None,
    output: str | Path | None = None,
    dry_run: bool = False,
) -> Publication:
    """Push a patch, or with `merged` the patched model, to `repository`. The options are those of the command."""
    _validate_options(repository, tag, merged=merged, squash=squash, pull_request=pull_request)
    license_file, templates, output = (Path(path) if path else None for path in (license_file, templates, output))
    if output:
        require_new(output)
    if not (dry_run or get_token()):
        raise Refused("Publishing needs an access token with write permission. Run `hf auth login`, or set HF_TOKEN.")
    key = read_private_key(sign) if sign else None
    source = staging.read_publication_source(patch)
    if source.claims.verdict != "passed" and not unvalidated:
        raise Refused(f"The patch has not passed: its verdict is {source.claims.verdict}. --unvalidated allows that.")

    with TemporaryDirectory(prefix="patchkit-") as temporary_directory:
        staging_directory = Path(temporary_directory)
        download_directory = staging_directory / "downloads"
        expected_base = source.patch.base
        model = resolve_base(expected_base, base) if merged or base is not None else None
        remote = Repository(repository, download_directory)
        private_only = not disclose_records and reveals_records(source, model, download_directory, public=public)
        if private_only:
            require_private_destination(remote, public=public, dry_run=dry_run)
        if model and not merged:  # Merging verifies the base while reading it.
            require_base(model, expected_base)
        documents = notices.fetch_base_documents(expected_base, model.directory if model else None, download_directory)
        base_license = notices.read_license(expected_base, documents)
        notices.require_name_prefix(repository, base_license)

        files = source.files
        modified_files = [source.patch.manifest["weights"]["file"]]
        if merged and model:
            files, modified_files = write_merged_model(source, model, staging_directory / "model", key)
        files |= notices.collect_legal_files(
            base_license, documents | files, license_file, modified_files, staging_directory, public=public
        )
        files = staging.add_generated_files(
            files,
            staging_directory,
            source,
            repository=repository,
            merged=merged,
            base_license=base_license,
            templates=templates,
            key=key,
        )
        message = f"Publish {'a model with patch' if merged else 'patch'} {source.patch.id[:19]}"
        result = Publication(repository, source.patch.id, message, _describe_files(files), not public, tag, dry_run)
        if output:
            sources = list_patch_paths(source.target.directory)
            if merged and model:
                sources.append(model.directory)
            _copy_files(files, output, sources)
        if dry_run:
            return result
        with translate_hub_errors(f"publish to {repository}"):
            result = upload_files(
                remote, files, result, pull_request=pull_request, overwrite=replace, private_only=private_only
            )
            if merged and not pull_request:
                result = review_history(remote, result, squash=squash)
            if tag:
                remote.create_tag(tag, str(result.commit), files)
        return result


def _validate_options(repository: str, tag: str | None, *, merged: bool, squash: bool, pull_request: bool) -> None:
    try:
        validate_repo_id(repository)
        _owner, _name = repository.split("/")
    except (errors.HFValidationError, ValueError):
        raise InvalidInput(f"{repository} is not a repository name. Write it as OWNER/NAME.") from None
    if tag is not None and not _TAG.fullmatch(tag):
        raise InvalidInput(f"--tag {tag!r} is not a valid tag. Use letters, digits, dots and dashes, as in v1.0.")
    if pull_request and (tag or squash):
        raise InvalidInput("--tag and --squash act on the main branch, so they cannot be combined with --pull-request.")
    if squash and not merged:
        raise InvalidInput("--squash removes earlier weights from a model's history, so it needs --merged.")


def _describe_files(files: dict[str, Path]) -> dict[str, dict[str, Any]]:
    digests = read_statement(files[PROVENANCE_FILE]).files
    return {
        name: {"size": path.stat().st_size, "sha256": digests.get(name) or compute_sha256(path)}
        for name, path in files.items()
    }


def _copy_files(files: dict[str, Path], output: Path, sources: list[Path]) -> None:
    with create_directory_atomically(output, sources=sources) as output_directory:
        for name, path in files.items():
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, output_directory / name)
