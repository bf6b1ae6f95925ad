"""Validating documents against the JSON Schemas, with readable error messages."""

import json
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from patchkit.errors import InvalidInput

# JSON Schema counts 2.0 as an integer, but Python cannot index or count with it.
_Validator = validators.extend(
    Draft202012Validator,
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int),
)


@cache
def load_schema(name: str) -> dict[str, Any]:
    """Return the schema for "recipe", "patch" or "evaluation"."""
    return json.loads(files("patchkit.schemas").joinpath(f"{name}.schema.json").read_bytes())


def list_validation_errors(document: Any, name: str) -> list[str]:
    """Return each violation of the schema `name` in `document`, as "path: problem"."""
    versions = load_schema(name)["properties"]["version"]
    newest = max(versions["enum"]) if "enum" in versions else versions["const"]
    return list_version_errors(document, newest) or sorted(
        {line for error in _Validator(load_schema(name)).iter_errors(document) for line in _describe_error(error)}
    )


def list_version_errors(document: Any, newest_version: int) -> list[str]:
    """Return one error if `document` has a version above `newest_version`, and otherwise none."""
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > newest_version:
        return [f"version: {version} is newer than this patchkit, which reads up to {newest_version}; upgrade patchkit"]
    return []


def require_valid(document: Any, name: str, source: str) -> None:
    require_no_errors(list_validation_errors(document, name), source)


def require_no_errors(errors: Sequence[str], source: str) -> None:
    if errors:
        suffix = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        raise InvalidInput(f"{source} is invalid: {errors[0]}{suffix}.")


def _describe_error(error: ValidationError) -> Iterator[str]:
    path: list[str | int] = list(error.absolute_path)
    rule: Any = error.validator_value
    value: Any = error.instance
    definition: Any = error.schema
    if error.validator == "additionalProperties":
        for key in value.keys() - definition["properties"].keys():
            yield f"{format_json_path([*path, key])}: unknown key; {suggest_name(key, list(definition['properties']))}"
    elif error.validator == "required":
        yield from (f"{format_json_path([*path, key])}: missing" for key in rule if key not in value)
    elif error.validator == "enum" and isinstance(value, str):
        yield f"{format_json_path(path)}: unknown value {value[:60]!r}; {suggest_name(value, list(map(str, rule)))}"
    elif error.validator == "type":
        yield f"{format_json_path(path)}: must be of type {rule if isinstance(rule, str) else ' or '.join(rule)}"
    else:
        message = error.message if len(error.message) < 200 else f"breaks the rule {error.validator}"
        yield f"{format_json_path(path)}: {message}"


def suggest_name(word: str, known_names: list[str]) -> str:
    matches = get_close_matches(word.lower(), known_names, n=1, cutoff=0.5)
    return f"did you mean {matches[0]!r}?" if matches else f"expected one of {', '.join(known_names)}"


def format_json_path(path: Sequence[str | int]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".") or "(top)"
