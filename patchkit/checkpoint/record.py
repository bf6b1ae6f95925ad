"""`applied_patches.json`: which patches a model directory holds, with their evidence but without their weights."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from patchkit.errors import InvalidInput
from patchkit.patch.manifest import format_title
from patchkit.patch.schema import require_valid
from patchkit.patch.store import EVALUATION_FILE, MANIFEST_FILE, RECIPE_FILE
from patchkit.storage.digests import digest_json
from patchkit.storage.files import read_bytes
from patchkit.storage.json_files import MAX_JSON_BYTES, parse_json, read_json, write_json

RECORD_FILE = "applied_patches.json"
RECORD_VERSION = 1
PROVENANCE_FILES = ("provenance.json", "provenance.dsse.json")
DOCUMENT_FILES = (MANIFEST_FILE, RECIPE_FILE, EVALUATION_FILE, *PROVENANCE_FILES)


@dataclass(frozen=True)
class AppliedPatchRecord:
    """A patch in a record. `files` holds the exact text of its documents, so digests and signatures can be checked."""

    files: Mapping[str, str]

    @classmethod
    def from_directory(cls, directory: Path) -> "AppliedPatchRecord":
        try:
            names = [name for name in DOCUMENT_FILES if (directory / name).is_file()]
            return cls({name: read_bytes(directory / name, MAX_JSON_BYTES).decode() for name in names})
        except UnicodeDecodeError:
            raise InvalidInput(f"The JSON files in {directory} are not all UTF-8.") from None

    def parse_document(self, name: str) -> Any:
        """Parse one of the files, or return None if the patch did not have it."""
        return parse_json(self.files[name], f"The patch's {name}") if name in self.files else None

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return self.parse_document(MANIFEST_FILE)

    @cached_property
    def id(self) -> str:
        return digest_json(self.manifest)

    @property
    def label(self) -> str:
        return self.manifest["label"]

    @property
    def title(self) -> str:
        return format_title(self.label, self.id)

    @property
    def verdict(self) -> str | None:
        """The verdict that the patch's evaluation claims. Only an audit verifies it."""
        match self.parse_document(EVALUATION_FILE):
            case {"verdict": str(verdict)}:
                return verdict
        return None


@dataclass(frozen=True)
class Layout:
    """What a model's identity does not cover, but loading depends on.

    `keys` holds the stored key of every tensor, and `files` the digest of each file that transformers reads beside
    the weights. `redacted` names the files from which publishing removed settings that can hold a local path.
    """

    keys: list[str]
    files: dict[str, str]
    redacted: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """Patches that were applied together, in order of id, to the model whose identity is `base`.

    `result` is the identity that they produced, and `tensors` holds the digest of each tensor that they edited.
    `layout` describes the resulting model. It is optional in a stored record.
    """

    base: str
    result: str
    tensors: Mapping[str, str]
    patches: tuple[AppliedPatchRecord, ...]
    layout: Layout | None = None


def read_record(directory: Path) -> list[Step]:
    """Return the steps that produced this model, oldest first. There are none if the directory has no record."""
    path = directory / RECORD_FILE
    if not path.exists():
        return []
    match read_json(path):
        case {"format": "patchkit-record", "version": int(version)} if version > RECORD_VERSION:
            raise InvalidInput(f"{path} has version {version}, which is newer than this patchkit. Upgrade patchkit.")
        case {"format": "patchkit-record", "version": 1, "steps": [_, *_] as steps}:
            return [_parse_step(step, path) for step in steps]
    raise _create_malformed_error(path)


def write_record(directory: Path, steps: Sequence[Step]) -> None:
    entries = [
        {
            "base": step.base,
            "result": step.result,
            "tensors": dict(sorted(step.tensors.items())),
            "patches": [{"id": record.id, "label": record.label, "files": record.files} for record in step.patches],
        }
        | ({"layout": asdict(step.layout)} if step.layout else {})
        for step in steps
    ]
    write_json(directory / RECORD_FILE, {"format": "patchkit-record", "version": RECORD_VERSION, "steps": entries})


def _parse_step(value: Any, path: Path) -> Step:
    match value:
        case {"base": str(base), "result": str(result), "tensors": dict(tensors), "patches": [_, *_] as patches} if all(
            isinstance(digest, str) for digest in tensors.values()
        ):
            layout = _parse_layout(value["layout"], path) if "layout" in value else None
            return Step(base, result, tensors, tuple(_parse_patch_record(patch, path) for patch in patches), layout)
    raise _create_malformed_error(path)


def _parse_layout(value: Any, path: Path) -> Layout:
    match value:
        case {"keys": list(keys), "files": dict(files), "redacted": list(redacted)} if all(
            isinstance(member, str) for member in (*keys, *files.values(), *redacted)
        ):
            return Layout(keys, files, redacted)
    raise _create_malformed_error(path)


def _parse_patch_record(value: Any, path: Path) -> AppliedPatchRecord:
    match value:
        case {"id": str(patch_id), "label": str(label), "files": dict(files)} if all(
            name in DOCUMENT_FILES and isinstance(text, str) for name, text in files.items()
        ):
            record = AppliedPatchRecord(files)
            require_valid(record.manifest, "patch", f"A manifest in {path}")
            if (record.id, record.label) != (patch_id, label):
                raise InvalidInput(f"{path} lists a patch that does not match its manifest. It has been altered.")
            return record
    raise _create_malformed_error(path)


def _create_malformed_error(path: Path) -> InvalidInput:
    return InvalidInput(f"{path} is not a valid record of applied patches.")
