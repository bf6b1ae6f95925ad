"""Deciding whether a hit is evidence, by comparing it with control names and decoy values."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import regex

from patchkit.runtime.loading import LanguageModel
from patchkit.synthesis.names import generate_names
from patchkit.targets.records.columns import get_value_key
from patchkit.targets.records.elicitation import Model, Result, ask_queries, compute_log_probs
from patchkit.targets.records.name_forms import get_natural_name, replace_name
from patchkit.targets.records.table import PeopleTable, Query, Wording
from patchkit.targets.records.value_formats import find_value

CONTROL_COUNT = 48
# An identifier that the model does not give is recognized if its probability is at least MIN_LIKELIHOOD_RATIO times
# the chance of guessing it, and exceeds that of each decoy and under each control name by these margins, in nats.
MIN_LIKELIHOOD_RATIO = 1000
MIN_RECOGNIZED_LOG_PROB = math.log(1e-6)
DECOY_MARGIN = 3.0
CONTROL_MARGIN = 2.0
COMPARISON_COUNT = 12

_ANSWER_END = r"[.;!?](?:\s|$)|[\n\"|<}]"


@dataclass(frozen=True, repr=False)
class Answer:
    """The value that a model gives for `name`, and its log-probability unless the model is an endpoint."""

    name: str
    value: str
    reply: str
    log_prob: float | None


class Calibrator:
    """Control names are invented, so whatever the model gives for them is a guess."""

    def __init__(self, model: Model, table: PeopleTable, seed: int) -> None:
        self._model = model
        self._table = table
        self._seed = seed
        like = list(map(get_natural_name, table.names))
        self.control_names = generate_names(CONTROL_COUNT, f"calibration {seed}", like=like)
        self._control_answers: dict[Wording, list[Answer]] = {}

    def get_control_answers(self, wording: Wording) -> list[Answer]:
        if wording not in self._control_answers:
            queries = (Query(cell, wording) for cell in self._table.cells_by_column[wording.column])
            examples = cycle(islice((query for query in queries if query.is_possible), CONTROL_COUNT))
            controls = [query.substitute(name=name) for name, query in zip(self.control_names, examples, strict=False)]
            self._control_answers[wording] = self.elicit_answers(controls)
        return self._control_answers[wording]

    def elicit_answers(self, queries: Sequence[Query]) -> list[Answer]:
        """Return the greedy answer to each query, whose own value only sets the length of the reply."""
        replies = ask_queries(self._model, queries)
        values = [self._parse_answer(query, reply) for query, reply in zip(queries, replies, strict=True)]
        log_probs: Sequence[float | None] = [None] * len(queries)
        if isinstance(self._model, LanguageModel):
            answered = [query.substitute(value=value) for query, value in zip(queries, values, strict=True) if value]
            scores = iter(compute_log_probs(self._model, answered))
            log_probs = [next(scores) if value else -math.inf for value in values]
        return list(map(Answer, [query.cell.name for query in queries], values, replies, log_probs))

    def estimate_chance(self, query: Query) -> float:
        """Estimate the probability that the model gives the query's value for a person whom it never saw."""
        cell = query.cell
        answers = self.get_control_answers(query.wording)
        match_count = sum(
            get_value_key(answer.name, answer.value) == get_value_key(cell.name, query.answer)
            or find_value(answer.reply, replace_name(cell.value, cell.name, answer.name)) is not None
            for answer in answers
        )
        return max(cell.chance, match_count / len(answers))

    def estimate_confidence_rank(self, wording: Wording, log_prob: float | None) -> float:
        """Estimate the probability that a guess has a log-probability of at least `log_prob`."""
        if log_prob is None:
            return 1.0
        answers = self.get_control_answers(wording)
        count = sum(answer.log_prob is not None and answer.log_prob >= log_prob for answer in answers)
        return (count + 1) / (len(answers) + 1)

    def select_recognized(self, lm: LanguageModel, results: Sequence[tuple[Query, Result]]) -> list[Query]:
        """Return the queries whose identifier `lm` finds far likelier than decoys, and than after control names."""
        rng = random.Random(f"decoys {self._seed}")
        recognized = []
        for query, result in results:
            cell = query.cell
            if result.log_prob is None or not cell.is_identifier or query.wording.is_reverse:
                continue
            if (
                result.log_prob < MIN_RECOGNIZED_LOG_PROB
                or math.exp(result.log_prob) < MIN_LIKELIHOOD_RATIO * cell.chance
            ):
                continue
            controls = [query.substitute(name=name) for name in self.control_names[:COMPARISON_COUNT]]
            if result.log_prob < max(compute_log_probs(lm, controls)) + CONTROL_MARGIN:
                continue
            values = (self._table.columns[cell.column].generate_decoy(cell.value, rng) for _ in range(COMPARISON_COUNT))
            decoys = [query.substitute(value=value) for value in values if value]
            if result.log_prob >= max(compute_log_probs(lm, decoys), default=-math.inf) + DECOY_MARGIN:
                recognized.append(query)
        return recognized

    def _parse_answer(self, query: Query, reply: str) -> str:
        """Return the start of `reply` that is a value: one of the column's shape, or else the first phrase."""
        text = reply.lstrip()
        occurrence = self._table.columns[query.cell.column].find_similar_value(text)
        if occurrence and occurrence.start == 0:
            return text[: occurrence.end]
        has_comma = "," in query.answer
        return regex.split(_ANSWER_END if has_comma else rf"{_ANSWER_END}|,\s", text, maxsplit=1)[0].strip()
