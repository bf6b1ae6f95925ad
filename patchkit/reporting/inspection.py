"""The result of inspecting patches."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

from patchkit.patch.manifest import format_title

_EXPERT_INDEX = re.compile(r"(?<=experts)\.\d+")


@dataclass(frozen=True)
class Change:
    """One edited tensor. `norm` is the Frobenius norm of what is added to it, or None if it is only replaced."""

    tensor: str
    layer: int | None
    module: str
    kinds: list[str]
    norm: float | None


@dataclass(frozen=True)
class Summary:
    id: str
    label: str
    base: str
    changes: list[Change]

    @property
    def title(self) -> str:
        return format_title(self.label, self.id)

    def compute_layer_norms(self) -> tuple[list[str], list[list[float]]]:
        """Return the module names, and each one's norm in every layer up to the last edited one.

        The experts of a layer count as one module, whether or not they are stored as one tensor.
        """
        norms: defaultdict[tuple[str, int], float] = defaultdict(float)
        for change in self.changes:
            if change.layer is not None and change.norm:
                key = (_EXPERT_INDEX.sub("", change.module), change.layer)
                norms[key] = math.hypot(norms[key], change.norm)
        modules = sorted({module for module, _ in norms})
        layer_count = max((layer for _, layer in norms), default=-1) + 1
        return modules, [[norms[module, layer] for layer in range(layer_count)] for module in modules]


@dataclass(frozen=True)
class Inspection:
    """With several patches, `correlations` is their Pearson matrix and `points` its 2-D embedding."""

    patches: list[Summary]
    correlations: list[list[float]] | None
    points: list[list[float]] | None
