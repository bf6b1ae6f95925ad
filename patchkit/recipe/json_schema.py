"""The JSON Schema of a recipe, generated from the typed settings, for editors and for other implementations."""

from collections.abc import Sequence
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from patchkit.recipe.document import RecipeDocument
from patchkit.recipe.registry import MethodSpec, build_settings_type
from patchkit.recipe.settings import Settings
from patchkit.recipe.target_inputs import TARGET_INPUTS


class _SchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


def build_recipe_schema(specs: Sequence[MethodSpec]) -> dict[str, Any]:
    """Return the schema with the data roles and settings of `specs`, each for its default kind of target."""
    settings_types = [build_settings_type(spec.settings_type, spec.target_kinds[0]) for spec in specs]
    model_types: list[type[Settings]] = [RecipeDocument, *settings_types]
    references, schema = models_json_schema(
        [(model_type, "validation") for model_type in model_types],
        schema_generator=_SchemaGenerator,
    )
    conditions = []
    for spec, settings_type in zip(specs, settings_types, strict=True):
        roles = TARGET_INPUTS[spec.target_kinds[0]].roles
        data = {
            "additionalProperties": False,
            "required": ["forget"],
            "properties": {name: {"description": role.description} for name, role in roles.items()},
        }
        conditions.append(
            {
                "if": {"properties": {"method": {"const": spec.name}}, "required": ["method"]},
                "then": {"properties": {"data": data, "settings": references[settings_type, "validation"]}},
            }
        )
    document = schema["$defs"].pop(RecipeDocument.__name__) | {"title": "patchkit recipe"}
    return {"$schema": _SchemaGenerator.schema_dialect, **document, "allOf": conditions, **schema}
