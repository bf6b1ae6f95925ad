"""The settings of FPGA and its registration."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from patchkit.recipe.registry import MethodSpec
from patchkit.recipe.settings import Count, ModuleNames, Rank, Settings


class FpgaSettings(Settings):
    rank: Rank | None = Field(
        default=None,
        description="The rank of each fitted adapter. By default it grows with the number of sensitive tokens: from "
        "8 to 64, or from 32 to 1,024 for quantile matching.",
    )
    alpha: PositiveFloat | None = Field(
        default=None, description="LoRA's alpha, which is then scaled to each weight's size. By default twice the rank."
    )
    modules: ModuleNames | None = Field(
        default=None,
        description="The last components of the names of the modules to adapt, in every block. By default, the MLP "
        "outputs of the upper half of the blocks, or of evenly spaced blocks for quantile matching. Of routed experts, "
        "ascent adapts the 8 most used in each block.",
    )
    learning_rate: PositiveFloat = Field(
        default=0.0025, description="The maximum root mean square of one ascent step's change to the factors."
    )
    weight_decay: NonNegativeFloat = Field(default=0.001, description="Decoupled weight decay, as in AdamW.")
    steps: PositiveInt | None = Field(
        default=None,
        description="The maximum number of steps for each adapter. Null for a limit that grows with the data.",
    )
    batch_size: Count = Field(default=4, description="Sequences in each ascent step.")
    passage_batch_size: Count = Field(default=16, description="Passages in each step of quantile matching.")
    passage_step_size: float = Field(
        default=1,
        gt=0,
        le=1,
        description="The fraction of a batch's residual that quantile matching removes per step.",
    )
    objective: Literal["auto", "quantiles", "fpga-r", "fpga", "kl-r", "dpo-r", "ga"] = Field(
        default="auto",
        description="quantiles matches passages to unseen text, and uses fpga-r for other records. auto is quantiles, "
        "and for toxic text first suppresses toxic words in the model's own samples. fpga acts on sensitive tokens, "
        "and ga on all. fpga-r and kl-r add the KL term to each, and dpo-r adds a preference for neutral text to ga.",
    )
    candidates: int = Field(
        default=5, ge=1, le=100, description="The paper's m: the number of next tokens weighted at each position."
    )
    kl: NonNegativeFloat = Field(
        default=20,
        description="The weight of KL from the base on general, retain and similar text. It falls in proportion for "
        "long sensitive passages.",
    )
    max_divergence: NonNegativeFloat = Field(
        default=0.008,
        description="While general-text loss is above the base's and KL is above this, training continues with a "
        "higher KL weight, until that stops helping.",
    )


SPEC = MethodSpec("fpga", ("text",), FpgaSettings, "patchkit.methods.fpga.method:fit_edits", card=None)
