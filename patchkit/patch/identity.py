"""The identity of a model. These rules are part of the patch format and cannot change."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from patchkit.storage.digests import digest_json

_WRAPPERS = re.compile(r"^(?:(?:model|transformer|gpt_neox|language_model)\.)+")
_BUFFERS = re.compile(r"(?:^|\.)(?:(?:attn|attention)\.(?:masked_)?bias|rotary_emb\.inv_freq|position_ids)$")
HEADS = ("lm_head.weight", "embed_out.weight")


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...]
    digest: str

    def to_json(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "shape": list(self.shape), "digest": self.digest}


def get_canonical_name(key: str) -> str:
    """Remove the wrapper prefixes that differ between ways of saving one model."""
    return _WRAPPERS.sub("", key)


def is_buffer(name: str) -> bool:
    """Whether this is a mask or position table, which some savers store and others do not."""
    return _BUFFERS.search(name) is not None


def select_parameters(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Return the canonically named `tensors` without buffers, and without an output head that copies another tensor."""
    body = {name: info for name, info in tensors.items() if name not in HEADS and not is_buffer(name)}
    heads = {name: tensors[name] for name in HEADS if name in tensors and tensors[name] not in body.values()}
    return dict(sorted((body | heads).items()))


def compute_identity(tensors: Mapping[str, TensorInfo]) -> str:
    return digest_json({name: info.to_json() for name, info in select_parameters(tensors).items()})
