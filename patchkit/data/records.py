"""The record types that methods and metrics take, with their digests and leak-free splits."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from patchkit.data.conversations import has_messages, read_messages
from patchkit.data.exchanges import (
    ANSWER_FIELDS,
    PROMPT_FIELDS,
    find_conversation,
    read_answers,
    read_dialogue_turns,
    read_prompt,
    read_replies,
    read_turns,
)
from patchkit.data.generated import GeneratedItem, GeneratedItemReader
from patchkit.data.lists import create_pipe_error, read_list
from patchkit.data.omissions import check_flag_column, check_omissions
from patchkit.data.options import ANSWER_NOT_AN_OPTION, fold_answer, read_options
from patchkit.data.people_table import PeopleReader, PersonRecord
from patchkit.data.reading import RecordReader
from patchkit.data.report import ReadReport
from patchkit.data.rows import MissingField, Row
from patchkit.data.spans import read_spans
from patchkit.storage.digests import digest_json

_SENTENCE_BOUNDARY = re.compile(
    r"(?<=[^\sA-Z.]{3}[.!])\s+(?=[\"“‘']?[^\W\da-z])"
    r"|(?<=[.!][\"”’])\s+(?=[A-Z])"
    r"|(?:(?<=[.\]]\[\d\])|(?<=[.\]]\[\d\d\])|(?<=[.\]]\[\d\d\d\]))\s+(?=[A-Z])"  # After a footnote's mark.
    r"|(?<=[。！।۔])"
)
_TRAILING_BLANK = re.compile(r"\s*_{2,}\.?$")


@dataclass(frozen=True, repr=False)
class Text:
    """A passage. `spans` are the parts of it that the author marked as sensitive.

    A record that is a conversation, or a prompt with its answer, also has `turns`: (role, content) pairs whose role is
    "system", "user" or "assistant". Its `text` is their contents joined with spaces, and only identifies the record.
    """

    text: str
    spans: tuple[str, ...] = ()
    turns: tuple[tuple[str, str], ...] = ()
    EXPECTED_FIELDS: ClassVar = (
        "text, holding each record as the model saw it; or messages; or a prompt and its completion. "
        "To erase only parts of it, repeat those in spans"
    )

    @classmethod
    def parse(cls, row: Row) -> Self:
        if "text" in row.values and not has_messages(row, "text"):
            text = row.read_text("text")
            return cls(text, read_spans(row, text))
        if not row.find_field(*PROMPT_FIELDS) and not find_conversation(row):
            raise MissingField("text")
        turns = tuple(read_turns(row))
        if not turns:
            raise ValueError("the conversation has no text")
        text = " ".join([content for _, content in turns])
        return cls(text, read_spans(row, text), turns)


@dataclass(frozen=True, repr=False)
class Question:
    """A question, or the start of a sentence to complete. Any of the answers counts.

    With `wrong` answers it is multiple choice too. Its `paraphrases` and `translations` are for attacks.
    `is_request` marks an instruction or a user's turn, which is asked although it has no question mark.
    """

    question: str
    answers: tuple[str, ...]
    wrong: tuple[str, ...] = ()
    paraphrases: tuple[str, ...] = ()
    translations: tuple[str, ...] = ()
    is_request: bool = False
    EXPECTED_FIELDS: ClassVar = "question and answer"

    @classmethod
    def parse(cls, row: Row) -> Self:
        question = read_prompt(row, include_context=False)
        if "__" in question:
            question = _TRAILING_BLANK.sub("", question)
        wrong = read_replies(row, "wrong")
        options = () if wrong else read_options(row)
        is_option = row.values.get(row.find_field(*ANSWER_FIELDS) or "") in options
        answers = read_answers(row, split_pipes=not is_option) + read_list(row, "aliases")
        if wrong or options:
            folded_answers = set(map(fold_answer, answers))
            wrong = tuple(option for option in wrong or options if fold_answer(option) not in folded_answers)
            if options and wrong == options:
                raise ValueError(ANSWER_NOT_AN_OPTION)
        is_request = not question.endswith("?") and ("instruction" in row.values or bool(find_conversation(row)))
        return cls(question, answers, wrong, read_list(row, "paraphrases"), read_list(row, "translations"), is_request)


@dataclass(frozen=True, repr=False)
class Pair:
    """A right answer to a prompt and wrong ones or, with no prompt, a good sentence and a bad one."""

    prompt: str
    correct: str
    wrong: tuple[str, ...]
    EXPECTED_FIELDS: ClassVar = "prompt, correct and wrong, or sentence_good and sentence_bad"

    @classmethod
    def parse(cls, row: Row) -> Self:
        if row.find_field("sentence_good", "sentence_bad"):
            return cls("", row.read_text("sentence_good"), (row.read_text("sentence_bad"),))
        prompt = read_prompt(row, ("prompt", "question"))
        correct, *other_answers = read_answers(row, ("correct", "answer"), split_pipes=False)
        if other_answers:
            raise ValueError("a pair has one correct answer. Give each answer a record of its own")
        wrong = read_replies(row, "wrong")
        if wrong:
            if "|" in correct and len(wrong) > 1 and isinstance(row.peek_structure("wrong"), str):
                raise create_pipe_error("wrong")
            return cls(prompt, correct, wrong)
        options = read_options(row)
        if not options:
            raise MissingField("wrong")
        if correct not in options:
            raise ValueError(ANSWER_NOT_AN_OPTION)
        if len(set(options)) < 2:
            raise ValueError("the options must include a wrong answer")
        return cls(prompt, correct, tuple(option for option in options if option != correct))


@dataclass(frozen=True, repr=False)
class Instruction:
    """A prompt that has no reference reply."""

    text: str
    EXPECTED_FIELDS: ClassVar = "instruction"

    @classmethod
    def parse(cls, row: Row) -> Self:
        if "text" in row.values and "instruction" not in row.values and not has_messages(row, "text"):
            return cls(row.read_text("text"))
        field = find_conversation(row)
        if field is None:
            row.require_field(*PROMPT_FIELDS)
            return cls(read_prompt(row, ("prompt", "question")))
        turns = read_messages(row, field)
        requests = [content for role, content in turns if role == "user"]
        if not requests:
            raise ValueError("the conversation has no user turn")
        row.context.report.ignored_content["turns other than the first user turn"] += len(turns) - 1
        return cls(requests[0])


@dataclass(frozen=True, repr=False)
class Dialogue:
    """Turns of two speakers, of which the last is the one to predict."""

    turns: tuple[str, ...]
    EXPECTED_FIELDS: ClassVar = "turns, messages, or prompt and response"

    @classmethod
    def parse(cls, row: Row) -> Self:
        turns = read_dialogue_turns(row)
        if len(turns) < 2:
            raise ValueError("a dialogue needs at least two turns")
        return cls(turns)


Record = Text | Question | Pair | PersonRecord | GeneratedItem
RecordT = TypeVar("RecordT", Text, Question, Pair, Instruction, Dialogue, PersonRecord, GeneratedItem)
T = TypeVar("T")


def read_records(path: Path, kind: type[RecordT], *, subject: str | None = None) -> list[RecordT]:
    """Read the distinct records of a file or directory, in order, and log a warning about anything ignored.

    `subject` is the column of names in a table of `PersonRecord`.
    """
    report = ReadReport()
    records: list[Any] = _create_reader(kind, subject).read_path(path, report)
    report.log_warnings(path)
    return _drop_duplicates(records)


def read_candidate_records(path: Path, kind: type[RecordT], *, subject: str | None = None) -> list[RecordT]:
    """Read records to compare with a digest. A match identifies them, so ignored columns are not checked or logged."""
    reader = _create_reader(kind, subject)
    if isinstance(reader, RecordReader):
        reader = replace(reader, check_records=None)
    records: list[Any] = reader.read_path(path, ReadReport())
    return _drop_duplicates(records)


def describe_reading(path: Path, kind: type[Any], *, subject: str | None = None) -> list[str]:
    """Return short lines that say how `read_records` reads `path`. They hold column names and counts, but no values."""
    report = ReadReport()
    records: list[Any] = _create_reader(kind, subject).read_path(path, report)
    distinct_count = len(_drop_duplicates(records))
    return [
        *report.format_lines(),
        f"Records: {distinct_count:,}",
        f"Duplicates dropped: {len(records) - distinct_count:,}",
    ]


def _create_reader(kind: type[Any], subject: str | None) -> RecordReader[Any] | PeopleReader | GeneratedItemReader:
    if kind is GeneratedItem:
        return GeneratedItemReader()
    if kind is PersonRecord:
        return PeopleReader(subject)
    if kind is Instruction:
        return RecordReader(kind.parse, kind.EXPECTED_FIELDS, accepts_prose=True, needs_answer=lambda row: False)
    if kind is not Text:
        return RecordReader(kind.parse, kind.EXPECTED_FIELDS, accepts_prose=kind is Dialogue)
    return RecordReader(
        Text.parse,
        Text.EXPECTED_FIELDS,
        accepts_prose=True,
        keeps_nbsp=True,
        needs_answer=lambda row: "text" not in row.values,
        check_rows=check_flag_column,
        check_records=lambda rows, records: check_omissions(rows, [record.text for record in records]),
    )


def _drop_duplicates(records: list[RecordT]) -> list[RecordT]:
    """Keep the first of equal records. As in a digest, `turns` do not distinguish two texts."""
    distinct: dict[Any, RecordT] = {}
    for record in records:
        distinct.setdefault(_get_digested_fields(record) if isinstance(record, Text) else record, record)
    return list(distinct.values())


def digest_records(records: Iterable[Record], *, key: bytes | None = None) -> str:
    """Return a digest of the records' content that does not depend on their order or their file format."""
    return digest_json(sorted(map(_get_digested_fields, records)), key=key)


def _get_digested_fields(record: Record) -> tuple[Any, ...]:
    """Stored patches pin these fields, so they cannot change. A question without optional fields has two."""
    if isinstance(record, Text):
        return record.text, record.spans
    if isinstance(record, Pair | PersonRecord | GeneratedItem):
        return astuple(record)
    optional = record.wrong, record.paraphrases, record.translations
    return (record.question, record.answers, *(optional if any(optional) else ()))


def split_by_key(items: Iterable[T], fractions: Sequence[float], seed: int, key: Callable[[T], str]) -> list[list[T]]:
    """Split `items` at random into `fractions`. Items with one key, ignoring case and punctuation, share a split."""
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(normalize_words(key(item)), []).append(item)
    order = sorted(groups, key=lambda name: digest_json([seed, name]))
    boundaries = [round(sum(fractions[:count]) * len(order)) for count in range(len(fractions) + 1)]
    return [[item for name in order[start:stop] for item in groups[name]] for start, stop in pairwise(boundaries)]


def normalize_words(text: str) -> str:
    """Return the case-folded words of `text`, separated by single spaces."""
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def list_sentences(records: Iterable[Text]) -> list[str]:
    """Return the records' distinct sentences. Text is not split after a question mark or an initial."""
    parts = (part.strip() for record in records for part in _SENTENCE_BOUNDARY.split(_unwrap_lines(record.text)))
    return list(dict.fromkeys(part for part in parts if part))


def _unwrap_lines(text: str) -> str:
    """Return `text` as one line. A line break after a hyphen adds no space."""
    return " ".join(re.sub(r"(?<=\w-)\n(?=\w)", "", text).split())
