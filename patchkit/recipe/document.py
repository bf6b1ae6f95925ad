"""The members of a recipe that do not depend on its method. An audit validates only these."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag

from patchkit.errors import InvalidInput
from patchkit.patch.schema import list_version_errors, require_no_errors
from patchkit.recipe.settings import Settings
from patchkit.recipe.target_kinds import IMPLIED_KINDS, TargetKind
from patchkit.recipe.validation import list_model_errors

RECIPE_VERSION = 1
METHOD_NAME_PATTERN = r"^[a-z][a-z0-9_-]{0,39}$"
_LINE_PATTERN = r"^[^\u0000-\u001f\u007f-\u009f]*$"


def _require_nonempty(value: str) -> str:
    if not value:
        raise ValueError("must not be empty")
    return value


# `min_length` would reject the surrogate escapes with which Python represents a file name that is not UTF-8.
_NonEmpty = Annotated[str, AfterValidator(_require_nonempty), Field(json_schema_extra={"minLength": 1})]
_Paragraph = Annotated[str, Field(min_length=1, max_length=1000)]


class MethodCard(Settings):
    """What a model card says about a method. It is plain text, and is escaped."""

    summary: _Paragraph = Field(description="One or two sentences on how the method edits a model.")
    limits: list[_Paragraph] = Field(default=[], max_length=20, description="The method's known limitations.")
    # Without a backtick, it cannot close the card's code block.
    citation: Annotated[str, Field(max_length=2000, pattern="^[^`]*$")] | None = Field(
        default=None, description="A BibTeX entry."
    )
    package: _Paragraph | None = Field(default=None, description="The distribution and version that provided it.")


class DataDigest(Settings):
    """Data that is pinned by a digest of its records."""

    digest: str = Field(pattern="^blake3(-keyed)?:[0-9a-f]{64}$")
    items: int = Field(ge=1)
    records: list[str] = Field(default=[], description="For a private target, a keyed digest of each record.")


DataSource = Annotated[
    Annotated[_NonEmpty, Tag("<path>")] | Annotated[DataDigest, Tag("<digest>")],
    Discriminator(lambda source: "<digest>" if isinstance(source, dict) else "<path>"),
]


class GateLimits(Settings):
    """Limits on a measurement's score. An omitted one has the gate policy's value."""

    min: float = Field(default_factory=float)
    max: float = Field(default_factory=float)
    min_items: int = Field(default_factory=int, ge=1)


class RecipeDocument(Settings):
    """How to compute a patch."""

    schema_uri: str | None = Field(default=None, alias="$schema", description="For editors. patchkit ignores it.")
    version: Literal[1] = Field(default=1, description="The recipe format's version.")
    name: str = Field(
        min_length=1,
        max_length=200,
        pattern=_LINE_PATTERN,
        description="The patch's public label. For a concept, its name.",
    )
    method: str = Field(pattern=METHOD_NAME_PATTERN, description="A built-in method, or one from a plug-in.")
    target: TargetKind | None = Field(
        default=None, description="The kind of target. By default, the first that the method supports."
    )
    model: _NonEmpty | None = Field(default=None, description="A directory, or a Hub id with an optional @revision.")
    after: _NonEmpty | None = Field(
        default=None, description="An earlier patch to build on. A resolved recipe gives its id."
    )
    includes_private: bool = Field(
        default=False,
        description="Set in a resolved recipe: whether the earlier patch, or a patch that the base holds, erases a "
        "private target.",
    )
    card: MethodCard | None = Field(default=None, description="Set in a resolved recipe: the method's description.")
    rebased_from: list[str] = Field(
        default=[], description="Set in a resolved recipe: the ids of the patches from which `rebase` carried this one."
    )
    base_fingerprint: dict[str, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = Field(
        default={},
        max_length=32,
        description="Set in a resolved recipe: by tensor, 256 bits with which `rebase` recognizes a copy of the base.",
    )
    seed: int = Field(default=0, ge=0, le=2**32 - 1, description="Seeds splits, batches and sampling.")
    data: dict[str, DataSource] = Field(
        description="By role: a path, hf://datasets/OWNER/NAME[@REVISION]/FILE or, in a resolved recipe, a digest."
    )
    settings: dict[str, Any] = Field(default={}, description="The settings of the target and of the method.")
    gates: dict[str, GateLimits] = Field(
        default={}, description="Limits that replace the gate policy's defaults, by the gate's name."
    )


def list_document_errors(document: Any) -> list[str]:
    return list_version_errors(document, RECIPE_VERSION) or list_model_errors(RecipeDocument, document)


def require_resolved_recipe(document: Any, file_name: str) -> None:
    """Validate a recipe that is stored with a patch, whether or not its method is installed."""
    errors = list_document_errors(document)
    if not errors:
        required_members = () if document["method"] in IMPLIED_KINDS else ("target", "card")
        errors = [f"{member}: missing" for member in required_members if document.get(member) is None]
        if document["data"].keys().isdisjoint(("forget", "generated")):
            errors.append("data.forget: missing")
    require_no_errors(errors, file_name)
    if not all(isinstance(source, dict) for source in document["data"].values()):
        raise InvalidInput(f"{file_name} is not a resolved recipe: it must name its data by digest.")
