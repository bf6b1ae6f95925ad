"""pydantic's validation errors as lines that name the key, the problem and the nearest valid name."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from patchkit.patch.schema import format_json_path, suggest_name

_JSON_TYPE_BY_ERROR = {
    "bool_type": "boolean",
    "dict_type": "object",
    "float_type": "number",
    "int_type": "integer",
    "list_type": "array",
    "model_type": "object",
    "string_type": "string",
}


def list_model_errors(model_type: type[BaseModel], value: Any, prefix: Sequence[str] = ()) -> list[str]:
    """Return each way in which `value` is not a `model_type`, as "location: problem"."""
    try:
        model_type.model_validate(value)
    except ValidationError as error:
        return sorted(
            f"{_format_location([*prefix, *details['loc']])}: {_describe_error(model_type, details)}"
            for details in error.errors()
        )
    return []


def _describe_error(model_type: type[BaseModel], details: ErrorDetails) -> str:
    error_type = details["type"]
    if error_type == "extra_forbidden":
        *parents, key = details["loc"]
        return f"unknown key; {suggest_name(str(key), _list_keys(model_type, parents))}"
    if error_type == "literal_error" and isinstance(details["input"], str):
        choices = re.findall("'(.*?)'", details["ctx"]["expected"])
        return f"unknown value {details['input'][:60]!r}; {suggest_name(details['input'], choices)}"
    if error_type in _JSON_TYPE_BY_ERROR:
        return f"must be of type {_JSON_TYPE_BY_ERROR[error_type]}"
    if error_type == "missing":
        return "missing"
    message = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{details['input']} {message}" if isinstance(details["input"], int | float) else message


def _list_keys(model_type: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    """Return the keys of the model that is nested at `location`."""
    for step in location:
        if step in model_type.model_fields:
            annotation = model_type.model_fields[str(step)].annotation
            model_type = next(_iterate_model_types(annotation), model_type)
    return [field.alias or name for name, field in model_type.model_fields.items()]


def _iterate_model_types(annotation: Any) -> Iterator[type[BaseModel]]:
    for argument in get_args(annotation):
        yield from _iterate_model_types(argument)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


def _format_location(location: Sequence[str | int]) -> str:
    """A step in angle brackets is the tag of a union's member, and is not in the document."""
    return format_json_path([step for step in location if not str(step).startswith("<")])
