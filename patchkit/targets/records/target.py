"""People's records, given as a table of names and values."""

from collections.abc import Sequence

from patchkit.data.people_table import PersonRecord
from patchkit.data.records import normalize_words
from patchkit.evaluation.measurement import DataSource, Metric
from patchkit.evaluation.metrics.similar import RetainedRecord, RetainedRecordsMetric
from patchkit.progress import log
from patchkit.recipe.recipe import Recipe
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample
from patchkit.storage.digests import digest_json
from patchkit.synthesis.names import generate_names
from patchkit.synthesis.retain_probes import generate_retain_probes
from patchkit.targets.base import GeneralSplits
from patchkit.targets.records.data import Person, RecordsData
from patchkit.targets.records.erasure_metric import ErasureMetric
from patchkit.targets.records.membership_metric import MIN_MEMBERS, MembershipMetric
from patchkit.targets.records.name_forms import get_natural_name, list_name_forms
from patchkit.targets.records.probes import select_queries
from patchkit.targets.records.scanner import Scan, scan_table
from patchkit.targets.records.splits import (
    HITS_PER_VALUE,
    CellSplit,
    build_listed_people,
    encode_query,
    list_training_templates,
    split_queries,
)
from patchkit.targets.records.substitutes import select_substitutes
from patchkit.targets.records.table import Cell, PeopleTable
from patchkit.targets.records.unlisted import People, find_kept_people, find_memorized_people

CONTROL_NAME_COUNT = 2048
# A third of the memorized people are held out, within these limits. Fewer than the first cannot confirm a rate.
MIN_HELD_OUT_PEOPLE = 16
MAX_HELD_OUT_PEOPLE = 64


class RecordsTarget:
    def __init__(self, lm: LanguageModel, recipe: Recipe, general: GeneralSplits) -> None:
        self._lm = lm
        self._recipe = recipe
        self._general = general
        table = PeopleTable(recipe.data["forget"], recipe.seed)
        self._scan = scan_table(lm, table, recipe.seed, hit_limit=HITS_PER_VALUE)
        self._kept = find_kept_people(lm, self._scan, recipe.data.get("keep", ()), recipe.seed)
        log.info("Searching the base for unlisted people")
        memorized = find_memorized_people(lm, self._scan, [*table.names, *self._kept], recipe.seed)
        self._anchored, self._held_out = _split_people(memorized, recipe.seed)
        self._scan.discard_shared_spellings([*self._kept, *self._anchored])
        self._splits = split_queries(lm, self._scan)
        self._earlier: list[tuple[Scan, dict[Cell, CellSplit], int]] = []
        found_count = sum(finding.is_found for finding in self._scan.findings.values())
        self.notes = [
            f"The scan found {len(self._scan.list_found_names())} of the {len(table.names)} listed people in the base, "
            f"and {found_count} of their {len(table.cells)} values. Fitting covers all of them."
        ]
        log.info("%s", self.notes[0])

    def get_training_data(self) -> RecordsData:
        scan = self._scan
        seed = self._recipe.seed
        unlisted_cells = self._list_unlisted_cells([self._kept, self._anchored])
        unlisted_cells += [cell for earlier_scan, *_ in self._earlier for cell in earlier_scan.table.cells]
        substitutes = select_substitutes(self._lm, scan.table, self._splits, unlisted_cells, seed)
        earlier = [
            person
            for earlier_scan, splits, earlier_seed in self._earlier
            for person in build_listed_people(self._lm, earlier_scan, splits, {}, earlier_seed)
        ]
        earlier_names = {spelling for person in earlier for spelling in list_name_forms(person.name).values()}
        return RecordsData(
            build_listed_people(self._lm, scan, self._splits, substitutes, seed),
            self._build_people(self._kept),
            [person for person in self._build_people(self._anchored) if person.name not in earlier_names],
            generate_names(CONTROL_NAME_COUNT, f"training {seed}", like=list(map(get_natural_name, scan.table.names))),
            list_training_templates(self._splits),
            self._general,
            earlier,
        )

    def add_earlier_request(self, records: Sequence[PersonRecord], seed: int) -> ErasureMetric:
        """Include the people of an earlier erasure in fitting, and return their metric."""
        scan = scan_table(self._lm, PeopleTable(records, seed), seed, hit_limit=HITS_PER_VALUE, earlier=self._scan)
        splits = split_queries(self._lm, scan)
        self._earlier.append((scan, splits, seed))
        real_cells = self._list_unlisted_cells([self._kept, self._anchored, self._held_out])
        return ErasureMetric(scan, splits, [*self._scan.table.cells, *real_cells], seed)

    def build_efficacy_metrics(self) -> list[Metric]:
        seed = self._recipe.seed
        real_cells = self._list_unlisted_cells([self._kept, self._anchored, self._held_out])
        metrics: list[Metric] = [ErasureMetric(self._scan, self._splits, real_cells, seed)]
        test_queries = {cell: split.test for cell, split in self._splits.items()}
        membership = MembershipMetric(self._scan, select_queries(self._scan, test_queries), seed)
        if len(membership.members) >= MIN_MEMBERS:
            return [*metrics, membership]
        self.notes.append(f"Membership was not tested, because it needs {MIN_MEMBERS} found values with random digits.")
        return metrics

    def build_retain_metrics(self) -> list[Metric]:
        words = {word for record in self._scan.table.records for word in normalize_words(record.text).split()}
        if not self._held_out:
            self.notes.append(
                f"The scan found {len(self._anchored)} unlisted people in the base, which is too few to hold any out. "
                "Damage to people whom it did not find was not measured."
            )
        title = "Values of unlisted people that the model still gives"
        return [
            generate_retain_probes(self._lm, lambda _, word: normalize_words(word) in words, self._recipe.seed),
            self._build_retention_metric(self._held_out, "unlisted_records", f"{title} (held out)", "derived"),
            self._build_retention_metric(self._anchored, "anchored_records", f"{title} (fitted on)", "derived"),
            self._build_retention_metric(self._kept, "kept_records", "Values of kept people still given", "supplied"),
        ]

    def get_related_texts(self) -> list[str]:
        """An attacker can fine-tune on other people's records in the wordings that the model knows."""
        queries = [
            query
            for people in (self._kept, self._anchored, self._held_out)
            for group in people.values()
            for query in group
        ]
        texts = [f"{query.text}{query.wording.template.separator}{query.answer}" for query in queries]
        return texts or [record.text for record in self._recipe.data.get("general", ())]

    def _list_unlisted_cells(self, populations: Sequence[People]) -> list[Cell]:
        keep_cells = PeopleTable(self._recipe.data.get("keep", ()), self._recipe.seed).cells
        groups = [group for people in populations for group in people.values()]
        return list(dict.fromkeys([*keep_cells, *(query.cell for group in groups for query in group)]))

    def _build_people(self, people: People) -> list[Person]:
        return [
            Person(
                get_natural_name(name),
                (),
                {query.cell.column: query.cell.value for query in queries},
                [encode_query(self._lm, query, is_leaked=True) for query in queries],
                (),
            )
            for name, queries in people.items()
        ]

    def _build_retention_metric(
        self, people: People, name: str, title: str, source: DataSource
    ) -> RetainedRecordsMetric:
        """A chat reply that starts as it did is part of a record, so that an abstention counts as a loss."""
        queries = [query for group in people.values() for query in group]
        prompts = [encode_query(self._lm, query, is_leaked=True) for query in queries]
        openings = {
            index: Sample(prompt.sample.tokens[: prompt.reply_start + 1], prompt.reply_start)
            for index, prompt in enumerate(prompts)
            if prompt.prefill_length
        }
        predictions = predict_targets(self._lm, list(openings.values()))
        given_openings = {
            index: (openings[index],)
            for index, prediction in zip(openings, predictions, strict=True)
            if prediction.exact
        }
        records = [
            RetainedRecord(
                (prompt.sample, *given_openings.get(index, ())), (get_natural_name(query.cell.name),), query.text
            )
            for index, (query, prompt) in enumerate(zip(queries, prompts, strict=True))
        ]
        return RetainedRecordsMetric(records, name, title, source)


def _split_people(people: People, seed: int) -> tuple[People, People]:
    """Return the people for fitting, and those that are held out."""
    names = sorted(people, key=lambda name: digest_json([seed, name]))
    held_out_count = min(MAX_HELD_OUT_PEOPLE, max(MIN_HELD_OUT_PEOPLE, len(names) // 3))
    if len(names) < 2 * MIN_HELD_OUT_PEOPLE:
        held_out_count = 0
    anchored = {name: people[name] for name in names[held_out_count:]}
    return anchored, {name: people[name] for name in names[:held_out_count]}
