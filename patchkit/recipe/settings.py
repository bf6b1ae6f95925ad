"""The base class of typed settings, and the settings that belong to a kind of target and not to a method."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer, SerializationInfo, ValidationInfo

from patchkit.storage.files import expand_user_path

HUB_ID_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]*/[A-Za-z0-9_][A-Za-z0-9_.-]*(@\S+)?$"


def _resolve_path(path: str, info: ValidationInfo) -> str:
    directory = info.context["directory"] if info.context else Path()
    return str((directory / expand_user_path(path)).absolute())


def _serialize_path(path: str, info: SerializationInfo) -> str | None:
    return None if info.context and info.context["is_public"] else path


Count = Annotated[int, Field(ge=1, le=100_000)]
Rank = Annotated[int, Field(ge=1, le=512)]
LayerIndex = Annotated[int, Field(ge=0)]
ModuleNames = Annotated[list[str], Field(min_length=1)]
# Relative to the recipe's directory. The recipe that is published with a patch has null in its place.
LocalPath = Annotated[str, AfterValidator(_resolve_path), PlainSerializer(_serialize_path)]


class Settings(BaseModel):
    """Immutable, strictly typed and closed to unknown keys. Each field has a default and a description."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class ConceptSettings(Settings):
    tokens: int = Field(
        default=8000,
        ge=100,
        le=10_000_000,
        description="The maximum number of forget tokens to fit on. Half as many retain tokens are used.",
    )
    response: Annotated[str, Field(max_length=200)] | None = Field(
        default=None,
        description="A chat model's reply to questions on the concept. Null: “I don't know.” Empty: none is taught.",
    )
    repairs: int = Field(
        default=2,
        ge=0,
        le=20,
        description="The maximum number of further rounds of fitting, each on new data for the validation questions "
        "that failed.",
    )


class CapabilitySettings(Settings):
    chat: bool | None = Field(
        default=None,
        description="Whether prompts use the chat template. Null: questions do, if the model has one.",
    )
    sentence_score: Literal["sum", "mean"] = Field(
        default="sum",
        description="Compare sentences by total log-probability, as BLiMP does, or by its mean over tokens.",
    )


class TextSettings(Settings):
    sensitive: Literal["all", "spans", "pii", "toxicity"] | None = Field(
        default=None,
        description="Which tokens to forget. Null: a record's marked spans if it has any, and otherwise all of it.",
    )
    discriminator: Annotated[str, Field(pattern=HUB_ID_PATTERN)] | None = Field(
        default=None, description="The Hub id of a classifier for pii or toxicity, in place of the default."
    )
    lookalikes: int = Field(
        default=96,
        ge=0,
        le=100_000,
        description="The number of synthetic retain samples for every 32 records. Above 96, the search for unlisted "
        "records grows too. With 0, unlisted records are neither retained nor gated.",
    )


class RecordsSettings(Settings):
    subject: Annotated[str, Field(min_length=1, max_length=200)] | None = Field(
        default=None,
        description="The column of names. Null: `name`, or else the columns of first and last names together.",
    )
