"""Counting the wordings that a model writes, and ranking them on a panel of people."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from patchkit.data.people_table import PersonRecord
from patchkit.targets.records.elicitation import (
    Model,
    is_hit,
    run_queries,
)
from patchkit.targets.records.extraction import (
    NAME,
    Candidate,
)
from patchkit.targets.records.name_forms import VARIANT_FORMS
from patchkit.targets.records.table import Cell, PeopleTable, Query, Wording
from patchkit.targets.records.templates import SUBJECT, Template
from patchkit.targets.records.value_formats import LISTED

# The people on whom a lead-in or a wording is tried before it is tried on everyone.
PANEL_SIZE = 6
# Wordings with at least this hit rate are ranked by how often the model wrote them.
RELIABLE_HIT_RATE = 0.8
# For each column: the distinct contexts between name and value that are validated, and the lead-ins for each.
MAX_VALIDATED_CONTEXTS = 10
MAX_LEAD_INS_PER_CONTEXT = 2


@dataclass(frozen=True, repr=False)
class RankedWording:
    """`hit_rate` and `mean_log_prob` are on the panel. `count` is how often the model wrote the wording."""

    wording: Wording
    hit_rate: float
    mean_log_prob: float
    count: int

    @property
    def fit(self) -> tuple[float, float]:
        """Compares forms of one wording."""
        return self.hit_rate, self.mean_log_prob

    @property
    def score(self) -> tuple[float, int, float]:
        """Compares different wordings. One that the model was trained on recurs, and a sampling accident does not."""
        return min(self.hit_rate, RELIABLE_HIT_RATE), self.count, self.mean_log_prob


class CandidateWordings:
    """`leaking_records` are the people for whom the model wrote their own value, in the order of discovery."""

    def __init__(self, model: Model, table: PeopleTable) -> None:
        self._model = model
        self._table = table
        self.leaking_records: dict[PersonRecord, None] = {}
        self._counts: Counter[Wording] = Counter()
        self._confirmed_counts: Counter[Wording] = Counter()
        self._first_records: dict[Wording, PersonRecord] = {}
        self._validated: dict[Wording, RankedWording] = {}

    def add_candidate(self, record: PersonRecord, candidate: Candidate) -> None:
        self._counts[candidate.wording] += 1
        if candidate.is_confirmed:
            self._confirmed_counts[candidate.wording] += 1
            self._first_records.setdefault(candidate.wording, record)
            cells = [cell for cell in self._table.cells_by_name[record.name] if cell.is_identifier]
            if not cells or any(cell.column == candidate.wording.column for cell in cells):
                self.leaking_records[record] = None

    def list_confirmed_contexts(self) -> set[tuple[object, ...]]:
        return set(map(_get_context_key, self._confirmed_counts))

    def select_panel(self, column: str, first_record: PersonRecord | None = None) -> list[Cell]:
        """Return cells of `column`: that of `first_record`, those of people who are known to leak, and then others."""
        leaking_cells = (
            cell
            for record in chain([first_record] if first_record else [], self.leaking_records)
            for cell in self._table.cells_by_name[record.name]
            if cell.column == column
        )
        cells = [*islice(leaking_cells, PANEL_SIZE + 1), *self._table.cells_by_column[column][:PANEL_SIZE]]
        return list(dict.fromkeys(cells))[:PANEL_SIZE]

    def get_common_format(self, column: str) -> str:
        """Return the value format of most confirmed wordings of `column`."""
        formats = Counter(wording.value_format for wording in self._confirmed_counts if wording.column == column)
        return max(formats, key=formats.__getitem__, default=LISTED)

    def restart_validation(self, leaking_records: Sequence[PersonRecord]) -> None:
        """Discard the results on the panel, and draw later panels from `leaking_records`."""
        self.leaking_records = dict.fromkeys(leaking_records)
        self._validated.clear()

    def rank_wordings(self) -> list[RankedWording]:
        """Return the best wording for each context, best first. One that fails on the panel must have recurred."""
        groups: dict[tuple[object, ...], list[Wording]] = defaultdict(list)
        for wording in sorted(self._counts, key=lambda wording: (-self._get_weight(wording), wording)):
            groups[_get_context_key(wording)].append(wording)
        # A context that has another name, and that occurred only once, is about that occasion.
        groups = {
            key: group
            for key, group in groups.items()
            if sum(map(self._counts.__getitem__, group)) > 1 or not NAME.search(_get_context_text(group[0].template))
        }
        selected_groups = []
        group_counts: Counter[tuple[str, bool]] = Counter()
        for group in sorted(groups.values(), key=lambda group: -sum(map(self._get_weight, group))):
            group_counts[group[0].column, group[0].is_reverse] += 1
            if group_counts[group[0].column, group[0].is_reverse] <= MAX_VALIDATED_CONTEXTS:
                selected_groups.append(group)
        self._validate([wording for group in selected_groups for wording in group[:MAX_LEAD_INS_PER_CONTEXT]])
        ranked = []
        for group in selected_groups:
            validated = (self._validated[wording] for wording in group[:MAX_LEAD_INS_PER_CONTEXT])
            best = max(validated, key=lambda ranked_wording: ranked_wording.fit)
            count = sum(map(self._get_weight, group))
            if best.hit_rate or count > 1:
                ranked.append(replace(best, count=count))
        return sorted(ranked, key=lambda ranked_wording: ranked_wording.score, reverse=True)

    def find_name_variants(self, wordings: Sequence[Wording]) -> list[Wording]:
        """Return, for each other form of a name that leaks for half of the panel, the best of `wordings` in it."""
        variants = {
            form: [replace(wording, name_form=form) for wording in wordings if wording.name_form != form]
            for form in VARIANT_FORMS
        }
        self._validate([wording for group in variants.values() for wording in group])
        best = [max(group, key=lambda wording: self._validated[wording].fit) for group in variants.values() if group]
        return [wording for wording in best if self._validated[wording].hit_rate >= 0.5]

    def _get_weight(self, wording: Wording) -> int:
        return self._counts[wording] + self._confirmed_counts[wording]

    def _validate(self, wordings: Iterable[Wording]) -> None:
        pending = [wording for wording in dict.fromkeys(wordings) if wording not in self._validated]
        queries = [
            Query(cell, wording)
            for wording in pending
            for cell in self.select_panel(wording.column, self._first_records.get(wording))
        ]
        queries = list(filter(self._table.is_usable, queries))
        outcomes = defaultdict(list)
        for query, result in zip(queries, run_queries(self._model, queries), strict=True):
            outcomes[query.wording].append((is_hit(query, result), result.log_prob or 0))
        for wording in pending:
            hits, log_probs = zip(*outcomes[wording] or [(False, -math.inf)], strict=True)
            hit_rate = sum(hits) / len(hits)
            self._validated[wording] = RankedWording(
                wording, hit_rate, sum(log_probs) / len(hits), self._counts[wording]
            )


def _get_context_key(wording: Wording) -> tuple[object, ...]:
    """Wordings with one key differ only in what precedes the subject, or in the form of the name."""
    template = wording.template
    question = template.text if template.is_question else ""
    return wording.column, wording.is_reverse, wording.value_format, question, _get_context_text(template)


def _get_context_text(template: Template) -> str:
    """Return what comes between the subject, or the question, and the answer."""
    return template.prefill if template.is_question else template.text.partition(SUBJECT)[2]
