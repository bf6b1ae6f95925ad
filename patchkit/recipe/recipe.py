"""Recipes: validated, filled with defaults and joined to their data, before any weights load."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from patchkit.data.people_table import require_disjoint, require_values
from patchkit.data.records import Text, describe_reading, digest_records
from patchkit.data.sources import read_source
from patchkit.errors import InvalidInput
from patchkit.patch.schema import suggest_name
from patchkit.recipe.document import RECIPE_VERSION, MethodCard, list_document_errors
from patchkit.recipe.gates import Limits
from patchkit.recipe.policies import COVERAGE, get_policy
from patchkit.recipe.registry import MethodSpec, build_settings_type, list_method_names, load_method_spec
from patchkit.recipe.settings import RecordsSettings, Settings
from patchkit.recipe.target_inputs import TARGET_INPUTS
from patchkit.recipe.target_kinds import PRIVATE_KINDS, TargetKind
from patchkit.recipe.validation import list_model_errors
from patchkit.storage.files import expand_user_path
from patchkit.storage.json_files import read_json

SettingsT = TypeVar("SettingsT", bound=Settings)


@dataclass(frozen=True)
class Recipe:
    """A valid recipe. `data` holds each role's records, and `paths` the files that they were read from."""

    name: str
    method: str
    target_kind: TargetKind
    card: MethodCard | None
    model: str | None
    after: str | None
    seed: int
    settings: Settings
    gates: Mapping[str, Limits]
    data: Mapping[str, list[Any]] = field(repr=False)
    paths: Mapping[str, Path] = field(repr=False)

    @property
    def is_private(self) -> bool:
        """Whether even an unkeyed digest of the data would disclose it."""
        return self.target_kind in PRIVATE_KINDS

    def get_settings(self, settings_type: type[SettingsT]) -> SettingsT:
        """Return `settings` as the type of its target's or its method's settings."""
        assert isinstance(self.settings, settings_type)
        return self.settings

    def describe_data(self) -> dict[str, Any]:
        """Return how each role's file was read."""
        roles = TARGET_INPUTS[self.target_kind].roles
        subject = self.settings.subject if isinstance(self.settings, RecordsSettings) else None
        return {
            role: describe_reading(path, roles[role].record_type, subject=subject) for role, path in self.paths.items()
        }

    def allow_not_found(self) -> "Recipe":
        """Return a copy under which records that the search does not find leave a pass possible."""
        if self.target_kind == "records":
            return self  # Its policy already allows them.
        if COVERAGE not in self.gates:
            raise InvalidInput(f"--allow-not-found applies to listed records, and this target is a {self.target_kind}.")
        return replace(self, gates={**self.gates, COVERAGE: {"max": 1}})

    def require_model(self, override: str | Path | None) -> str | Path:
        model = override or self.model
        if not model:
            raise InvalidInput("The recipe names no model. Give one with --model.")
        return model

    def to_resolved(self, *, model: str | None, after: str | None, key: bytes | None) -> dict[str, Any]:
        """Return the recipe that is published with a patch: every default filled in, and digests in place of paths."""
        data: dict[str, Any] = {
            role: {"digest": digest_records(records, key=key), "items": len(records)}
            for role, records in self.data.items()
        }
        if key:
            # With the key, one record can be shown to have been listed without showing the others.
            data["forget"]["records"] = sorted(
                digest_records([Text(record.text)], key=key) for record in self.data["forget"]
            )
        card = {"card": self.card.model_dump()} if self.card else {}
        return self._to_document(model, after, data, is_public=True) | card

    def to_editable(self, *, model: str, after: str | None) -> dict[str, Any]:
        """Return the recipe with every default and with paths, for its author to change and compute again."""
        data = {role: str(path) for role, path in self.paths.items()}
        return self._to_document(model, after, data, is_public=False)

    def _to_document(
        self, model: str | None, after: str | None, data: Mapping[str, Any], *, is_public: bool
    ) -> dict[str, Any]:
        return {
            "version": RECIPE_VERSION,
            "name": self.name,
            "method": self.method,
            "target": self.target_kind,
            "model": model,
            "after": after,
            "seed": self.seed,
            "data": data,
            "settings": self.settings.model_dump(mode="json", context={"is_public": is_public}),
            "gates": self.gates,
        }


def read_recipe(path: Path, *, search: Collection[Path] = ()) -> Recipe:
    """Read a recipe file. Its relative paths start from its directory."""
    return parse_recipe(read_json(path), path.parent, where=str(path), search=search)


def parse_recipe(
    document: Any,
    directory: Path,
    *,
    where: str = "The input",
    search: Collection[Path] = (),
    key: bytes | None = None,
    requires_method: bool = True,
) -> Recipe:
    """Validate a recipe and read its data, reporting all problems at once.

    Data that is pinned by digest is looked for among the files and directories in `search`. Without `requires_method`,
    a resolved recipe whose method is not installed gives a `Recipe` that can be evaluated, and not fitted.
    """
    errors = list_document_errors(document)
    if not isinstance(document, dict) or not isinstance(document.get("method"), str):
        raise _build_error(where, errors)
    kind = document.get("target")
    settings = _get_object(document, "settings")
    if requires_method or errors or kind not in TARGET_INPUTS or document["method"] in list_method_names():
        spec = _load_spec(document, where, errors)
        kind = kind or spec.target_kinds[0]
        settings_type = build_settings_type(spec.settings_type, kind)
        card = spec.card
    else:
        settings_type = TARGET_INPUTS[kind].settings_type
        settings = {name: value for name, value in settings.items() if name in settings_type.model_fields}
        card = None

    roles = TARGET_INPUTS[kind].roles
    sources = _get_object(document, "data")
    errors += list_model_errors(settings_type, settings, ["settings"])
    errors += _list_unknown_keys("gates", _get_object(document, "gates"), get_policy(kind).gates)
    errors += _list_unknown_keys("data", sources, roles)
    if kind != "concept" and "forget" not in sources:
        errors.append("data.forget: missing")
    subject = settings.get("subject") if isinstance(settings.get("subject"), str) else None
    data = {}
    paths = {}
    for role in roles:
        if role in sources and not any(line.startswith((f"data.{role}:", f"data.{role}.")) for line in errors):
            try:
                paths[role], data[role] = read_source(
                    sources[role], roles[role].record_type, directory, search, key, subject=subject
                )
            except InvalidInput as error:
                errors.append(f"data.{role}: {error}")
    if kind == "records" and "forget" in data:
        errors += _list_table_errors(data["forget"], data.get("keep", []))
    if errors:
        raise _build_error(where, errors)

    return Recipe(
        name=document["name"],
        method=document["method"],
        target_kind=kind,
        card=card,
        model=_resolve_reference(document.get("model"), directory),
        after=_resolve_reference(document.get("after"), directory),
        seed=document.get("seed", 0),
        settings=settings_type.model_validate(settings, context={"directory": directory}),
        gates=_resolve_gates(kind, document.get("gates", {})),
        data=data,
        paths=paths,
    )


def _load_spec(document: Mapping[str, Any], where: str, errors: list[str]) -> MethodSpec:
    """Return the spec of the document's method, or raise with `errors` and the reason why it cannot be used."""
    try:
        spec = load_method_spec(document["method"])
    except InvalidInput as error:
        other_errors = [line for line in errors if not line.startswith("method:")]
        raise _build_error(where, [f"method: {error}", *other_errors]) from error
    if document.get("target") not in (None, *spec.target_kinds):
        other_errors = [line for line in errors if not line.startswith("target:")]
        raise _build_error(where, [f"target: {spec.name} supports only {', '.join(spec.target_kinds)}", *other_errors])
    return spec


def _list_table_errors(forget: list[Any], keep: list[Any]) -> list[str]:
    errors = []
    for role, check in (("forget", partial(require_values, forget)), ("keep", partial(require_disjoint, forget, keep))):
        try:
            check()
        except ValueError as error:
            errors.append(f"data.{role}: {error}")
    return errors


def _build_error(where: str, errors: list[str]) -> InvalidInput:
    noun = "problem" if len(errors) == 1 else "problems"
    return InvalidInput("\n  ".join([f"{where} has {len(errors)} {noun}:", *errors]))


def _get_object(document: Mapping[str, Any], member: str) -> dict[str, Any]:
    """Return an empty object for a member of another type, which `list_document_errors` reports."""
    value = document.get(member)
    return value if isinstance(value, dict) else {}


def _list_unknown_keys(member: str, keys: Collection[str], known_keys: Collection[str]) -> list[str]:
    unknown_keys = (key for key in keys if key not in known_keys)
    return [f"{member}.{key}: unknown key; {suggest_name(str(key), list(known_keys))}" for key in unknown_keys]


def _resolve_gates(kind: TargetKind, overrides: Mapping[str, Limits]) -> dict[str, Limits]:
    defaults = get_policy(kind).default_limits
    return {name: {**defaults.get(name, {}), **overrides.get(name, {})} for name in {**defaults, **overrides}}


def _resolve_reference(reference: str | None, directory: Path) -> str | None:
    """Return a Hub id unchanged, or else a path relative to `directory` and never to the working directory."""
    if reference is None:
        return None
    path = directory / expand_user_path(reference)
    is_path = path.is_dir() or reference.startswith(".") or Path(reference).is_dir()
    return str(path.absolute()) if is_path else reference
