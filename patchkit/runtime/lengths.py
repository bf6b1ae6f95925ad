"""The sequence lengths at which a model's behavior changes, from its config. A short probe cannot show them."""

import re
from dataclasses import dataclass
from typing import Any

# For a model that states no limit, such as a state-space model or one with ALiBi.
DEFAULT_CONTEXT_LENGTH = 2**20
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# Sliding windows, chunked attention, and sparse attention over the top-k keys.
_WINDOW_KEY = re.compile(r"(window|window_size|window_length|attention_chunk_size|index_topk)$")


@dataclass(frozen=True)
class LengthLimits:
    context_length: int
    # The longest sequence in which every token attends to all earlier ones.
    window_length: int
    # A pass with a longer sequence uses other RoPE frequencies for all of its tokens (LongRoPE). Dynamic NTK scaling
    # starts only past `context_length`.
    rope_threshold: int


def read_length_limits(config: Any) -> LengthLimits:
    """Read the limits from a language model's `config`. One that does not apply equals `context_length`."""
    context_lengths = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    context_length = next(filter(_is_length, context_lengths), None) or DEFAULT_CONTEXT_LENGTH
    values = config.to_dict()
    windows = [
        length
        for key, value in values.items()
        if _WINDOW_KEY.search(key)
        for length in (value if isinstance(value, list) else [value])
        if _is_length(length)
    ]
    rope = values.get("rope_parameters") or {}
    # The parameters are either one mapping, or one per layer type.
    thresholds = [
        parameters["original_max_position_embeddings"]
        for parameters in (rope, *rope.values())
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope"
    ]
    return LengthLimits(context_length, min([context_length, *windows]), min([context_length, *thresholds]))


def _is_length(value: Any) -> bool:
    return type(value) is int and value > 0
