"""The patch that `export` and `rebase` start from, with evidence that matches its provenance."""

from dataclasses import dataclass
from pathlib import Path

from patchkit.checkpoint.resolve import resolve_patch
from patchkit.errors import InvalidInput, Refused, format_truncated_list
from patchkit.patch.manifest import Patch
from patchkit.patch.store import EVALUATION_FILE, RECIPE_FILE, get_private_directory, read_patch
from patchkit.provenance.claims import Claims, read_optional_json
from patchkit.provenance.statement import PROVENANCE_FILE, Statement, compute_sha256, read_statement
from patchkit.storage.json_files import read_json


@dataclass(frozen=True)
class SourcePatch:
    """`statement` is None for a patch that has no provenance."""

    directory: Path
    patch: Patch
    claims: Claims
    statement: Statement | None

    def is_intact(self, name: str) -> bool:
        """Return whether the file `name` has the digest that the statement lists."""
        path = self.directory / name
        listed_digest = self.statement.files.get(name) if self.statement else None
        return path.is_file() and compute_sha256(path) == listed_digest

    def find_local_base(self) -> Path | None:
        """Return the base's directory, if the private directory records one that still exists."""
        try:
            model = read_json(get_private_directory(self.directory) / RECIPE_FILE)["model"]
        except (InvalidInput, OSError, LookupError, TypeError):
            return None
        return Path(model) if isinstance(model, str) and Path(model).is_absolute() and Path(model).is_dir() else None


def open_source_patch(reference: str | Path) -> SourcePatch:
    """Read a patch and its evidence. Copying altered evidence would give it new provenance, so that is refused."""
    directory = resolve_patch(reference)
    patch = read_patch(directory)
    has_provenance = (directory / PROVENANCE_FILE).exists()
    statement = read_statement(directory / PROVENANCE_FILE) if has_provenance else None
    documents = {name: read_optional_json(directory, name) for name in (RECIPE_FILE, EVALUATION_FILE)}
    claims = Claims(patch.manifest, documents[RECIPE_FILE], documents[EVALUATION_FILE])
    source = SourcePatch(directory, patch, claims, statement)
    if statement:
        names = [name for name, document in documents.items() if document or name in statement.files]
        altered_names = [name for name in names if not source.is_intact(name)]
        if altered_names:
            raise Refused(
                f"In {directory}, {format_truncated_list(altered_names)} is missing or is not the file that "
                f"{PROVENANCE_FILE} lists. Restore it, or compute the patch again."
            )
    return source
