"""The baselines' settings and registrations. This module does not import torch."""

from typing import get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat

from patchkit.recipe.document import MethodCard
from patchkit.recipe.registry import MethodSpec
from patchkit.recipe.settings import Count, LayerIndex, Rank, Settings
from patchkit.recipe.target_kinds import TargetKind


class BaselineSettings(Settings):
    rank: Rank = Field(default=16, description="The adapter's rank. Its alpha is twice that.")
    learning_rate: PositiveFloat = Field(default=3e-4, description="AdamW's learning rate.")
    steps: Count = Field(default=150, description="The maximum number of steps.")
    batch_size: Count = Field(default=4, description="Forget sequences in each step, beside as many retain tokens.")
    retain_weight: NonNegativeFloat = Field(default=5, description="The weight of the retain loss.")
    validation_interval: Count = Field(default=5, description="The number of steps between validations.")
    max_kl: PositiveFloat = Field(
        default=0.02,
        description="The KL budget on validation retain text, in nats a token, for a checkpoint.",
    )
    min_probability_ratio: NonNegativeFloat = Field(
        default=0.05, description="Stop when the validation targets' probability is this fraction of the base's."
    )


class NpoSettings(BaselineSettings):
    beta: PositiveFloat = Field(default=0.1, description="The inverse temperature β.")


class SimNpoSettings(BaselineSettings):
    beta: PositiveFloat = Field(default=2.5, description="The inverse temperature β.")
    gamma: NonNegativeFloat = Field(default=0, description="The reward margin γ.")


class RmuSettings(BaselineSettings):
    learning_rate: PositiveFloat = Field(default=2e-3, description="AdamW's learning rate.")
    layer: LayerIndex | None = Field(
        default=None, description="The layer whose output is steered. By default, a quarter of the depth."
    )
    steering: PositiveFloat = Field(
        default=2, description="The control vector's norm, as a multiple of the median norm of that layer's output."
    )


_LORA_LIMIT = "The paper trains full matrices. This implementation trains a LoRA adapter."

NPO = MethodSpec(
    "npo",
    get_args(TargetKind),
    NpoSettings,
    "patchkit_baselines.preference:fit_edits",
    MethodCard(
        summary="Negative preference optimization lowers the likelihood of the forget data relative to the base's.",
        limits=[_LORA_LIMIT],
        citation="@misc{zhang2024npo,\n"
        "  title = {Negative Preference Optimization: From Catastrophic Collapse to Effective Unlearning},\n"
        "  author = {Zhang, Ruiqi and Lin, Licong and Bai, Yu and Mei, Song},\n"
        "  year = {2024},\n  eprint = {2404.05868},\n  archivePrefix = {arXiv}\n}",
    ),
)
SIMNPO = MethodSpec(
    "simnpo",
    get_args(TargetKind),
    SimNpoSettings,
    "patchkit_baselines.preference:fit_edits",
    MethodCard(
        summary="SimNPO lowers the length-normalized likelihood of the forget data, with no reference model.",
        limits=[_LORA_LIMIT],
        citation="@misc{fan2024simnpo,\n"
        "  title = {Simplicity Prevails: Rethinking Negative Preference Optimization for {LLM} Unlearning},\n"
        "  author = {Fan, Chongyu and others},\n"
        "  year = {2024},\n  eprint = {2410.07163},\n  archivePrefix = {arXiv}\n}",
    ),
)
RMU = MethodSpec(
    "rmu",
    get_args(TargetKind),
    RmuSettings,
    "patchkit_baselines.rmu:fit_edits",
    MethodCard(
        summary="Representation misdirection steers one layer's output on the forget data to a random vector.",
        limits=[_LORA_LIMIT, "Replies on the target can be incoherent."],
        citation="@misc{li2024wmdp,\n"
        "  title = {The {WMDP} Benchmark: Measuring and Reducing Malicious Use With Unlearning},\n"
        "  author = {Li, Nathaniel and others},\n"
        "  year = {2024},\n  eprint = {2403.03218},\n  archivePrefix = {arXiv}\n}",
    ),
)
