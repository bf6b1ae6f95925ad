"""Propagates a base's licence: its identifier, its text, a Notice file and the naming requirement."""

import re
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import repocard
from yaml import YAMLError

from patchkit.checkpoint.file_content import may_hold_weights
from patchkit.errors import InvalidInput, Refused, format_truncated_list
from patchkit.patch.manifest import Base
from patchkit.progress import log
from patchkit.provenance.statement import CARD_FILE, LEGAL_FILE
from patchkit.publishing.repository import Repository
from patchkit.reporting.licenses import TERMS_BY_LICENSE, License
from patchkit.storage.hub_client import translate_hub_errors

_NOTICE_FILE = re.compile(r"notice(\.txt|\.md)?", re.IGNORECASE)
_LICENSE_FILE = re.compile(r"licen[cs]e|copying|terms", re.IGNORECASE)


def fetch_base_documents(base: Base, base_directory: Path | None, download_directory: Path) -> dict[str, Path]:
    """Return the base's card and legal files: from `base_directory`, or from the Hub if its licence needs them."""
    if base_directory:
        return {path.name: path for path in base_directory.iterdir() if _is_document(path.name) and path.is_file()}
    if not (base.repository and base.license in {*TERMS_BY_LICENSE, "other"}):
        return {}
    with translate_hub_errors(f"read the licence of {base.repository}"):
        repository = Repository(base.repository, download_directory)
        revision = repository.fetch_revision(base.commit)
        if revision is None:
            raise Refused(f"Cannot read the licence of {base.repository}: it is not on the Hub. Give --base.")
        paths = {name: repository.download_file(revision, name) for name in filter(_is_document, revision.files)}
        return {name: path for name, path in paths.items() if path}


def _is_document(name: str) -> bool:
    return name == CARD_FILE or LEGAL_FILE.fullmatch(name) is not None


def read_license(base: Base, documents: dict[str, Path]) -> License:
    """For the Hub's identifier "other", the base's card gives the licence's name and URL."""
    if base.license != "other" or CARD_FILE not in documents:
        return License(base.license)
    try:
        metadata = repocard.metadata_load(documents[CARD_FILE]) or {}
    except (YAMLError, ValueError):
        raise InvalidInput(f"The base's {CARD_FILE} has unreadable metadata, so its licence is unknown.") from None
    strings = {key: value for key, value in metadata.items() if isinstance(value, str)}
    return License(base.license, strings.get("license_name"), strings.get("license_link"))


def require_name_prefix(repository: str, base_license: License) -> None:
    owner, name = repository.split("/")
    prefix = base_license.terms and base_license.terms.prefix
    if prefix and not name.lower().startswith(prefix.lower()):
        raise Refused(f"The base's licence requires a name that begins with {prefix}, such as {owner}/{prefix}-{name}.")


def collect_legal_files(
    base_license: License,
    documents: dict[str, Path],
    license_file: Path | None,
    modified_files: Iterable[str],
    staging_directory: Path,
    *,
    public: bool,
) -> dict[str, Path]:
    """Return the legal files to publish. `license_file` is the user's copy, and the notice names `modified_files`."""
    files = {name: path for name, path in documents.items() if LEGAL_FILE.fullmatch(name)}
    excluded = [name for name, path in files.items() if may_hold_weights(path, name)]
    if excluded:
        log.warning("Leaving out licence files that may hold weights: %s.", format_truncated_list(excluded))
        files = {name: path for name, path in files.items() if name not in excluded}
    if license_file:
        if not license_file.is_file():
            raise InvalidInput(f"--license-file {license_file} is not a file.")
        if may_hold_weights(license_file, "LICENSE"):
            raise InvalidInput(f"--license-file {license_file} is neither text nor PDF, so it may hold weights.")
        files["LICENSE"] = license_file
    terms = base_license.terms
    if not terms:
        return files
    if not any(_LICENSE_FILE.match(name) for name in files):
        problem = "The base's licence requires that a copy of it is distributed, and the base has none"
        if public:
            raise Refused(f"{problem}. Give one with --license-file.")
        log.warning("%s. Add one with --license-file before you share the repository.", problem)
    name = min(filter(_NOTICE_FILE.fullmatch, files), default="Notice")
    base_notice = files[name].read_text("utf-8", errors="replace").strip() if name in files else ""
    changes = f"These files modify the base model, to erase knowledge from it: {', '.join(sorted(modified_files))}."
    paragraphs = [text for text in (terms.notice, terms.restrictions, changes) if text not in base_notice]
    files[name] = staging_directory / name
    files[name].write_bytes("\n\n".join(filter(None, [base_notice, *paragraphs])).encode() + b"\n")
    return files
