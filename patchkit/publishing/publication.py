"""The result of publishing, as JSON and as text."""

from dataclasses import asdict, dataclass, field
from typing import Any

from patchkit.provenance.statement import SIGNATURE_FILE


@dataclass(frozen=True)
class Publication:
    """The upload, or in a dry run its plan. `files` gives each file's `size` and `sha256` by name.

    `earlier` lists the commits and references that still have other weights than a merged model's.
    """

    repository: str
    patch: str
    message: str
    files: dict[str, dict[str, Any]]
    private: bool
    tag: str | None
    dry_run: bool = False
    commit: str | None = None
    changed: bool = False
    pull_request: str | None = None
    removed: list[str] = field(default_factory=list)
    squashed: bool = False
    earlier: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        destination = f"{self.repository} ({'private' if self.private else 'public'})"
        if self.dry_run:
            total_size = sum(file["size"] for file in self.files.values())
            lines = [
                f"Dry run: nothing was sent. These {total_size:,} bytes would go to {destination}:",
                *(f"{file['size']:>15,}  {file['sha256']}  {name}" for name, file in self.files.items()),
                f"Commit message: {self.message}",
            ]
        elif self.pull_request:
            lines = [f"Proposed to {destination}: {self.pull_request}"]
        else:
            lines = [f"{'Published to' if self.changed else 'Already published to'} {destination}, at {self.commit}."]
        if self.tag:
            lines.append(f"Tag: {self.tag}")
        if self.removed:
            lines.append(f"Removed: {', '.join(self.removed)}")
        if self.squashed:
            lines.append("Squashed the main branch's history.")
        if self.earlier:
            lines.append(
                f"These revisions hold other weights, which may still have the knowledge: {', '.join(self.earlier)}. "
                "--squash destroys the main branch's. Delete tags, branches and pull requests on the Hub."
            )
        if self.dry_run:
            lines.append("Next: the same command without --dry-run.")
        elif self.commit:
            key_option = " --key PUBLIC" if SIGNATURE_FILE in self.files else ""
            lines.append(f"Next: patchkit audit {self.repository}@{self.commit}{key_option}")
        return "\n".join(lines)
