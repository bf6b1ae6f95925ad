"""What computing or evaluating returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patchkit.api.preflight import Preflight
from patchkit.patch.manifest import Patch


@dataclass(frozen=True)
class Outcome:
    """An evaluation, as in `evaluation.json`, and the patch that it is about, if there is one.

    `report` is an HTML page that quotes the data. `base` is the directory of the model that the patch is for.
    A dry run has a `preflight` and no patch, and is inconclusive.
    """

    evaluation: dict[str, Any] = field(repr=False)
    patch: Patch | None = None
    folder: Path | None = None
    report: Path | None = None
    base: Path | None = None
    preflight: Preflight | None = None

    @property
    def verdict(self) -> str:
        return self.evaluation["verdict"]

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"
