"""The kinds of target, each with its data splits and its test probes."""

from collections.abc import Callable

from patchkit.recipe.recipe import Recipe
from patchkit.recipe.target_kinds import TargetKind
from patchkit.runtime.loading import LanguageModel
from patchkit.targets.base import GeneralSplits, Target
from patchkit.targets.capability import CapabilityTarget
from patchkit.targets.concept import ConceptTarget
from patchkit.targets.records.target import RecordsTarget
from patchkit.targets.text import TextTarget

_TARGET_TYPES: dict[TargetKind, Callable[[LanguageModel, Recipe, GeneralSplits], Target]] = {
    "concept": ConceptTarget,
    "capability": CapabilityTarget,
    "text": TextTarget,
    "records": RecordsTarget,
}


def build_target(lm: LanguageModel, recipe: Recipe, general: GeneralSplits) -> Target:
    return _TARGET_TYPES[recipe.target_kind](lm, recipe, general)
