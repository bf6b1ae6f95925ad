"""A patch's manifest, recipe and evaluation, and the verdict that its measurements support."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchkit.errors import InvalidInput
from patchkit.patch.schema import require_valid
from patchkit.patch.store import EVALUATION_FILE, MANIFEST_FILE, RECIPE_FILE
from patchkit.recipe.cautions import list_cautions, list_policy_cautions
from patchkit.recipe.document import require_resolved_recipe
from patchkit.recipe.target_kinds import TargetKind, get_recipe_target_kind
from patchkit.recipe.verdict import compute_gates, compute_verdict, list_runs
from patchkit.storage.digests import digest_json
from patchkit.storage.json_files import read_json

Document = Mapping[str, Any]


@dataclass(frozen=True)
class Claims:
    """A patch's manifest with its recipe and evaluation, either of which an imported patch may lack."""

    manifest: Document
    recipe: Document | None = None
    evaluation: Document | None = None

    @classmethod
    def read(cls, read_document: Callable[[str], Any]) -> "Claims":
        """`read_document` returns a parsed file by its name, or None if the patch has no such file."""
        manifest = read_document(MANIFEST_FILE)
        if manifest is None:
            raise InvalidInput(f"There is no {MANIFEST_FILE}.")
        return cls(manifest, read_document(RECIPE_FILE), read_document(EVALUATION_FILE))

    def __post_init__(self) -> None:
        _require_valid(self.manifest, "patch", MANIFEST_FILE)
        if self.recipe is not None:
            require_resolved_recipe(self.recipe, RECIPE_FILE)
            _require_encodable(self.recipe, RECIPE_FILE)
        if self.evaluation is not None:
            _require_valid(self.evaluation, "evaluation", EVALUATION_FILE)
            # The history of a rebased patch has runs on the patch that it was made from.
            lineage = {self.id, *(included["id"] for included in self.manifest["includes"])}
            run_ids = {run["patch"] for run in list_runs(self.evaluation)}
            if self.evaluation["patch"] != self.id or not run_ids <= lineage:
                raise InvalidInput(f"{EVALUATION_FILE} holds the measurements of another patch than {MANIFEST_FILE}.")

    @property
    def id(self) -> str:
        return digest_json(self.manifest)

    @property
    def method(self) -> str | None:
        return self.recipe["method"] if self.recipe else None

    @property
    def target_kind(self) -> TargetKind | None:
        return get_recipe_target_kind(self.recipe) if self.recipe else None

    @property
    def base_reference(self) -> str | None:
        """The base as `repository@commit`, if it came from the Hub."""
        base = self.manifest["base"]
        return f"{base['repository']}@{base['commit']}" if base["repository"] and base["commit"] else None

    @property
    def measurements(self) -> list[Document]:
        return self.evaluation["measurements"] if self.evaluation else []

    @property
    def gates(self) -> list[Document]:
        """Each gate that counts, with the outcome that the stored measurements give under the stored policy."""
        return [*compute_gates(self.evaluation)] if self.evaluation else []

    @property
    def verdict(self) -> str:
        """The verdict that the stored measurements give, regardless of the stored verdict."""
        return compute_verdict(self.evaluation) if self.evaluation else "not evaluated"

    def find_contradictions(self) -> Iterator[str]:
        """Yield each stored outcome or value that the evaluation's own measurements contradict."""
        if not self.evaluation:
            return
        if self.evaluation["verdict"] != self.verdict:
            yield f"it states the verdict {self.evaluation['verdict']!r}, but its figures give {self.verdict!r}"
        outcomes = {(gate["name"], gate.get("evaluation")): gate["outcome"] for gate in self.gates}
        for gate in self.evaluation["gates"]:
            outcome = outcomes.get((gate["name"], gate.get("evaluation")), "no such gate")
            if gate["outcome"] != outcome:
                yield f"it marks the gate {gate['name']} {gate['outcome']}, but its figures give {outcome}"
        for run in list_runs(self.evaluation):
            yield from _find_inconsistencies(run)

    def list_cautions(self) -> list[str]:
        """Return what weakens the verdict: its policy, loosened gates, records not found, and the attacks."""
        if not self.evaluation:
            return []
        return [*list_cautions(self.evaluation), *list_policy_cautions(self.evaluation, self.target_kind)]


def _find_inconsistencies(run: Document) -> Iterator[str]:
    names = {
        "gates": [gate["name"] for gate in run["gates"] if "evaluation" not in gate],
        "measurements": [measurement["name"] for measurement in run["measurements"]],
    }
    for member, member_names in names.items():
        if len(set(member_names)) < len(member_names):
            yield f"two of its {member} have the same name"
    for measurement in run["measurements"]:
        for column in ("base", "patched", "score"):
            estimate = measurement[column] or {}
            # Half a percentage point allows for a fraction that was rounded before it was stored.
            is_proportion = estimate.get("n") and "count" in estimate
            if is_proportion and abs(estimate["count"] / estimate["n"] - estimate["value"]) > 5e-3:
                yield f"the {column} value of {measurement['name']} is not {estimate['count']}/{estimate['n']}"


def _require_valid(document: Document, schema: str, name: str) -> None:
    require_valid(document, schema, name)
    _require_encodable(document, name)


def _require_encodable(document: Document, name: str) -> None:
    """JSON and its schemas also allow numbers that no float can represent, and text that no encoding can."""
    try:
        json.dumps(json.loads(json.dumps(document), parse_int=float), ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise InvalidInput(f"{name} holds a number that is out of range, or text that is not Unicode.") from None


def read_optional_json(directory: Path, name: str) -> Document | None:
    return read_json(directory / name) if (directory / name).exists() else None
