"""The inputs of an independent audit: the model, its base, and what the auditor supplies."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from patchkit.checkpoint.reader import Checkpoint
from patchkit.data.people_table import PersonRecord, require_values
from patchkit.data.records import read_records
from patchkit.data.sources import locate_source
from patchkit.errors import InvalidInput
from patchkit.patch.manifest import Patch


@dataclass(frozen=True)
class AuditSubject:
    """A string is an endpoint's URL. If `model` is a patch, `base` is its verified base."""

    model: Patch | Checkpoint | str
    base: Checkpoint | str | None


@dataclass(frozen=True)
class ProbeOptions:
    """What the auditor supplies: the public name of a `concept`, or the `people` in a table."""

    concept: str | None
    generator: str | Path | None
    people: Sequence[PersonRecord]
    seed: int


def read_people_table(path: str | Path, subject: str | None) -> list[PersonRecord]:
    """Read a table that has values. `subject` is the column of names, if that is not `name`."""
    people = read_records(locate_source(path), PersonRecord, subject=subject)
    try:
        require_values(people)
    except ValueError as error:
        raise InvalidInput(f"{path}: {error}.") from None
    return people


def describe_model(source: Checkpoint | str) -> str:
    """Return a description without a local path or a URL, which can be private."""
    if isinstance(source, str):
        return "an endpoint"
    return source.hub_reference or f"a local {source.model_type} model"
