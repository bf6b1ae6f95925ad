"""Commits staged files to a repository, without overwriting or exposing its existing content."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from patchkit.errors import InvalidInput, Refused, format_truncated_list
from patchkit.progress import log
from patchkit.provenance.statement import (
    ATTESTATION_FILES,
    CARD_FILE,
    PROVENANCE_FILE,
    SIGNATURE_FILE,
    compute_sha256,
    read_statement,
)
from patchkit.provenance.target import ATTRIBUTES_FILE
from patchkit.publishing.disclosure import build_disclosure_error
from patchkit.publishing.publication import Publication
from patchkit.publishing.repository import Repository, Revision


def upload_files(
    remote: Repository,
    files: dict[str, Path],
    plan: Publication,
    *,
    pull_request: bool,
    overwrite: bool,
    private_only: bool,
) -> Publication:
    """Commit `files`. With `private_only`, the visibility is checked again: it can change while files are staged."""
    parent = remote.fetch_revision() or remote.create(private=plan.private or private_only)
    if private_only and not parent.private:
        raise build_disclosure_error(remote.name)
    if plan.private and parent.private is False:
        raise Refused(f"{remote.name} is public. Give --public to publish there.")
    if parent.private and not plan.private:
        log.warning("%s stays private. Making it public, in its settings, also exposes its history.", remote.name)
    if plan.tag:
        remote.check_tag(plan.tag, files)
    foreign_files = [] if overwrite else _list_foreign_files(remote, parent)
    if foreign_files:
        raise Refused(
            f"{remote.name} holds files that patchkit did not publish: {format_truncated_list(foreign_files)}. "
            "--replace deletes or overwrites them."
        )

    removed_files = set(parent.files - files.keys() - {ATTRIBUTES_FILE})
    if removed_files & ATTESTATION_FILES and remote.has_publication(parent, files):
        removed_files -= ATTESTATION_FILES  # They sign the same statement.
    elif SIGNATURE_FILE in removed_files:
        log.warning("The earlier version was signed, and this one is not. Sign it with --sign.")
    commit, url = remote.commit_files(parent, files, sorted(removed_files), plan.message, pull_request=pull_request)
    return replace(
        plan,
        commit=commit,
        changed=commit != parent.commit,
        pull_request=url,
        removed=sorted(removed_files),
        private=plan.private if parent.private is None else parent.private,
    )


def _list_foreign_files(remote: Repository, revision: Revision) -> list[str]:
    """Return the files that the published provenance does not list, and the card if it was edited on the Hub."""
    managed_files = {ATTRIBUTES_FILE}
    statement_path = remote.download_file(revision, PROVENANCE_FILE)
    if statement_path:
        with suppress(InvalidInput):
            digests = read_statement(statement_path).files
            managed_files |= {*digests, *ATTESTATION_FILES}
            card_path = remote.download_file(revision, CARD_FILE)
            if card_path and compute_sha256(card_path) != digests.get(CARD_FILE):
                managed_files.discard(CARD_FILE)
    return sorted(revision.files - managed_files)


def review_history(remote: Repository, result: Publication, *, squash: bool) -> Publication:
    """List the revisions with other weights than `result.commit`. With `squash`, remove the main branch's."""
    commits, references = remote.find_other_weights(str(result.commit))
    if squash and commits:
        commit = remote.squash_history(str(result.commit), result.message)
        return replace(result, commit=commit, squashed=True, earlier=references)
    return replace(result, earlier=commits + references)
