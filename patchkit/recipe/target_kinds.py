"""The kinds of target. Privacy, data splits and gates depend on the kind, and never on the method."""

from collections.abc import Mapping
from typing import Any, Literal

TargetKind = Literal["concept", "capability", "text", "records"]

# For these kinds, the data, its unkeyed digests and the patch's weights all reveal what was erased.
PRIVATE_KINDS: frozenset[TargetKind] = frozenset({"text", "records"})
# A resolved recipe of these methods may omit `target` and `card`. Their card text is in cards/METHOD.md.j2.
IMPLIED_KINDS: dict[str, TargetKind] = {"pisces": "concept", "scalpel": "capability", "fpga": "text"}


def get_recipe_target_kind(recipe: Mapping[str, Any]) -> TargetKind:
    """Return the kind of a valid resolved `recipe`, without importing its method."""
    return IMPLIED_KINDS.get(recipe["method"]) or recipe["target"]


def is_private_recipe(recipe: Mapping[str, Any]) -> bool:
    """Whether the patch that was computed from the resolved `recipe` holds the erasure of a private target.

    A recipe with `after` and without `includes_private` does not describe its earlier patches, so it is private.
    """
    if get_recipe_target_kind(recipe) in PRIVATE_KINDS:
        return True
    return recipe.get("includes_private", recipe.get("after") is not None)
