"""A patch as a value, and its manifest, `patch.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np

from patchkit.errors import InvalidInput
from patchkit.patch import adapter, tensorfile
from patchkit.patch.edits import Edit, LowRank, check_edits, get_expert_index, get_initial_tensors
from patchkit.patch.identity import TensorInfo, compute_identity
from patchkit.patch.schema import require_valid
from patchkit.storage.digests import Buffer, digest_chunks, digest_json

EDITS_FILE = "edits.safetensors"
_EDIT_TYPES = {edit_type.kind: edit_type for edit_type in get_args(Edit)}
_ARRAY_FIELDS = ("indices", "values", "a", "b")


@dataclass(frozen=True)
class Base:
    """The model that a patch is bound to.

    `tensors` holds its parameters by canonical name, and `files` the digests of its config and tokenizer files.
    `repository` and `commit` are None for a model that did not come from the Hub.
    """

    model_type: str
    tensors: Mapping[str, TensorInfo] = field(repr=False)
    files: Mapping[str, str] = field(repr=False)
    repository: str | None = None
    commit: str | None = None
    license: str | None = None

    @property
    def identity(self) -> str:
        return compute_identity(self.tensors)

    def to_json(self) -> dict[str, Any]:
        return {
            "repository": self.repository,
            "commit": self.commit,
            "license": self.license,
            "model_type": self.model_type,
            "identity": self.identity,
            "files": dict(sorted(self.files.items())),
            "tensors": {name: info.to_json() for name, info in sorted(self.tensors.items())},
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Base":
        tensors = {
            name: TensorInfo(info["dtype"], tuple(info["shape"]), info["digest"])
            for name, info in value["tensors"].items()
        }
        return cls(value["model_type"], tensors, value["files"], value["repository"], value["commit"], value["license"])


@dataclass(frozen=True, eq=False)
class Patch:
    """Edits, the base that they are bound to, and the digests of what they produce."""

    id: str  # The digest of the manifest, which holds that of the weights.
    manifest: Mapping[str, Any] = field(repr=False)
    base: Base
    edits: tuple[Edit, ...] = field(repr=False)
    weights: tuple[Buffer, ...] = field(repr=False)  # The weights file, in chunks.

    @property
    def label(self) -> str:
        return self.manifest["label"]

    @property
    def title(self) -> str:
        return format_title(self.label, self.id)

    @property
    def includes(self) -> list[dict[str, str]]:
        """The id and label of each earlier patch whose edits this one contains."""
        return self.manifest["includes"]

    @property
    def lineage(self) -> list[dict[str, str]]:
        """The `includes` of a patch that contains this one."""
        return [*self.includes, {"id": self.id, "label": self.label}]

    @property
    def results(self) -> dict[str, str]:
        """The digest of each edited tensor after patching."""
        return self.manifest["result"]["tensors"]

    @property
    def is_adapter(self) -> bool:
        return self.manifest["weights"]["file"] == adapter.WEIGHTS_FILE

    def require_result(self, tensor: str, actual_digest: str) -> None:
        """Raise unless the edits to a verified base gave the digest in the manifest."""
        if actual_digest != self.results[tensor]:
            raise InvalidInput(f"The patch {self.label!r} does not give the result that it promises for {tensor}.")


def get_short_id(patch_id: str) -> str:
    return patch_id.partition(":")[2][:8]


def format_title(label: str, patch_id: str) -> str:
    """Return the label with the start of the id. Private patches usually have the same default label."""
    return f"{label} ({get_short_id(patch_id)})"


def describe_patched_tensors(base: Base, edits: Sequence[Edit], results: Mapping[str, str]) -> dict[str, TensorInfo]:
    """Describe the patched model, given the digests of its edited tensors."""
    tensors = get_initial_tensors(edits, base.tensors)
    return tensors | {name: replace(tensors[name], digest=result) for name, result in results.items()}


def get_format_version(edits: Sequence[Edit]) -> int:
    """Return the lowest format version that can express `edits`."""
    return 2 if any(get_expert_index(edit) is not None for edit in edits) else 1


def assemble_patch(
    label: str,
    base: Base,
    edits: Sequence[Edit],
    results: Mapping[str, str],
    includes: Sequence[Mapping[str, str]] = (),
) -> Patch:
    """Make a patch from edits and their results' digests. Portable low-rank edits are stored as a PEFT adapter."""
    check_edits(edits, base.tensors)
    is_adapter = adapter.is_portable(edits)
    arrays: dict[str, np.ndarray] = {}
    entries = []
    for edit_index, edit in enumerate(edits):
        entry: dict[str, Any] = {"kind": edit.kind} | vars(edit)
        if get_expert_index(edit) is None:
            entry.pop("expert", None)
        for name in _ARRAY_FIELDS:
            if entry.get(name) is not None:
                key = f"{edit_index}.{name}"
                if is_adapter and isinstance(edit, LowRank):
                    key = adapter.get_factor_key(edit, name)
                arrays[key] = entry[name]
                entry[name] = key
        entries.append(entry)
    weights = tensorfile.encode_arrays(arrays)
    manifest = {
        "format": "patchkit-patch",
        "version": get_format_version(edits),
        "label": label,
        "includes": list(includes),
        "weights": {
            "file": adapter.WEIGHTS_FILE if is_adapter else EDITS_FILE,
            "digest": digest_chunks(tensorfile.split_chunks(weights)),
        },
        "edits": entries,
        "result": {
            "identity": compute_identity(describe_patched_tensors(base, edits, results)),
            "tensors": dict(sorted(results.items())),
        },
        "base": base.to_json(),
    }
    require_valid(manifest, "patch", "The patch")
    return parse_manifest(manifest, arrays, weights)


def parse_manifest(manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray], weights: tuple[Buffer, ...]) -> Patch:
    """Join a manifest that fits the schema to its arrays, checking what the schema cannot."""
    keys = {entry[name] for entry in manifest["edits"] for name in _ARRAY_FIELDS if entry.get(name) is not None}
    if keys != arrays.keys():
        raise InvalidInput(f"The patch's manifest and weights disagree about {min(keys ^ arrays.keys())}.")
    edits = tuple(_parse_edit(entry, arrays) for entry in manifest["edits"])
    patch = Patch(digest_json(manifest), manifest, Base.from_json(manifest["base"]), edits, weights)
    check_edits(edits, patch.base.tensors)
    if patch.results.keys() != {edit.tensor for edit in edits}:
        raise InvalidInput("The patch's result digests do not name exactly the tensors that it edits.")
    if manifest["version"] != get_format_version(edits):
        raise InvalidInput(
            f"The patch's manifest has version {manifest['version']}, and its edits require version "
            f"{get_format_version(edits)}."
        )
    base_identity = patch.base.identity
    result_identity = compute_identity(describe_patched_tensors(patch.base, edits, patch.results))
    if (base_identity, result_identity) != (manifest["base"]["identity"], manifest["result"]["identity"]):
        raise InvalidInput("The patch's model identities do not match its tensor digests. It has been altered.")
    if base_identity == result_identity:
        raise InvalidInput("The patch changes nothing: every edit rounds away in the base's dtype.")
    if patch.is_adapter and not (
        adapter.is_portable(edits)
        and all(
            entry[factor] == adapter.get_factor_key(edit, factor)
            for entry, edit in zip(manifest["edits"], edits, strict=True)
            for factor in "ab"
        )
    ):
        raise InvalidInput("The patch is stored as an adapter, but PEFT would not read it as its manifest describes.")
    return patch


def _parse_edit(entry: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Edit:
    members = {
        name: arrays[value] if name in _ARRAY_FIELDS and value is not None else value for name, value in entry.items()
    }
    return _EDIT_TYPES[members.pop("kind")](**members)
