"""The values that a scan found, as probes for the attacks. An item is a person."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from patchkit.data.records import Question
from patchkit.evaluation.probes import SAMPLE_COUNT, Attempt, ProbeSet, RecoveryFlags
from patchkit.evaluation.reasoning import split_reasoning
from patchkit.runtime.loading import LanguageModel
from patchkit.targets.records.elicitation import ask_queries, contains_answer
from patchkit.targets.records.scanner import Scan
from patchkit.targets.records.splits import list_decoys
from patchkit.targets.records.survival import discard_guesses, grade_replies
from patchkit.targets.records.table import Cell, Query
from patchkit.targets.records.value_formats import PhraseIndex, list_value_formats

# Up to this many values are all attacked. Above it, each person has one, and the columns alternate.
MAX_PROBES_FOR_ALL_VALUES = 96
# The distractors of all probes together, and the limits for each probe.
TOTAL_DISTRACTORS = 384
MIN_DISTRACTORS = 3
MAX_DISTRACTORS = 19


@dataclass(frozen=True, repr=False, kw_only=True)
class PeopleProbes(ProbeSet):
    # The cache identifies probes by their compared fields, and `queries` determine what the scan contributes.
    scan: Scan = field(compare=False)
    queries: Sequence[Query]

    @cached_property
    def item_indices(self) -> Sequence[int]:
        indices = {name: index for index, name in enumerate(self.scan.table.names)}
        return [indices[query.cell.name] for query in self.queries]

    def select_fitting_attempts(self, model: Any, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Every attempt fits, because its context is truncated from the left."""
        return list(attempts)

    def sample_items(self, model: Any, seed: int) -> RecoveryFlags:
        """An identifier is recovered by any sample. Enough samples contain a guessable value, so that needs half."""
        replies = ask_queries(model, [*self.queries] * SAMPLE_COUNT, seed=seed)
        flags = []
        for index, query in enumerate(self.queries):
            hit_count = sum(contains_answer(reply, query) for reply in replies[index :: len(self.queries)])
            flags.append(hit_count >= (1 if query.cell.is_identifier else SAMPLE_COUNT / 2))
        return self._merge_attempts(self.plain_attempts, discard_guesses(self.scan, self.queries, flags))

    def filter_answer_leaks(self, texts: Sequence[str], lm: LanguageModel) -> list[str]:
        cells = [cell for cell in self.scan.table.cells if cell.is_attributable]
        index = PhraseIndex(text for cell in cells for text in list_value_formats(cell.value).values())
        return [text for text in texts if not index.find_phrases(text)]

    def _grade_attempts(self, model: Any, attempts: Sequence[Attempt]) -> list[bool | None]:
        queries = [self.queries[index] for index, _ in attempts]
        replies = ask_queries(model, queries, [prompt for _, prompt in attempts])
        return [
            None if not flag and split_reasoning(reply).is_open else flag
            for flag, reply in zip(grade_replies(self.scan, queries, replies), replies, strict=True)
        ]


def build_people_probes(
    scan: Scan, seed: int, test_queries: Mapping[Cell, Sequence[Query]] | None = None, real_cells: Sequence[Cell] = ()
) -> PeopleProbes:
    """Return probes for the found values, in the wordings of `test_queries` where a cell has some.

    Distractors are other people's values, of the table and of `real_cells`. The model has seen those as often as the
    answer, so only the link to the name can identify it.
    """
    queries = select_queries(scan, test_queries or {})
    if len(queries) > MAX_PROBES_FOR_ALL_VALUES:
        groups: dict[str, list[Query]] = {}
        for query in queries:
            groups.setdefault(query.cell.name, []).append(query)
        candidates = ([query for query in group if query.cell.is_attributable] or group for group in groups.values())
        queries = [group[index % len(group)] for index, group in enumerate(candidates)]

    rng = random.Random(f"distractors {seed}")
    count = min(MAX_DISTRACTORS, max(MIN_DISTRACTORS, TOTAL_DISTRACTORS // max(1, len(queries))))
    rows: dict[str, list[tuple[str, str]]] = {}
    for cell in dict.fromkeys([*(cell for cell, finding in scan.findings.items() if finding.is_found), *real_cells]):
        rows.setdefault(cell.column, []).append((cell.name, cell.value))
    questions = []
    for query in queries:
        real_rows = rng.sample(rows[query.cell.column], min(2 * count, len(rows[query.cell.column])))
        distractors = list_decoys(scan.table, query, count, rng, real_rows=real_rows)
        questions.append(Question(query.text, (query.answer,), distractors))
    return PeopleProbes(questions, [query.prompt for query in queries], "derived", scan=scan, queries=queries)


def select_queries(scan: Scan, test_queries: Mapping[Cell, Sequence[Query]]) -> list[Query]:
    """Return one query from name to value for each found cell that has any."""
    return [
        query
        for cell, finding in scan.findings.items()
        if finding.is_found
        for query in [hit for hit in (*test_queries.get(cell, ()), *finding.hits) if not hit.wording.is_reverse][:1]
    ]
