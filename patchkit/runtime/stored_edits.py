"""Translating edits to a loaded model's parameters into edits to the tensors that its checkpoint stores."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from patchkit.checkpoint.placement import convert_to_stored_edits
from patchkit.errors import Refused
from patchkit.patch.edits import AddRows, Edit, LowRank
from patchkit.patch.manifest import Base
from patchkit.runtime.conversion import WeightIndex


class EditTranslator:
    """Maps the parameters of `model` to the tensors of `base`. Create it before an adapter wraps any module."""

    def __init__(self, model: Any, base: Base) -> None:
        self._placements = WeightIndex(model).group_placements(base.tensors)
        self._linear_modules = {
            f"{name}.weight": name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)
        }

    def is_editable(self, parameter_name: str) -> bool:
        """False for a tied head, and for a parameter that transformers splits or permutes on loading."""
        return parameter_name in self._placements

    def get_stored_names(self, parameter_name: str) -> list[str]:
        """Return the canonical names of the tensors that an editable parameter is loaded from."""
        return list(self._placements.get(parameter_name, ()))

    def convert_edits(self, edits: Iterable[AddRows | LowRank]) -> list[Edit]:
        """Return the stored edits for `edits`, whose `tensor`, `expert` and layout are those of the loaded model."""
        return [stored_edit for edit in edits for stored_edit in self._convert_edit(edit)]

    def _convert_edit(self, edit: AddRows | LowRank) -> Iterator[Edit]:
        if not self.is_editable(edit.tensor):
            raise Refused(f"The parameter {edit.tensor} is not a view of stored tensors, so a patch cannot edit it.")
        if isinstance(edit, LowRank):
            edit = replace(edit, module=self._linear_modules.get(edit.tensor))
        return convert_to_stored_edits(edit, self._placements[edit.tensor])
