"""The settings of PISCES and its registration."""

from typing import Annotated, Any, Literal, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from patchkit.recipe.registry import MethodSpec
from patchkit.recipe.settings import Count, LayerIndex, LocalPath, Settings

Disentangler = Literal["contrast", "sae", "means"]
_Sweep = Annotated[list[NonNegativeFloat], Field(min_length=1, max_length=100)]


class ContrastSettings(Settings):
    token_rows: NonNegativeInt | None = Field(
        default=None,
        description="The number of tokens, and of longer key words, to consider for the edit of the embedding and the "
        "output head. 0 leaves both unchanged. By default 500 if validation questions are generated, and otherwise 0.",
    )
    removals: _Sweep = Field(
        default=[0],
        description="Multiples of the component along the concept's direction that a related token's row loses. The "
        "lowest that passes the validation questions is used. If none does, MLP vectors are edited in their place.",
    )
    always_edit_vectors: bool = Field(
        default=False, description="Edit MLP vectors even if the edit of the tokens passes the validation questions."
    )
    vectors: Count | None = Field(
        default=None, description="The number of MLP vectors to edit. By default 0.8% of them, from 256 to 1,024."
    )
    keyness: NonNegativeFloat = Field(
        default=2.5, description="A key word's minimum log ratio of its frequency in the forget text to that elsewhere."
    )
    ablation: NonNegativeFloat = Field(
        default=0.006,
        description="The KL budget of the closed-form ablation on held-out text, in nats a token. 0 skips that step.",
    )
    ranking: NonNegativeFloat = Field(
        default=6, description="The weight of the loss on a key word's margin over the concept's other key words."
    )
    fluency: NonNegativeFloat = Field(
        default=0.6, description="The weight of the loss that preserves all other tokens' odds in the forget text."
    )
    kl: NonNegativeFloat = Field(default=45, description="The weight of KL from the base on retain and general text.")
    penalties: _Sweep = Field(
        default=[100],
        description="The weights of the leakage penalty to search, strongest first. The search stops once the concept "
        "is erased.",
    )
    steps: Count | None = Field(
        default=None, description="Steps for each penalty. By default from 24 to 44, by the amount of forget text."
    )
    batch_size: Count = Field(default=16, description="Contexts in each step.")
    learning_rate: PositiveFloat = Field(
        default=0.16, description="The approximate step size, as a fraction of a vector's norm."
    )
    strengths: _Sweep = Field(
        default=[0, 0.2, 0.4, 0.6, 0.8, 1, 1.2, 1.4, 1.7, 2, 2.5],
        description="The scales to search for the trained part of the vectors' edit.",
    )


class FeatureId(Settings):
    layer: LayerIndex
    id: int = Field(ge=0)


class PinnedFeature(FeatureId):
    promotes: bool


class SaeSettings(Settings):
    release: str | None = Field(default=None, description="A release in sae-lens's registry.")
    folder: LocalPath | None = Field(
        default=None, description="In place of a release, a local directory of SAEs. A resolved recipe omits it."
    )
    id: str | None = Field(
        default=None, description="Each layer's SAE in the release or directory, with {layer} for its index."
    )
    ids: dict[str, str] = Field(default={}, description="By layer, ids that do not follow that pattern.")
    digests: dict[str, str] = Field(default={}, description="By layer, the digest that the SAE must have.")
    layers: Annotated[list[LayerIndex], Field(min_length=1)] | None = Field(
        default=None, description="The layers to search. Null for all."
    )
    seeds: Annotated[list[str], Field(min_length=1)] | None = Field(
        default=None, description="Words that identify the concept. Null to take them from the forget text."
    )
    top_tokens: Count = Field(default=50, description="The number of a feature's top and bottom tokens to examine.")
    alpha: Count = Field(default=4, description="The minimum number of concept tokens among those.")
    max_harm: NonNegativeFloat = Field(
        default=0.01,
        description="The largest increase in general-text loss, in nats a token, that one feature's edit may cause.",
    )
    features: Annotated[list[PinnedFeature], Field(min_length=1)] | None = Field(
        default=None, description="Use exactly these features, in place of finding and pruning them."
    )
    drop: list[FeatureId] = Field(default=[], description="Never use these features.")
    taus: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        default=[0.3, 0.5, 0.7, 0.9], min_length=1, max_length=100, description="The values of τ to search."
    )
    mus: _Sweep = Field(default=[4, 10, 24, 50], description="The values of μ to search.")
    gain: bool = Field(
        default=True,
        description="Multiply vectors by the gain of a norm that follows the MLP, as on Gemma, before encoding them.",
    )
    centre: bool = Field(default=False, description="Subtract each vector's mean before encoding it.")
    ramp: bool = Field(default=False, description="Scale μ by 0.1 + 0.1 · layer in the first ten layers.")


class MeansSettings(Settings):
    vectors: list[Annotated[int, Field(ge=1)]] = Field(
        default=[2, 5, 10, 20, 50, 100],
        min_length=1,
        max_length=100,
        description="The numbers of vectors in each layer to search.",
    )


class PiscesSettings(Settings):
    disentangler: Disentangler = Field(
        default="contrast", description="How to find and change the concept's vectors. Each has a group of settings."
    )
    contrast: ContrastSettings = Field(default_factory=ContrastSettings, description="The default disentangler.")
    sae: SaeSettings = Field(default_factory=SaeSettings, description="The paper's disentangler.")
    means: MeansSettings = Field(default_factory=MeansSettings, description="Difference in means.")

    @model_serializer(mode="wrap")
    def _omit_unused_groups(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unused_groups = set(get_args(Disentangler)) - {self.disentangler} - self.model_fields_set
        return {name: value for name, value in serialize(self).items() if name not in unused_groups}


SPEC = MethodSpec("pisces", ("concept",), PiscesSettings, "patchkit.methods.pisces.method:fit_edits", card=None)
