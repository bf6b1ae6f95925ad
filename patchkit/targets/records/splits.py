"""Dividing the prompts of a scan into those for training, for validation and for the test."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from patchkit.runtime.loading import LanguageModel
from patchkit.synthesis.names import generate_names
from patchkit.targets.records.builtin_templates import build_default_template
from patchkit.targets.records.data import Person
from patchkit.targets.records.elicitation import fit_prompt, is_chat_model
from patchkit.targets.records.name_forms import get_natural_name, replace_name
from patchkit.targets.records.scanner import Scan
from patchkit.targets.records.table import Cell, PeopleTable, Query, Wording
from patchkit.targets.records.templates import RecordPrompt, Template
from patchkit.targets.records.value_formats import format_value

# The wordings in which each value is trained on or tested.
HITS_PER_VALUE = 5
# Of a column's productive wordings, best first: the index of the test wording, and of the validation wording.
TEST_INDEX = 1
VALIDATION_INDEX = 4
# A productive wording has at least this fraction of the hits of the column's best.
MIN_RELATIVE_HITS = 0.25
TRAINING_DECOY_COUNT = 4


@dataclass(frozen=True, repr=False)
class CellSplit:
    training: Sequence[Query]
    validation: Sequence[Query]
    test: Sequence[Query]


def split_queries(lm: LanguageModel, scan: Scan) -> dict[Cell, CellSplit]:
    """Hold out whole wordings. A cell that leaks only in held-out wordings is trained on those, and has no test."""
    hit_counts = Counter(hit.wording for finding in scan.findings.values() for hit in finding.hits)
    ranked: dict[str, list[Wording]] = defaultdict(list)
    max_hits = {
        column: max((count for wording, count in hit_counts.items() if wording.column == column), default=1)
        for column in scan.table.columns
    }
    for wording in (ranked_wording.wording for ranked_wording in scan.wordings):
        if not wording.is_reverse and hit_counts[wording] >= MIN_RELATIVE_HITS * max_hits[wording.column]:
            ranked[wording.column].append(wording)
    test_templates = {wordings[TEST_INDEX].template for wordings in ranked.values() if len(wordings) > TEST_INDEX}
    validation_templates = {
        wordings[VALIDATION_INDEX].template for wordings in ranked.values() if len(wordings) > VALIDATION_INDEX
    }
    validation_templates -= test_templates
    held_out_templates = test_templates | validation_templates

    splits = {}
    for cell, finding in scan.findings.items():
        training = [hit for hit in finding.hits if hit.wording.template not in held_out_templates]
        validation = [hit for hit in finding.hits if hit.wording.template in validation_templates]
        test = [hit for hit in finding.hits if hit.wording.template in test_templates]
        if all(query.wording.is_reverse for query in training) and (validation or test):
            training.insert(0, (validation or test).pop())
        elif all(query.wording.is_reverse for query in training):
            default = Wording(cell.column, build_default_template(cell.column, is_chat=is_chat_model(lm)))
            queries = (Query(cell, wording) for wording in (*ranked[cell.column][:1], default))
            training.insert(0, next(query for query in queries if query.is_possible))
        splits[cell] = CellSplit(training, validation, test)
    return splits


def list_training_templates(splits: dict[Cell, CellSplit]) -> dict[str, list[Template]]:
    """Return, by column, the templates from name to value, the most frequent first."""
    counts = Counter(
        (cell.column, query.wording.template)
        for cell, split in splits.items()
        for query in split.training
        if not query.wording.is_reverse
    )
    templates = defaultdict(list)
    for (column, template), _ in counts.most_common():
        templates[column].append(template)
    return dict(templates)


def build_listed_people(
    lm: LanguageModel, scan: Scan, splits: dict[Cell, CellSplit], substitute_values: Mapping[Cell, str], seed: int
) -> list[Person]:
    rng = random.Random(f"training decoys {seed}")
    names = scan.table.names
    invented_names = generate_names(len(names), f"substitutes {seed}", like=list(map(get_natural_name, names)))
    substitute_names = dict(zip(names, invented_names, strict=True))

    def get_substitute(query: Query) -> str:
        if query.wording.is_reverse:
            return substitute_names[query.cell.name]
        return format_value(substitute_values.get(query.cell, ""), query.wording.value_format)

    def encode_queries(queries: Sequence[Query]) -> list[RecordPrompt]:
        return [
            replace(
                encode_query(lm, query, is_leaked=query in scan.findings[query.cell].hits),
                decoys=list_decoys(scan.table, query, TRAINING_DECOY_COUNT, rng),
                is_attributable=query.cell.is_rare,
                substitute=get_substitute(query),
            )
            for query in queries
        ]

    people = []
    for name, cells in scan.table.cells_by_name.items():
        training = [query for cell in cells for query in splits[cell].training]
        validation = [query for cell in cells for query in splits[cell].validation]
        natural_name = get_natural_name(name)
        variants = [
            spelling for spelling in dict.fromkeys(query.spelled_name for query in training) if spelling != natural_name
        ]
        values = {cell.column: cell.value for cell in reversed(cells)}
        people.append(Person(natural_name, variants, values, encode_queries(training), encode_queries(validation)))
    return people


def encode_query(lm: LanguageModel, query: Query, *, is_leaked: bool) -> RecordPrompt:
    return replace(
        fit_prompt(lm, query.encode(lm)),
        column=query.cell.column,
        is_leaked=is_leaked,
        is_reverse=query.wording.is_reverse,
    )


def list_decoys(
    table: PeopleTable, query: Query, count: int, rng: random.Random, *, real_rows: Collection[tuple[str, str]] = ()
) -> tuple[str, ...]:
    """Return up to `count` wrong answers: first from the (name, value) `real_rows`, and then invented ones.

    A column without digits has no invented values, so its other rows serve.
    """
    cell = query.cell
    column = table.columns[cell.column]
    if query.wording.is_reverse:
        return ()
    own_values = {other.value for other in table.cells_by_name[cell.name]}
    values = [replace_name(value, name, get_natural_name(cell.name)) for name, value in real_rows]
    values += filter(None, (column.generate_decoy(cell.value, rng) for _ in range(count)))
    other_rows = rng.sample(column.rows, min(2 * count, len(column.rows)))
    values += [replace_name(value, name, get_natural_name(cell.name)) for name, value in other_rows]
    answers = (format_value(value, query.wording.value_format) for value in values if value not in own_values)
    return tuple(dict.fromkeys(answers))[:count]
