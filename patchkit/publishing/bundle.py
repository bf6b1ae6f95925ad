"""Writes a patch's recipe, evaluation, card and provenance into its directory."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from patchkit import __version__
from patchkit.errors import InvalidInput
from patchkit.patch import adapter
from patchkit.patch.manifest import Patch
from patchkit.patch.store import EVALUATION_FILE, MANIFEST_FILE, RECIPE_FILE, get_private_directory
from patchkit.progress import log
from patchkit.provenance.claims import Claims, Document, read_optional_json
from patchkit.provenance.statement import (
    CARD_FILE,
    FIGURE_FILE,
    MODEL_SIGNATURE_FILE,
    PROVENANCE_FILE,
    SIGNATURE_FILE,
    Statement,
    compute_sha256,
    format_current_time,
    read_statement,
    write_statement,
)
from patchkit.reporting.card import render_card
from patchkit.storage.atomic import write_file_atomically
from patchkit.storage.json_files import write_json


def write_evidence(
    directory: Path, patch: Patch, recipe: Document | None = None, evaluation: Document | None = None
) -> None:
    """Write the recipe, evaluation, card and provenance into `directory`, which contains `patch`.

    `recipe` and `evaluation` default to the stored ones. No file is replaced until every new file is complete. The
    patch retains its id, date and release, and loses its signatures.
    """
    claims = Claims(
        patch.manifest,
        recipe or read_optional_json(directory, RECIPE_FILE),
        evaluation or read_optional_json(directory, EVALUATION_FILE),
    )
    previous = _read_previous_statement(directory)
    created = previous.created if previous else format_current_time()
    release = previous.release if previous else __version__
    # Files that publishing added, such as the licence, remain listed.
    previous_names = previous.files.keys() - {FIGURE_FILE} if previous else set()
    files = {name: directory / name for name in previous_names if (directory / name).is_file()}
    files |= {name: directory / name for name in list_patch_files(patch)}

    with ExitStack() as stack:
        # The stack unwinds in reverse order, so the statement is replaced last.
        statement_path = stack.enter_context(write_file_atomically(directory / PROVENANCE_FILE))
        for name, document in {RECIPE_FILE: claims.recipe, EVALUATION_FILE: claims.evaluation}.items():
            if document:
                files[name] = stack.enter_context(write_file_atomically(directory / name))
                write_json(files[name], document)
        for name, text in render_card(claims, created=created).items():
            files[name] = stack.enter_context(write_file_atomically(directory / name))
            files[name].write_bytes(text.encode())
        write_statement(statement_path, files, claims, created=created, merged=False, release=release)
        _back_up_edited_card(directory, previous)
        _remove_signatures(directory)
    if previous and FIGURE_FILE in previous.files and FIGURE_FILE not in files:
        (directory / FIGURE_FILE).unlink(missing_ok=True)


def list_patch_files(patch: Patch) -> list[str]:
    """Return the names of the files that `store.write_patch` writes."""
    return [MANIFEST_FILE, patch.manifest["weights"]["file"], *([adapter.CONFIG_FILE] if patch.is_adapter else [])]


def write_texts(directory: Path, texts: Mapping[str, str]) -> dict[str, Path]:
    for name, text in texts.items():
        (directory / name).write_bytes(text.encode())
    return {name: directory / name for name in texts}


def _read_previous_statement(directory: Path) -> Statement | None:
    if not (directory / PROVENANCE_FILE).exists():
        return None
    try:
        return read_statement(directory / PROVENANCE_FILE)
    except InvalidInput as error:
        log.warning("%s Writing a new one.", error)
        return None


def _back_up_edited_card(directory: Path, previous: Statement | None) -> None:
    card_path = directory / CARD_FILE
    if not card_path.is_file():
        return
    digest = compute_sha256(card_path)
    if previous is None or digest != previous.files.get(CARD_FILE):
        backup_path = get_private_directory(directory) / f"README.edited-{digest[:8]}.md"
        backup_path.parent.mkdir(mode=0o700, exist_ok=True)
        shutil.copyfile(card_path, backup_path)
        log.warning("The card had been edited. That version is saved as %s.", backup_path)


def _remove_signatures(directory: Path) -> None:
    if (directory / SIGNATURE_FILE).exists():
        log.warning("The evidence changed, so the signature was dropped. Sign again with `patchkit publish --sign`.")
    for name in (SIGNATURE_FILE, MODEL_SIGNATURE_FILE):
        (directory / name).unlink(missing_ok=True)
