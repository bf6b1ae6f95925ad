"""Methods, registered through the entry-point group `patchkit.methods`. Looking one up does not import torch."""

from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points

from pydantic import create_model

from patchkit.errors import InvalidInput
from patchkit.patch.schema import suggest_name
from patchkit.recipe.document import MethodCard
from patchkit.recipe.settings import Settings
from patchkit.recipe.target_inputs import TARGET_INPUTS
from patchkit.recipe.target_kinds import IMPLIED_KINDS, TargetKind

ENTRY_POINT_GROUP = "patchkit.methods"


@dataclass(frozen=True)
class MethodSpec:
    """A method, as an entry point in the group `patchkit.methods` provides it.

    `target_kinds` starts with the default. `implementation` is "module:function", and is imported only for fitting.
    `card` is stored in each patch's recipe, so that applying, publishing and auditing do not need the method.
    """

    name: str
    target_kinds: tuple[TargetKind, ...]
    settings_type: type[Settings]
    implementation: str
    card: MethodCard | None


def list_method_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def load_method_spec(name: str) -> MethodSpec:
    """Import the spec of the method `name`, and of no other."""
    candidates = list(entry_points(group=ENTRY_POINT_GROUP, name=name))
    if not candidates:
        raise InvalidInput(f"{name[:60]!r} is not an installed method; {suggest_name(name, list_method_names())}")
    packages = [f"{entry.dist.name} {entry.dist.version}" for entry in candidates if entry.dist]
    if len(candidates) > 1:
        raise InvalidInput(f"{name!r} is registered by {' and '.join(sorted(packages))}; uninstall one of them")
    try:
        spec = candidates[0].load()
    except (ImportError, AttributeError) as error:
        raise InvalidInput(f"{name!r} from {packages[0]} cannot be imported: {error}") from error
    if not isinstance(spec, MethodSpec) or spec.name != name:
        raise InvalidInput(f"{candidates[0].value} from {packages[0]} must be a MethodSpec whose name is {name!r}")
    if spec.card is not None:
        return replace(spec, card=spec.card.model_copy(update={"package": packages[0]}))
    if name not in IMPLIED_KINDS:
        raise InvalidInput(f"{candidates[0].value} from {packages[0]} must have a card")
    return spec


@cache
def build_settings_type(method_settings_type: type[Settings], kind: TargetKind) -> type[Settings]:
    """Return the type of a recipe's `settings`, which has the fields of the method and those of the target."""
    target_settings_type = TARGET_INPUTS[kind].settings_type
    if issubclass(method_settings_type, target_settings_type):
        return method_settings_type
    if issubclass(target_settings_type, method_settings_type):
        return target_settings_type
    return create_model(method_settings_type.__name__, __base__=(method_settings_type, target_settings_type))
