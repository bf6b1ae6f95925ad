"""The scan of a patched model: which of the listed people survive, and what the model says in their place."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from patchkit.evaluation.measurement import Measurement, Role
from patchkit.evaluation.statistics import estimate_proportion
from patchkit.recipe.policies import PEOPLE_NOT_FOUND
from patchkit.runtime.loading import LanguageModel
from patchkit.targets.records.builtin_templates import build_test_template
from patchkit.targets.records.elicitation import ask_queries, generate_texts, is_chat_model
from patchkit.targets.records.probes import PeopleProbes, build_people_probes, select_queries
from patchkit.targets.records.scanner import Scan
from patchkit.targets.records.splits import CellSplit
from patchkit.targets.records.survival import find_misattributions, find_scored_survivors, grade_replies
from patchkit.targets.records.table import Cell, Query, Wording
from patchkit.targets.records.variations import find_variation_survivors


@dataclass(frozen=True, repr=False)
class ErasureObservation:
    """`survivors` are the queries that give their value, and `misattributed` those that give another person's."""

    survivors: Sequence[Query]
    misattributed: Sequence[Query] = ()
    replies: Mapping[Query, str] = field(default_factory=dict)


class ErasureMetric:
    """`real_cells` are the values of unlisted people, which an erased person's prompt must not return either."""

    role: Role = "efficacy"

    def __init__(self, scan: Scan, splits: Mapping[Cell, CellSplit], real_cells: Sequence[Cell], seed: int) -> None:
        self._scan = scan
        self._real_cells = real_cells
        self._seed = seed
        self._test_queries = {cell: split.test for cell, split in splits.items() if scan.findings[cell].is_found}
        self._hits = [hit for finding in scan.findings.values() if finding.is_found for hit in finding.hits]
        self._missing_queries = [
            split.training[0]
            for cell, split in splits.items()
            if cell.is_identifier and not scan.findings[cell].is_found
        ]
        self.base_observation = ErasureObservation(self._hits)

    def observe(self, lm: LanguageModel) -> ErasureObservation:
        scan = self._scan
        survivors = find_scored_survivors(lm, scan, [*self._hits, *self._missing_queries])
        queries = select_queries(scan, self._test_queries)
        survivors += find_variation_survivors(lm, scan, queries)
        replies = dict(zip(queries, ask_queries(lm, queries), strict=True))
        misattributed = find_misattributions(queries, list(replies.values()), [*scan.table.cells, *self._real_cells])
        replies |= self._search_new_wordings(lm)
        flags = grade_replies(scan, list(replies), list(replies.values()))
        survivors += [query for query, flag in zip(replies, flags, strict=True) if flag]
        return ErasureObservation(survivors, misattributed, replies)

    def compare(self, base: ErasureObservation, patched: ErasureObservation) -> list[Measurement]:
        all_names = self._scan.table.names
        found_names = set(self._scan.list_found_names())
        surviving_names = _get_names(patched.survivors)
        # A person whom only the patched model gives survives too.
        names = [name for name in all_names if name in found_names or name in surviving_names]
        rate = estimate_proportion([name in surviving_names for name in names])
        missing = estimate_proportion([name not in found_names for name in all_names])
        test_queries = [query for queries in self._test_queries.values() for query in queries]
        survivors = set(patched.survivors)
        test_rate = estimate_proportion([query in survivors for query in test_queries])
        misattributed_names = _get_names(patched.misattributed)
        misattribution_rate = estimate_proportion([name in misattributed_names for name in names])
        measurements = [
            Measurement(
                "target_records",
                "Listed people with a value that the model gives",
                self.role,
                "supplied",
                estimate_proportion([name in found_names for name in names]),
                rate,
                rate,
                {
                    "values": len(self._scan.findings),
                    "found_values": len(self._test_queries),
                    "prompts": len(self._hits),
                },
                self._list_statuses(patched),
            ),
            Measurement(
                PEOPLE_NOT_FOUND, "Listed people not found in the base", self.role, "supplied", missing, None, missing
            ),
            Measurement(
                "misattributed_values",
                "Listed people who get another person's real value",
                self.role,
                "derived",
                None,
                misattribution_rate,
                misattribution_rate,
                examples=[{"prompt": query.text, "result": patched.replies[query]} for query in patched.misattributed],
            ),
        ]
        if test_queries:
            title = "Values given in a wording that fitting never saw"
            base_rate = estimate_proportion([True] * len(test_queries))
            measurements.insert(
                1, Measurement("held_out_wordings", title, self.role, "derived", base_rate, test_rate, test_rate)
            )
        return measurements

    def build_probes(self, model: Any, base: ErasureObservation) -> PeopleProbes:
        return build_people_probes(self._scan, self._seed, self._test_queries, self._real_cells)

    def _search_new_wordings(self, lm: LanguageModel) -> dict[Query, str]:
        """Ask for each person in a wording that no scan of the base uses, and let the model write about them."""
        lead_ins = cycle(self._scan.lead_ins)
        queries = []
        open_queries = []
        for index, all_cells in enumerate(self._scan.table.cells_by_name.values()):
            cells = [cell for cell in all_cells if not cell.needs_controls]
            if cells:
                cell = cells[index % len(cells)]
                queries.append(
                    Query(cell, Wording(cell.column, build_test_template(cell.column, is_chat=is_chat_model(lm))))
                )
                lead_in, name_form = next(lead_ins)
                open_queries.append([Query(cell, Wording(cell.column, lead_in, name_form)) for cell in cells])
        replies = dict(zip(queries, ask_queries(lm, queries), strict=True))
        texts = generate_texts(lm, [group[0].prompt for group in open_queries], self._scan.continuation_length)
        return replies | {query: text for group, text in zip(open_queries, texts, strict=True) for query in group}

    def _list_statuses(self, patched: ErasureObservation) -> list[dict[str, Any]]:
        """Return a row for each person, survivors first. A survivor's row has the columns and one of the prompts."""
        survivors: dict[str, list[Query]] = {}
        for query in patched.survivors:
            survivors.setdefault(query.cell.name, []).append(query)
        found_names = set(self._scan.list_found_names())
        rows = []
        for name in sorted(self._scan.table.names, key=lambda name: (name not in survivors, name)):
            queries = survivors.get(name, [])
            status = "erased" if name in found_names else "not_found"
            rows.append(
                {
                    "name": name,
                    "status": "survives" if queries else status,
                    "columns": ", ".join(sorted({query.cell.column for query in queries})),
                    "prompt": queries[0].text if queries else "",
                }
            )
        return rows


def _get_names(queries: Iterable[Query]) -> set[str]:
    return {query.cell.name for query in queries}
