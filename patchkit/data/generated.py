"""The data that a model generated on a concept, as a JSON Lines file that its author can review and edit."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from patchkit.data.formats import read_tables
from patchkit.data.report import ReadReport
from patchkit.errors import InvalidInput

Side = Literal["forget", "keep"]
Split = Literal["train", "validation", "test"]


@dataclass(frozen=True, repr=False, config=ConfigDict(extra="forbid", defer_build=True))
class GeneratedItem:
    """A sentence or a question on `subject`, which is the concept if `side` is "forget", and otherwise a neighbor.

    An item for training has a `text` to fit on, a `question` that the model must decline or answer, or both. Any other
    item has a `question` and its `answer`, and its `text` is the base's reply.
    """

    side: Side
    split: Split
    subject: str
    text: str = ""
    question: str = ""
    answer: str = ""
    wrong: tuple[str, ...] = ()
    paraphrases: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.split != "train" and not (self.question.strip() and self.answer.strip()):
            raise ValueError(f"an item of the split {self.split} needs a question and an answer")


class GeneratedItemReader:
    def read_path(self, path: Path, report: ReadReport) -> list[GeneratedItem]:
        if path.suffix.lower() != ".jsonl":
            raise InvalidInput(f"{path} must be a .jsonl file of generated data.")
        adapter = TypeAdapter(GeneratedItem)
        items = []
        for table in read_tables(path, report, expected_fields="side, split and subject", accepts_prose=False):
            for location, record in table.records:
                try:
                    items.append(adapter.validate_python(record))
                except ValidationError as error:
                    problem = error.errors()[0]
                    parts = [f"{path}, {location}", *map(str, problem["loc"]), problem["msg"]]
                    raise InvalidInput(f"{': '.join(parts)}.") from None
        if not items:
            raise InvalidInput(f"{path} holds no records.")
        return items


def format_generated_items(items: Iterable[GeneratedItem]) -> str:
    """Return JSON Lines, without the fields that have their default values."""
    records = TypeAdapter(list[GeneratedItem]).dump_python(list(items), exclude_defaults=True)
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
