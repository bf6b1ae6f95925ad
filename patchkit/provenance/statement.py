"""`provenance.json`: an in-toto Statement, version 1, whose predicate is SLSA provenance, version 1."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from patchkit.checkpoint.record import PROVENANCE_FILES
from patchkit.errors import InvalidInput
from patchkit.provenance.claims import Claims
from patchkit.storage.files import read_bytes
from patchkit.storage.json_files import MAX_JSON_BYTES, parse_json, write_json

PROVENANCE_FILE, SIGNATURE_FILE = PROVENANCE_FILES
MODEL_SIGNATURE_FILE = "model.sig"
# The files that describe the others, so a statement cannot list them.
ATTESTATION_FILES = frozenset({PROVENANCE_FILE, SIGNATURE_FILE, MODEL_SIGNATURE_FILE})
CARD_FILE = "README.md"
FIGURE_FILE = "results.svg"
LEGAL_FILE = re.compile(r"(licen[cs]e|copying|notice|use_policy|terms)([-_][\w-]+)?(\.txt|\.md)?", re.IGNORECASE)
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "https://slsa.dev/provenance/v1"
PATCH_BUILD_TYPE = "urn:patchkit:build:patch:v1"
MERGED_BUILD_TYPE = "urn:patchkit:build:merged-model:v1"


def _build_object_schema(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(properties), "properties": properties}


# A subject is a relative path that cannot leave its directory on any system.
_NAME_SCHEMA = {
    "type": "string",
    "pattern": r"^(?!(.*/)?\.\.?(/|$))[^/\\:\x00-\x1f]+(/[^/\\:\x00-\x1f]+)*$",
    "maxLength": 255,
}
_SUBJECT_SCHEMA = _build_object_schema(
    name=_NAME_SCHEMA, digest=_build_object_schema(sha256={"type": "string", "pattern": "^[0-9a-f]{64}$"})
)
_STATEMENT_SCHEMA = _build_object_schema(
    _type={"const": STATEMENT_TYPE},
    subject={"type": "array", "minItems": 1, "items": _SUBJECT_SCHEMA},
    predicateType={"const": PREDICATE_TYPE},
    predicate=_build_object_schema(
        buildDefinition=_build_object_schema(
            buildType={"enum": [PATCH_BUILD_TYPE, MERGED_BUILD_TYPE]},
            externalParameters=_build_object_schema(patch={"type": "string"}, label={"type": "string"}),
        ),
        runDetails=_build_object_schema(
            builder=_build_object_schema(
                id={"type": "string"}, version=_build_object_schema(patchkit={"type": "string"})
            ),
            metadata=_build_object_schema(finishedOn={"type": "string"}),
        ),
    ),
)


@dataclass(frozen=True)
class Statement:
    """The parts of a statement that patchkit reads, with the bytes that a signature covers."""

    files: dict[str, str]
    definition: Mapping[str, Any]
    created: str
    release: str  # The version of patchkit that made the patch.
    payload: bytes

    @property
    def is_merged(self) -> bool:
        return self.definition["buildType"] == MERGED_BUILD_TYPE


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_current_time() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def build_definition(claims: Claims, *, merged: bool) -> dict[str, Any]:
    """Return the SLSA build definition. It depends only on the patch's files, so an audit can rebuild it."""
    base = claims.manifest["base"]
    origin = {"uri": f"pkg:huggingface/{claims.base_reference}"} if claims.base_reference else {}
    data = claims.recipe["data"] if claims.recipe else {}
    return {
        "buildType": MERGED_BUILD_TYPE if merged else PATCH_BUILD_TYPE,
        "externalParameters": {"patch": claims.id, "label": claims.manifest["label"], "method": claims.method},
        "resolvedDependencies": [
            _build_dependency("base", base["identity"]) | origin,
            *(_build_dependency("included patch", included["id"]) for included in claims.manifest["includes"]),
            *(_build_dependency(f"data: {role}", source["digest"]) for role, source in sorted(data.items())),
        ],
    }


def _build_dependency(name: str, digest: str) -> dict[str, Any]:
    algorithm, _, value = digest.partition(":")
    return {"name": name, "digest": {algorithm: value}}


def write_statement(
    path: Path, files: Mapping[str, Path], claims: Claims, *, created: str, merged: bool, release: str
) -> None:
    """Write the statement over `files`, which maps each published name to its local path."""
    statement = {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": name, "digest": {"sha256": compute_sha256(files[name])}} for name in sorted(files)],
        "predicateType": PREDICATE_TYPE,
        "predicate": {
            "buildDefinition": build_definition(claims, merged=merged),
            "runDetails": {
                "builder": {"id": "urn:patchkit:builder:local", "version": {"patchkit": release}},
                "metadata": {"finishedOn": created},
            },
        },
    }
    write_json(path, statement)


def read_statement(path: Path) -> Statement:
    return parse_statement(read_bytes(path, MAX_JSON_BYTES))


def parse_statement(payload: bytes) -> Statement:
    document = parse_json(payload, PROVENANCE_FILE)
    error = best_match(Draft202012Validator(_STATEMENT_SCHEMA).iter_errors(document))
    if error:
        raise InvalidInput(
            f"{PROVENANCE_FILE} is not a patchkit statement: {error.json_path} breaks {error.validator}."
        )
    files = {subject["name"]: subject["digest"]["sha256"] for subject in document["subject"]}
    if len(files) < len(document["subject"]):
        raise InvalidInput(f"{PROVENANCE_FILE} lists a file twice.")
    definition = document["predicate"]["buildDefinition"]
    run = document["predicate"]["runDetails"]
    return Statement(files, definition, run["metadata"]["finishedOn"], run["builder"]["version"]["patchkit"], payload)
