"""Reads a model repository on the Hub, and commits to it without overwriting concurrent changes."""

import mimetypes
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.hf_api import RepoFile

from patchkit.checkpoint.file_layout import WEIGHT_PATTERNS
from patchkit.checkpoint.loader_files import is_loader_file
from patchkit.errors import Refused
from patchkit.provenance.statement import ATTESTATION_FILES
from patchkit.storage.hub_client import get_http_status, retry_with_backoff


@dataclass(frozen=True)
class Revision:
    commit: str
    files: frozenset[str]
    private: bool | None


def _is_weights_file(file: RepoFile) -> bool:
    """The content is not downloaded, so any LFS file counts unless it is a tokenizer or an image."""
    if any(fnmatchcase(file.path, pattern) for pattern in WEIGHT_PATTERNS):
        return True
    media_type = mimetypes.guess_type(file.path)[0] or ""
    return file.lfs is not None and not is_loader_file(file.path) and not media_type.startswith("image/")


class Repository:
    """Downloads go to `download_directory`, so that publishing leaves nothing in the user's cache."""

    def __init__(self, name: str, download_directory: Path) -> None:
        self.name = name
        self.api = HfApi()
        self._download_directory = download_directory

    def fetch_revision(self, name: str | None = None) -> Revision | None:
        """Return the revision `name`, by default the main branch, or None if it does not exist."""
        try:
            info = retry_with_backoff(partial(self.api.model_info, self.name, revision=name))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            return None
        return Revision(str(info.sha), frozenset(sibling.rfilename for sibling in info.siblings or ()), info.private)

    def create(self, *, private: bool) -> Revision:
        retry_with_backoff(partial(self.api.create_repo, self.name, private=private, exist_ok=True))
        revision = self.fetch_revision()
        if revision is None:
            raise Refused(f"{self.name} exists, but the access token cannot read it. Use another token or name.")
        return revision

    def download_file(self, revision: Revision, name: str) -> Path | None:
        if name not in revision.files:
            return None
        download = partial(
            self.api.hf_hub_download, self.name, name, revision=revision.commit, cache_dir=self._download_directory
        )
        return Path(str(retry_with_backoff(download)))

    def has_publication(self, revision: Revision, files: Mapping[str, Path]) -> bool:
        """Return whether `revision` has the statement and signatures of `files`, and so all of them."""
        for name in files.keys() & ATTESTATION_FILES:
            path = self.download_file(revision, name)
            if path is None or path.read_bytes() != files[name].read_bytes():
                return False
        return True

    def commit_files(
        self,
        parent: Revision,
        files: Mapping[str, Path],
        removed_files: Collection[str],
        message: str,
        *,
        pull_request: bool,
    ) -> tuple[str, str | None]:
        """Make one commit on `parent`. Return the commit that contains `files`, and its pull request's URL."""
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, path) for name, path in files.items()),
            *(CommitOperationDelete(name, is_folder=False) for name in removed_files),
        ]

        def try_commit() -> tuple[str, str | None]:
            existing = self._find_pull_request(files, message) if pull_request else self._find_commit(parent, files)
            if existing:
                return existing
            try:
                info = self.api.create_commit(
                    self.name,
                    operations,
                    commit_message=message,
                    parent_commit=parent.commit,
                    create_pr=pull_request,
                    num_threads=1,  # The timeout applies to this thread's requests. Xet has its own concurrency.
                )
            except errors.HfHubHTTPError as error:
                # An attempt that timed out can complete after the next one has searched for it.
                existing = self._find_commit(parent, files) if get_http_status(error) in (409, 412) else None
                if existing:
                    return existing
                raise
            except ValueError as error:
                if isinstance(error.__cause__, errors.BadRequestError):
                    raise Refused(f"The Hub rejects the card. {' '.join(str(error).split())}") from None
                raise
            return info.oid, info.pr_url

        return retry_with_backoff(try_commit)

    def check_tag(self, tag: str, files: Mapping[str, Path]) -> bool:
        """Return whether `tag` exists. Raise if it points to other content than `files`."""
        revision = self.fetch_revision(tag)
        if revision and not self.has_publication(revision, files):
            raise Refused(f"{tag} already names another version of {self.name}. Choose another tag.")
        return revision is not None

    def create_tag(self, tag: str, commit: str, files: Mapping[str, Path]) -> None:
        if not self.check_tag(tag, files):
            retry_with_backoff(partial(self.api.create_tag, self.name, tag=tag, revision=commit, exist_ok=True))
            self.check_tag(tag, files)  # `exist_ok` suppresses a conflict.

    def find_other_weights(self, commit: str) -> tuple[list[str], list[str]]:
        """Return the main branch's commits, and the other references, that have weights which `commit` lacks."""
        current_blobs = self._list_weight_blobs(commit)
        history = retry_with_backoff(self._list_commits)
        refs = retry_with_backoff(partial(self.api.list_repo_refs, self.name, include_pull_requests=True))
        commit_by_ref = {
            ref.ref: ref.target_commit
            for ref in (*refs.branches, *refs.tags, *refs.converts, *(refs.pull_requests or ()))
            if ref.ref != "refs/heads/main"
        }
        candidates = {*history, *commit_by_ref.values()} - {commit}
        matches = {candidate for candidate in candidates if self._list_weight_blobs(candidate) - current_blobs}
        return (
            [ancestor for ancestor in history if ancestor in matches],
            [ref for ref, ref_commit in commit_by_ref.items() if ref_commit in matches],
        )

    def squash_history(self, commit: str, message: str) -> str:
        """Replace the main branch's history, whose head must be `commit`, with one commit, and return that."""

        def try_squash() -> str:
            history = self._list_commits()
            if len(history) > 1:
                if history[0] != commit:
                    raise self._build_conflict_error()
                self.api.super_squash_history(self.name, commit_message=message)
            return self._list_commits()[0]

        return retry_with_backoff(try_squash)

    def _find_commit(self, parent: Revision, files: Mapping[str, Path]) -> tuple[str, None] | None:
        """Return the commit of an earlier attempt, if there is one. Any other commit after `parent` is a conflict."""
        head = self.fetch_revision()
        if head and head.commit == parent.commit:
            return None
        if head and self.has_publication(head, files) and not self.has_publication(parent, files):
            return head.commit, None
        raise self._build_conflict_error()

    def _find_pull_request(self, files: Mapping[str, Path], title: str) -> tuple[str, str] | None:
        """Return the commit and URL of an open pull request for `files`, if there is one."""
        discussions = self.api.get_repo_discussions(self.name, discussion_type="pull_request", discussion_status="open")
        for discussion in discussions:
            head = self.fetch_revision(discussion.git_reference) if discussion.title == title else None
            if head and self.has_publication(head, files):
                return head.commit, discussion.url
        return None

    def _list_commits(self) -> list[str]:
        return [commit.commit_id for commit in self.api.list_repo_commits(self.name)]

    def _list_weight_blobs(self, commit: str) -> set[str]:
        tree = retry_with_backoff(lambda: list(self.api.list_repo_tree(self.name, revision=commit, recursive=True)))
        return {entry.blob_id for entry in tree if isinstance(entry, RepoFile) and _is_weights_file(entry)}

    def _build_conflict_error(self) -> Refused:
        return Refused(f"{self.name} changed while publishing, and that change was kept. Review it, then try again.")
