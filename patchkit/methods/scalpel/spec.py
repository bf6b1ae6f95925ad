"""The settings of SCALPEL and its registration."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from patchkit.recipe.registry import MethodSpec
from patchkit.recipe.settings import CapabilitySettings, Count, ModuleNames, Rank


class ScalpelSettings(CapabilitySettings):
    rank: Rank = Field(default=2, description="The adapter's rank.")
    alpha: PositiveFloat = Field(default=16, description="LoRA's alpha. The adapter is scaled by alpha / rank.")
    modules: ModuleNames | None = Field(
        default=None,
        description="The last components of the names of the modules to adapt. Null for the linear layers of every "
        "block. Of routed experts, the 8 most used in each block are adapted.",
    )
    layer_fraction: float = Field(
        default=1,
        gt=0,
        le=1,
        description="The fraction of the layers to adapt, from the first, and at least six. 1 is the paper's method.",
    )
    learning_rate: PositiveFloat = Field(default=0.001, description="AdamW's learning rate.")
    weight_decay: NonNegativeFloat = Field(default=0.001, description="AdamW's weight decay.")
    steps: Count = Field(
        default=40,
        description="The steps in a round. Up to three rounds run, while accuracy is more than 0.07 from "
        "chance or correct answers are generated.",
    )
    batch_size: Count = Field(default=16, description="Pairs in each step.")
    text_reg: NonNegativeFloat = Field(default=30, description="The weight of TextReg.")
    norm_reg: NonNegativeFloat = Field(default=0.01, description="The weight of NormReg.")
    sparsity_reg: NonNegativeFloat = Field(default=0.001, description="The weight of SparsityReg.")
    kl: NonNegativeFloat = Field(
        default=20, description="The weight of KL from the base on general text. Built-in prompts get a quarter of it."
    )
    keep: NonNegativeFloat = Field(default=10, description="The weight of KL from the base on the retain pairs.")
    generation: NonNegativeFloat = Field(
        default=0.5, description="The weight of the hinge loss that stops greedy decoding from choosing an option."
    )
    examples: NonNegativeInt = Field(
        default=3, description="Train each pair after up to this many in-context examples. 0 is the paper's method."
    )
    gap_noise: NonNegativeFloat = Field(
        default=2,
        description="For pairs with prompts: the RMS, in nats, of the random targets for the gaps between options. "
        "0 is the paper's method.",
    )
    whiten: bool = Field(
        default=False,
        description="Damp the gradient in the input directions that general text shares. False is the paper's method.",
    )
    saturation: NonNegativeFloat = Field(
        default=30,
        description="The length of the vector that a few neurons write where they detect the task, as a multiple of "
        "the residual stream's. 0 adds no neuron, as in the paper, and so does setting `modules` or `top_modules`.",
    )
    top_modules: PositiveInt | None = Field(
        default=None, description="Train again on only this many modules, those with the largest update. Null for all."
    )


SPEC = MethodSpec("scalpel", ("capability",), ScalpelSettings, "patchkit.methods.scalpel.method:fit_edits", card=None)
