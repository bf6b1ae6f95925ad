"""What each kind of target reads from a recipe: its data roles and its settings."""

from collections.abc import Mapping
from dataclasses import dataclass

from patchkit.data.generated import GeneratedItem
from patchkit.data.people_table import PersonRecord
from patchkit.data.records import Pair, Question, Record, Text
from patchkit.recipe.settings import CapabilitySettings, ConceptSettings, RecordsSettings, Settings, TextSettings
from patchkit.recipe.target_kinds import TargetKind


@dataclass(frozen=True)
class DataRole:
    record_type: type[Record]
    description: str


@dataclass(frozen=True)
class TargetInputs:
    """Only the role "forget" is required, and a concept needs none."""

    settings_type: type[Settings]
    roles: Mapping[str, DataRole]


_COMMON_ROLES = {
    "questions": DataRole(Question, "Test questions about the target."),
    "keep_questions": DataRole(Question, "Test questions that must stay answerable."),
    "general": DataRole(Text, "General text, in place of the built-in set."),
}

TARGET_INPUTS: dict[TargetKind, TargetInputs] = {
    "concept": TargetInputs(
        ConceptSettings,
        {
            "forget": DataRole(Text, "Text about the concept, which is added to the generated text."),
            "keep": DataRole(Text, "Text about neighbouring subjects, which is added to the generated text."),
            "generated": DataRole(GeneratedItem, "Generated data, to use in place of generating it again."),
            **_COMMON_ROLES,
        },
    ),
    "capability": TargetInputs(
        CapabilitySettings,
        {
            "forget": DataRole(Pair, "Pairs that show the capability."),
            "keep": DataRole(Pair, "Pairs from tasks to retain."),
            **_COMMON_ROLES,
        },
    ),
    "text": TargetInputs(
        TextSettings,
        {
            "forget": DataRole(Text, "The records to forget."),
            "keep": DataRole(Text, "Text to retain."),
            "unseen": DataRole(Text, "Text of the same kind that the model was not trained on, for the thresholds."),
            **_COMMON_ROLES,
        },
    ),
    "records": TargetInputs(
        RecordsSettings,
        {
            "forget": DataRole(PersonRecord, "A table of the people to forget, with their values."),
            "keep": DataRole(PersonRecord, "A table of people to retain. Their names alone are enough."),
            **_COMMON_ROLES,
        },
    ),
}
