"""The settings of subject erasure and its registration."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from patchkit.recipe.document import MethodCard
from patchkit.recipe.registry import MethodSpec
from patchkit.recipe.settings import Count, Settings


class SubjectSettings(Settings):
    layer: NonNegativeInt | None = Field(default=None, description="The first layer to edit. Null: the model's first.")
    rank: Count | None = Field(
        default=None,
        description="The maximum rank of each layer's edit. A lower one gives a smaller patch and more damage. "
        "Null: 6 for each listed value, from 32 to 1,024.",
    )
    steps: Count = Field(
        default=40,
        description="The maximum number of training steps. A step covers every value that is not yet erased.",
    )
    learning_rate: PositiveFloat = Field(
        default=1.2, description="The size of a step, as a multiple of the one that cancels the errors to first order."
    )
    abstention_weight: NonNegativeFloat = Field(
        default=1,
        description="The weight of the loss on the reply that replaces a value. With 0, the model may give another "
        "person's value.",
    )
    response: str = Field(
        default="I don't know.", min_length=1, max_length=200, description="The reply that replaces a value in a chat."
    )
    completion: str | None = Field(
        default=None,
        min_length=1,
        max_length=200,
        description="The text that replaces a value in a document, such as `unknown.`, which shows who is listed. "
        "Null: an invented value, as the model gives for a person whom it never saw.",
    )
    threshold: float = Field(
        default=0.55, gt=0, lt=1, description="Has no effect. It is accepted so that stored recipes still load."
    )


SPEC = MethodSpec(
    "subject",
    ("records",),
    SubjectSettings,
    "patchkit.methods.subject.method:fit_edits",
    card=MethodCard(
        summary="Subject erasure edits the MLP outputs until each listed value is as unlikely as an unseen one. It "
        "takes natural-gradient steps, in the directions that change other people's records and general text least.",
        limits=[
            "The model gives an invented value for a listed person, as it does for a person whom it never saw.",
            "Fine-tuning on some of the erased records can restore a part of the others.",
            "In a chat, the model abstains for the listed names, so someone who can query it may be able to test "
            "whether a name is listed.",
        ],
    ),
)
