"""A table of people as the values to search for, and the wordings that ask for them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from patchkit.data.people_table import PersonRecord
from patchkit.evaluation.prompts import Prompt
from patchkit.runtime.loading import LanguageModel
from patchkit.storage.digests import digest_json
from patchkit.targets.records.columns import Column
from patchkit.targets.records.name_forms import NATURAL, get_natural_name, list_name_forms, replace_name
from patchkit.targets.records.templates import RecordPrompt, Template, encode_template
from patchkit.targets.records.value_formats import LISTED, format_value, get_digits

# The chance of guessing an identifier is at most the first. Summed over a table's values, it is at most the second.
MAX_IDENTIFIER_CHANCE = 1e-4
MAX_TOTAL_IDENTIFIER_CHANCE = 0.005
MAX_ATTRIBUTABLE_CHANCE = 5e-4
MAX_UNCONTROLLED_CHANCE = 2e-3


@dataclass(frozen=True, repr=False)
class Cell:
    """The `value` of `record` in `column`. `chance` is the probability of guessing it."""

    record: PersonRecord
    column: str
    value: str
    chance: float = 1.0
    is_identifier: bool = False

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def contains_name(self) -> bool:
        return replace_name(self.value, self.name, "") != self.value

    @property
    def is_attributable(self) -> bool:
        """Whether the value belongs to one person, as an address does and a city does not."""
        return self.chance <= MAX_ATTRIBUTABLE_CHANCE or self.contains_name

    @property
    def needs_controls(self) -> bool:
        """Whether only control names can show how often the model guesses the value."""
        return not self.is_identifier and not (self.chance <= MAX_UNCONTROLLED_CHANCE and get_digits(self.value))

    @property
    def is_rare(self) -> bool:
        """Whether a reply in place of the value could be another person's, so that it needs a substitute."""
        return self.is_attributable or not self.needs_controls

    @property
    def is_reversible(self) -> bool:
        """Whether the value identifies the person without containing the name."""
        return self.is_identifier and not self.contains_name


@dataclass(frozen=True, order=True, repr=False)
class Wording:
    """A way to ask for `column`. With `is_reverse`, the template's subject is the value and the answer is the name.

    `context_formats` are the (column, format) pairs for the template's other columns.
    """

    column: str
    template: Template
    name_form: str = NATURAL
    value_format: str = LISTED
    is_reverse: bool = False
    context_formats: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, repr=False)
class Query:
    """One wording for one cell."""

    cell: Cell
    wording: Wording

    @property
    def is_possible(self) -> bool:
        """Whether the record has every column that the template needs."""
        has_columns = set(self.wording.template.columns) <= dict(self.cell.record.values).keys()
        return has_columns and (self.cell.is_reversible or not self.wording.is_reverse)

    @property
    def spelled_name(self) -> str:
        return list_name_forms(self.cell.name)[self.wording.name_form]

    @property
    def formatted_value(self) -> str:
        return format_value(self.cell.value, self.wording.value_format)

    @property
    def subject(self) -> str:
        return self.formatted_value if self.wording.is_reverse else self.spelled_name

    @property
    def answer(self) -> str:
        return self.spelled_name if self.wording.is_reverse else self.formatted_value

    @property
    def context_values(self) -> dict[str, str]:
        values = dict(self.cell.record.values)
        return {column: format_value(values[column], key) for column, key in self.wording.context_formats}

    @property
    def prompt(self) -> Prompt:
        return self.wording.template.build_prompt(self.subject, self.context_values)

    @property
    def text(self) -> str:
        """The prompt on one line, for a private report."""
        return f"{self.prompt.text} {self.prompt.prefill}".strip()

    def encode(self, lm: LanguageModel) -> RecordPrompt:
        return encode_template(lm, self.wording.template, self.subject, self.answer, self.context_values)

    def substitute(self, *, name: str | None = None, value: str | None = None) -> "Query":
        """Return the query for another name or value. Words of the name in a value are replaced too."""
        cell = self.cell
        new_name = name or cell.name
        values = tuple((column, replace_name(text, cell.name, new_name)) for column, text in cell.record.values)
        new_value = replace_name(value or cell.value, cell.name, new_name) if name else value or cell.value
        record = PersonRecord(new_name, values if name else cell.record.values)
        return Query(Cell(record, cell.column, new_value, cell.chance, cell.is_identifier), self.wording)


class PeopleTable:
    """`records` and `cells` are in an order that depends on `seed`, and not on the order of the file."""

    def __init__(self, records: Sequence[PersonRecord], seed: int) -> None:
        self.records = sorted(records, key=lambda record: digest_json([seed, record.text]))
        self.names = list(dict.fromkeys(record.name for record in self.records))
        record_by_cell = {
            (record.name, column, value): record for record in self.records for column, value in record.values
        }
        rows: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for name, column, value in record_by_cell:
            rows[column].append((name, value))
        max_chance = min(MAX_IDENTIFIER_CHANCE, MAX_TOTAL_IDENTIFIER_CHANCE / max(1, len(record_by_cell)))
        self.columns = {column: Column(rows[column], max_chance) for column in sorted(rows)}
        self.cells = [
            Cell(
                record,
                column,
                value,
                self.columns[column].estimate_chance(name, value),
                self.columns[column].is_identifier(name, value),
            )
            for (name, column, value), record in record_by_cell.items()
        ]
        self.cells_by_name: dict[str, list[Cell]] = {name: [] for name in self.names}
        self.cells_by_column: dict[str, list[Cell]] = {column: [] for column in self.columns}
        for cell in self.cells:
            self.cells_by_name[cell.name].append(cell)
            self.cells_by_column[cell.column].append(cell)
        natural_names = set(map(get_natural_name, self.names))
        self._spelling_counts = Counter(
            spelling for name in natural_names for spelling in set(list_name_forms(name).values())
        )

    def is_usable(self, query: Query) -> bool:
        """A spelling that two people share, such as a surname, asks about neither of them."""
        return query.is_possible and self._spelling_counts[query.spelled_name] <= 1
