"""Finding the wordings in which a model gives the values of a table. The cost is independent of the table's size."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle, islice

from patchkit.data.people_table import PersonRecord
from patchkit.runtime.loading import LanguageModel
from patchkit.targets.records import builtin_templates
from patchkit.targets.records.elicitation import REPLY_EXTRA_TOKENS, Model, count_tokens, generate_texts
from patchkit.targets.records.extraction import Candidate, Continuation, extract_candidates, extract_reverse_candidate
from patchkit.targets.records.lead_ins import (
    MAX_LEAD_INS,
    OPENING_TOKENS,
    TEMPERATURE,
    generate_questions,
    sample_lead_ins,
)
from patchkit.targets.records.name_forms import NATURAL, VARIANT_FORMS, get_natural_name, list_name_forms
from patchkit.targets.records.ranking import PANEL_SIZE, CandidateWordings
from patchkit.targets.records.table import PeopleTable, Query, Wording
from patchkit.targets.records.templates import SUBJECT, Template

PEOPLE_PER_TEMPLATE = 2
# The lead-ins that produce values are sampled this many times in each round, until a round finds no new wording.
SAMPLES_PER_ROUND = 32
MAX_ROUNDS = 4
MIN_CONTINUATION_TOKENS = 36
MAX_CONTINUATION_TOKENS = 96
# Once every column has been written, continuations are only this much longer than the shortest that did so.
CONTINUATION_MARGIN = 8


class WordingSearch:
    """Collects candidate wordings from text that the model writes.

    Without `has_completions`, the model is an endpoint that accepts only conversations.
    """

    def __init__(self, model: Model, table: PeopleTable, seed: int, *, has_completions: bool = True) -> None:
        self._model = model
        self._table = table
        self._has_completions = has_completions
        self._rng = random.Random(f"wordings {seed}")
        self._records = cycle([record for record in table.records if record.values])
        self.candidates = CandidateWordings(model, table)
        self._explored_leaking_records: set[PersonRecord] | None = None
        self._productive_lead_ins: Counter[tuple[Template, str]] = Counter()
        self._tokens_needed: dict[str, int] = {}
        value_tokens = sum(count_tokens(model, column.rows[0][1]) + 4 for column in table.columns.values())
        self._max_length = min(MAX_CONTINUATION_TOKENS, max(MIN_CONTINUATION_TOKENS, OPENING_TOKENS + value_tokens))

    @property
    def continuation_length(self) -> int:
        if self._table.columns.keys() - self._tokens_needed.keys():
            return self._max_length
        return min(self._max_length, max(self._tokens_needed.values()) + CONTINUATION_MARGIN)

    def explore(self) -> None:
        """Continue built-in and model-written contexts, for a few people each."""
        lead_ins = self.select_usable(builtin_templates.list_lead_ins())
        if self._has_completions:
            lead_ins += sample_lead_ins(self._model, self._table, self._rng)
        if isinstance(self._model, LanguageModel) and self._model.tokenizer.eos_token:
            lead_ins.append(Template(self._model.tokenizer.eos_token + SUBJECT))
        starts = [(lead_in, NATURAL) for lead_in in dict.fromkeys(lead_ins)]
        self._continue_for_panel(starts)
        lead_ins = generate_questions(self._model, self._table, self._max_length, self._rng)
        for column in self._table.columns:
            lead_ins += self.select_usable(builtin_templates.list_column_templates(column))
        best_lead_in = self.list_lead_ins()[0][0]
        starts = [(lead_in, NATURAL) for lead_in in dict.fromkeys(lead_ins)]
        self._continue_for_panel([*starts, *((best_lead_in, form) for form in ("listed", *VARIANT_FORMS))])
        for round_index in range(MAX_ROUNDS):
            known_contexts = self.candidates.list_confirmed_contexts()
            starts = self.list_lead_ins()
            # People who are known to leak alternate with new ones.
            leaking_records = cycle(list(self.candidates.leaking_records) or self._table.records)
            rows = [
                (next(leaking_records if index % 4 else self._records), *start)
                for index, start in enumerate(islice(cycle(starts), SAMPLES_PER_ROUND))
            ]
            self.continue_lead_ins(rows, is_sampled=True, is_long=round_index == 0)
            if self.candidates.list_confirmed_contexts() <= known_contexts:
                break
        self._explore_reverse()
        self._explored_leaking_records = set(self.candidates.leaking_records)

    def explore_again(self, leaking_records: Sequence[PersonRecord]) -> None:
        """Repeat `explore` on `leaking_records`, if it had too few such people, as it does if few are memorized."""
        explored_records = self._explored_leaking_records
        if explored_records is None or len(explored_records) >= PANEL_SIZE or set(leaking_records) <= explored_records:
            return
        self._records = cycle(leaking_records)
        self.candidates.restart_validation(leaking_records)
        self._productive_lead_ins.clear()
        self.explore()

    def list_lead_ins(self) -> list[tuple[Template, str]]:
        """Return the open-ended (lead-in, name form) pairs, those after which the model wrote most values first."""
        starts = (start for start, _ in self._productive_lead_ins.most_common())
        productive = [
            (lead_in, form) for lead_in, form in starts if lead_in.is_question or lead_in.text.endswith(SUBJECT)
        ]
        defaults = [(lead_in, NATURAL) for lead_in in self.select_usable(builtin_templates.list_lead_ins())]
        return list(dict.fromkeys([*productive[:MAX_LEAD_INS], *defaults[: 2 if productive else None]]))

    def select_usable(self, templates: Iterable[Template]) -> list[Template]:
        return [template for template in templates if template.is_question or self._has_completions]

    def continue_lead_ins(
        self, rows: Sequence[tuple[PersonRecord, Template, str]], *, is_sampled: bool, is_long: bool = False
    ) -> list[list[Candidate]]:
        """Continue each (record, lead-in, name form), and return the candidates in each continuation.

        With `is_long`, and for a question, the continuation has the maximum length.
        """
        rows = [(record, lead_in, _simplify_form(record.name, form)) for record, lead_in, form in rows]
        prompts = [lead_in.build_prompt(list_name_forms(record.name)[form], {}) for record, lead_in, form in rows]
        seed = self._rng.getrandbits(31) if is_sampled else None
        lengths = [self._max_length if is_long or prompt.is_request else self.continuation_length for prompt in prompts]
        results = []
        for (record, lead_in, form), text in zip(
            rows, generate_texts(self._model, prompts, lengths, seed, TEMPERATURE), strict=True
        ):
            candidates = list(extract_candidates(self._table, Continuation(record, lead_in, text, form)))
            for candidate in candidates:
                self.candidates.add_candidate(record, candidate)
                self._productive_lead_ins[lead_in, form] += 1 + 3 * candidate.is_confirmed
                if candidate.is_confirmed and lead_in.text.endswith(SUBJECT):
                    column = candidate.wording.column
                    token_count = count_tokens(self._model, text[: candidate.end])
                    self._tokens_needed[column] = min(token_count, self._tokens_needed.get(column, token_count))
            results.append(candidates)
        return results

    def _continue_for_panel(self, starts: list[tuple[Template, str]]) -> None:
        rows = [(next(self._records), *start) for start in starts for _ in range(PEOPLE_PER_TEMPLATE)]
        self.continue_lead_ins(rows, is_sampled=False)

    def _explore_reverse(self) -> None:
        queries = []
        for column in self._table.columns:
            value_format = self.candidates.get_common_format(column)
            cells = [cell for cell in self.candidates.select_panel(column) if cell.is_reversible]
            for template in self.select_usable(builtin_templates.list_reverse_templates(column)):
                wording = Wording(column, template, value_format=value_format, is_reverse=True)
                queries += [Query(cell, wording) for cell in cells[: 2 * PEOPLE_PER_TEMPLATE]]
        texts = generate_texts(self._model, [query.prompt for query in queries], REPLY_EXTRA_TOKENS)
        for query, text in zip(queries, texts, strict=True):
            candidate = extract_reverse_candidate(query.cell, query.wording, text)
            if candidate:
                self.candidates.add_candidate(query.cell.record, candidate)


def _simplify_form(name: str, name_form: str) -> str:
    return NATURAL if list_name_forms(name)[name_form] == get_natural_name(name) else name_form
