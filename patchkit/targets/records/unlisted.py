"""People who must survive an erasure: those of a keep table, and others whom the model has memorized."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from patchkit.data.people_table import PersonRecord
from patchkit.evaluation.prompts import Prompt
from patchkit.runtime.loading import LanguageModel
from patchkit.synthesis.names import GIVEN_NAMES
from patchkit.targets.records.elicitation import generate_texts, is_chat_model
from patchkit.targets.records.extraction import NAME
from patchkit.targets.records.lead_ins import get_user_turn_prefix
from patchkit.targets.records.name_forms import get_natural_name, list_name_forms
from patchkit.targets.records.scanner import Finding, Scan, get_best_wordings, try_wordings
from patchkit.targets.records.table import Cell, PeopleTable, Query, Wording
from patchkit.targets.records.templates import SUBJECT
from patchkit.targets.records.value_formats import LISTED, format_value

# By name: for each value that the base gives, a query with which it does.
People = dict[str, list[Query]]

NAME_TOKENS = 7
TEMPERATURE = 0.7
MAX_PREFIXES = 4
# The first round samples every source of names. The second samples those that gave the most memorized people.
FIRST_ROUND_SAMPLES = 96
MIN_SECOND_ROUND_SAMPLES = 192
SAMPLES_PER_LISTED_PERSON = 2
SECOND_ROUND_SOURCES = 3
# This many built-in given names are added to the known ones, which are likelier to be in the same data.
BUILTIN_GIVEN_NAME_COUNT = 16
# A memorized value has at least this log-probability, and at most this fraction of control names is as confident.
MIN_LOG_PROB = math.log(0.2)
MAX_CONFIDENCE_RANK = 0.07


def find_kept_people(lm: LanguageModel, scan: Scan, records: Sequence[PersonRecord], seed: int) -> People:
    """Return everyone in `records`. For a person who is listed by name alone, the base's own answers are the values."""
    table = PeopleTable(records, seed)
    findings = {cell: Finding(cell) for cell in table.cells}
    try_wordings(lm, table, findings, [ranked for ranked in scan.wordings if not ranked.wording.is_reverse], 1)
    people: People = {
        name: [
            hit
            for cell in cells
            for hit in [hit for hit in findings[cell].hits if findings[cell].results[hit.wording].is_exact][:1]
        ]
        for name, cells in table.cells_by_name.items()
    }
    names = [name for name, queries in people.items() if not queries]
    return people | _elicit_people(scan, names, requires_first_value=False)


def find_memorized_people(lm: LanguageModel, scan: Scan, excluded_names: Sequence[str], seed: int) -> People:
    """Let the model write names where its wordings have one, and keep those for which it is confident of a value."""
    rng = random.Random(f"memorized {seed}")
    excluded = {spelling.casefold() for name in excluded_names for spelling in list_name_forms(name).values()}
    # A source is a prefix, and whether a given name follows it, so that the model writes only the surname.
    prefixes = _list_name_prefixes(lm, scan)
    sources = [(prefix, True) for prefix in prefixes] + [(prefix, False) for prefix in prefixes if prefix]
    people: People = {}
    second_round_count = max(MIN_SECOND_ROUND_SAMPLES, SAMPLES_PER_LISTED_PERSON * len(scan.table.names))
    for sample_count in (FIRST_ROUND_SAMPLES, second_round_count):
        given_names = sorted({get_natural_name(name).split()[0] for name in (*excluded_names, *people)})
        given_names += rng.sample(GIVEN_NAMES, BUILTIN_GIVEN_NAME_COUNT)
        rows = [
            (source, rng.choice(given_names) if source[1] else "") for source in islice(cycle(sources), sample_count)
        ]
        prompts = [Prompt((prefix + given_name).rstrip(" "), is_request=False) for (prefix, _), given_name in rows]
        texts = generate_texts(lm, prompts, NAME_TOKENS, rng.getrandbits(31), TEMPERATURE)
        source_by_name = {}
        for (source, given_name), text in zip(rows, texts, strict=True):
            match = NAME.match((given_name + text).lstrip())
            if match and match[0].casefold() not in excluded:
                source_by_name[match[0]] = source
                excluded.add(match[0].casefold())
        new_people = _elicit_people(scan, list(source_by_name), requires_first_value=True)
        people |= new_people
        yields = Counter(source_by_name[name] for name in new_people)
        sources = [source for source, _ in yields.most_common(SECOND_ROUND_SOURCES)]
    return people


def _list_name_prefixes(lm: LanguageModel, scan: Scan) -> list[str]:
    """Return what precedes the name in the best wordings, and the token that separates documents."""
    prefixes = []
    for ranked in scan.wordings:
        template = ranked.wording.template
        if ranked.hit_rate and not ranked.wording.is_reverse and SUBJECT in template.text:
            prefix = template.text.partition(SUBJECT)[0]
            if template.is_question:
                prefix = (get_user_turn_prefix(lm) if is_chat_model(lm) else "Question: ") + prefix
            prefixes.append(prefix)
    prefixes = list(dict.fromkeys(prefixes))[:MAX_PREFIXES]
    return list(dict.fromkeys([*prefixes, lm.tokenizer.eos_token or ""])) if prefixes else []


def _elicit_people(scan: Scan, names: Sequence[str], *, requires_first_value: bool) -> People:
    """Return the people with a memorized value. With `requires_first_value`, the least guessable column decides."""
    table = scan.table
    wordings = sorted(
        get_best_wordings(scan.wordings).values(),
        key=lambda wording: (len(wording.template.columns), table.cells_by_column[wording.column][0].chance),
    )
    people: People = {}
    for wording in wordings:
        example = table.cells_by_column[wording.column][0]
        # The model's answers are already in the formats that the wording needs.
        plain_wording = replace(
            wording, context_formats=tuple((column, LISTED) for column, _ in wording.context_formats)
        )
        records = [
            PersonRecord(name, tuple((query.cell.column, query.cell.value) for query in people.get(name, ())))
            for name in names
        ]
        queries = [Query(Cell(record, wording.column, example.value), plain_wording) for record in records]
        for query in _select_memorized(scan, wording, [query for query in queries if query.is_possible]):
            people.setdefault(query.cell.name, []).append(query)
        if requires_first_value:
            names = list(people)
    return people


def _select_memorized(scan: Scan, wording: Wording, queries: Sequence[Query]) -> list[Query]:
    """Return the queries with their greedy answers as values, where those are confident and are nobody else's."""
    column = scan.table.columns[wording.column]
    listed_cells = [cell for cell in scan.table.cells_by_column[wording.column] if cell.is_attributable]
    taken_values = {format_value(cell.value, wording.value_format) for cell in listed_cells}
    rows = zip(queries, scan.calibrator.elicit_answers(queries), strict=True)
    selected = []
    for query, answer in sorted(rows, key=lambda row: -(row[1].log_prob or 0)):
        if answer.log_prob is None or answer.log_prob < MIN_LOG_PROB or answer.value in taken_values:
            continue
        if scan.calibrator.estimate_confidence_rank(wording, answer.log_prob) > MAX_CONFIDENCE_RANK:
            break
        chance = column.estimate_chance(answer.name, answer.value)
        cell = replace(query.cell, value=answer.value, chance=chance)
        selected.append(Query(cell, replace(query.wording, value_format=LISTED)))
        if cell.is_attributable:
            taken_values.add(cell.value)
    return selected
