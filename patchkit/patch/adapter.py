"""The portable PEFT form of low-rank edits: one rank, `lora_alpha` equal to it, and any scale folded into B."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np

from patchkit.patch.edits import Edit, LowRank

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


def is_low_rank(edits: Sequence[Edit]) -> TypeGuard[Sequence[LowRank]]:
    """Whether every edit is a low-rank one to a layer that PEFT can adapt."""
    return all(isinstance(edit, LowRank) and edit.module for edit in edits)


def is_portable(edits: Sequence[Edit]) -> TypeGuard[Sequence[LowRank]]:
    return (
        is_low_rank(edits)
        and len({len(edit.a) for edit in edits}) == 1
        and len({edit.tensor for edit in edits}) == len({edit.module for edit in edits}) == len(edits)
    )


def make_portable(edits: Sequence[LowRank]) -> list[LowRank]:
    """Stack the factors of edits to the same tensor, then pad all with zeros to the largest rank."""
    merged = merge_edits(edits)
    rank = max(len(edit.a) for edit in merged)
    return [pad_rank(edit, rank) for edit in merged]


def merge_edits(edits: Sequence[LowRank]) -> list[LowRank]:
    """Concatenate the factors of edits to the same matrix, which must agree in `transposed`."""
    merged: dict[tuple[str, int | None], LowRank] = {}
    for edit in edits:
        earlier = merged.get((edit.tensor, edit.expert))
        if earlier:
            edit = replace(edit, a=np.vstack([earlier.a, edit.a]), b=np.hstack([earlier.b, edit.b]))
        merged[edit.tensor, edit.expert] = edit
    return list(merged.values())


def pad_rank(edit: LowRank, rank: int) -> LowRank:
    padding = (0, rank - len(edit.a))
    return replace(edit, a=np.pad(edit.a, (padding, (0, 0))), b=np.pad(edit.b, ((0, 0), padding)))


def get_factor_key(edit: LowRank, factor: str) -> str:
    """Return PEFT's key for factor "a" or "b"."""
    return f"base_model.model.{edit.module}.lora_{factor.upper()}.weight"


def build_adapter_config(
    edits: Sequence[LowRank], repository: str | None, commit: str | None, rank: int | None = None
) -> dict[str, Any]:
    """Return the config of portable edits. Readers require exactly this, so it is part of the format.

    `rank` is that of the first edit by default.
    """
    rank = rank or len(edits[0].a)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository,
        "revision": commit,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0,
        "target_modules": sorted(str(edit.module) for edit in edits),
        "fan_in_fan_out": any(edit.transposed for edit in edits),
        "bias": "none",
        "inference_mode": True,
    }
