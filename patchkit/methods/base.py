"""The interface of a method. A method receives only training data, and never chooses its own tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from patchkit.patch.edits import Edit
from patchkit.runtime.loading import LanguageModel


@dataclass(frozen=True)
class RunContext:
    """An interrupted run resumes from files whose names start with the stem of `progress_path`."""

    seed: int
    progress_path: Path


@dataclass(frozen=True)
class FitResult:
    """Edits, a public sentence on how they were chosen, and private reports by file name.

    `pins` are additions to groups of settings, for the resolved recipe: digests of inputs that only fitting opens.
    """

    edits: Sequence[Edit]
    summary: str
    reports: dict[str, str] = field(default_factory=dict, repr=False)
    pins: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


class Method(Protocol):
    """The function that `MethodSpec.implementation` names."""

    def __call__(self, lm: LanguageModel, data: Any, settings: Any, run: RunContext) -> FitResult:
        """Fit edits to `data`, from `Target.get_training_data`, and leave `lm` unchanged.

        `settings` is an instance of `MethodSpec.settings_type`.
        """
