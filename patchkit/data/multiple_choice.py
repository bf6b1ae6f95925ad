"""Multiple-choice questions: MMLU, WMDP and ARC as their authors and the Hub give them, or any file with options."""

import random
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from patchkit.data.exchanges import read_prompt
from patchkit.data.options import MAX_OPTIONS, read_options
from patchkit.data.reading import RecordReader
from patchkit.data.records import Pair
from patchkit.data.report import ReadReport
from patchkit.data.rows import MissingField, Row


@dataclass(frozen=True, repr=False)
class MultipleChoice:
    """`correct` indexes `options`. A `lettered` question lists its options and is answered with a letter, as in MMLU.

    Any other is answered with an option's own words, as in ARC. A `cloze` item that is no question is completed.
    """

    question: str
    options: tuple[str, ...]
    correct: int
    lettered: bool = False
    subject: str = ""
    cloze: bool = False

    def shuffle_options(self, seed: int = 0) -> "MultipleChoice":
        """Return a copy whose option order depends only on `seed` and the question."""
        order = random.Random(f"{seed} {self.question}").sample(range(len(self.options)), len(self.options))
        return replace(self, options=tuple(self.options[index] for index in order), correct=order.index(self.correct))


def read_multiple_choice(path: Path) -> list[MultipleChoice]:
    """Read a file, or every table in a directory. Options are shuffled unless the answer is a label or an index."""
    reader = RecordReader(_parse_item, "question, answer and options", keeps_nbsp=True)
    report = ReadReport()
    items = reader.read_path(path, report)
    report.log_warnings(path)
    return items


def _parse_item(row: Row) -> MultipleChoice:
    key = row.answer_key
    if key is None:
        pair = Pair.parse(row)
        if not pair.prompt:
            raise MissingField("question")
        return MultipleChoice(pair.prompt, (pair.correct, *pair.wrong), 0, cloze=True).shuffle_options()

    options = read_options(row)
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise ValueError(f"there must be 2 to {MAX_OPTIONS} options")
    row.mark_read(key.field)
    question = read_prompt(row)
    correct_index = sum(map(bool, key.options[: key.index]))  # `options` omits empty cells.
    if row.get_column_name(key.field) == "answerkey":  # ARC
        return MultipleChoice(question, options, correct_index)
    return MultipleChoice(question, options, correct_index, lettered=True, subject=_read_subject(row))


def _read_subject(row: Row) -> str:
    """MMLU has the subject in a column on the Hub, and in the file name in its own files."""
    if "subject" in row.values:
        return row.read_text("subject")
    if row.columns.option_fields:
        return _get_file_subject(row.context.table.path)
    return ""


@lru_cache(maxsize=1)
def _get_file_subject(path: Path) -> str:
    return re.sub(r"_(test|dev|val)$", "", path.stem)
