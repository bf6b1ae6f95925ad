"""Mapping a patch's tensor names to the parameters of a loaded model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from patchkit.errors import InvalidInput, require_extra
from patchkit.patch.edits import Edit, Untie, get_untied_sources, group_by_tensor
from patchkit.patch.identity import HEADS
from patchkit.patch.manifest import Base
from patchkit.runtime.conversion import UneditableTensor, WeightIndex

with require_extra("compute"):
    from torch import Tensor, nn


def iterate_edit_targets(
    model: nn.Module, edits: Sequence[Edit], base: Base, undo: ExitStack
) -> Iterator[tuple[str, str, Sequence[Edit], Tensor]]:
    """Untie what the edits untie. Then yield each edited tensor's name, its base tensor, its edits and its weight.

    Tensors that the model's class does not load are skipped, as they would be when loading a patched directory.
    """
    sources = get_untied_sources(edits)
    if sources:
        _untie_head(model, undo)
    index = WeightIndex(model)
    dropped_names = index.find_dropped_tensors(base.tensors)
    copied_head = None if sources else find_copied_head(model, base, index)
    for name, group in group_by_tensor(edits).items():
        if name in dropped_names:
            continue
        source = sources.get(name, name)
        stored_shape = base.tensors[source].shape
        weights = [index.get_view(name, stored_shape)]
        if copied_head is not None and copied_head[1] is weights[0]:
            weights.append(copied_head[0])
        for weight in weights:
            if weight.is_meta or weight.dtype.itemsize < 2 or weight.shape != stored_shape:
                raise UneditableTensor(
                    f"{name} is quantized, offloaded or resized in this model. Use `patchkit apply` first."
                )
            yield name, source, [edit for edit in group if not isinstance(edit, Untie)], weight.detach()


def find_copied_head(model: Any, base: Base, index: WeightIndex) -> tuple[Tensor, Tensor] | None:
    """Return the head and the embedding, if the base counts them as one tensor but this model keeps two."""
    head = model.get_output_embeddings()
    if head is None or base.tensors.keys() & HEADS:
        return None
    embedding = model.get_input_embeddings()
    # A head with a name outside HEADS is always one of the base's own tensors, or else tied.
    if head.weight is embedding.weight or not any(index.find_owner(name) is head.weight for name in HEADS):
        return None
    return head.weight, embedding.weight


def _untie_head(model: Any, undo: ExitStack) -> None:
    head = model.get_output_embeddings()
    if head is None:
        raise InvalidInput("The patch unties the output head, and this model was loaded without one.")
    changes = [
        (head, "weight", nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)),
        (model.config, "tie_word_embeddings", False),
        (model.config.get_text_config(), "tie_word_embeddings", False),
        (model, "all_tied_weights_keys", {}),
    ]
    for owner, attribute, value in changes:
        undo.callback(setattr, owner, attribute, getattr(owner, attribute, None))
        setattr(owner, attribute, value)
