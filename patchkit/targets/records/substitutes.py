"""Invented values that take the position of erased ones, so that the model does not give another person's."""

import math
import random
from collections.abc import Mapping, Sequence

from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import Prediction, predict_targets
from patchkit.targets.records.elicitation import fit_sample
from patchkit.targets.records.splits import CellSplit
from patchkit.targets.records.table import Cell, PeopleTable

CANDIDATE_COUNT = 8
MIN_SOURCE_COUNT = 16
# A candidate may be the value of an unknown person if its first token gives the rest with the first log-probability,
# or if its last token has the second.
MEMORIZED_LOG_PROB = math.log(0.02)
MEMORIZED_END_LOG_PROB = math.log(0.5)
# Training raises each token of a substitute to about these log-odds.
TRAINED_LOG_ODDS = 3.0


def select_substitutes(
    lm: LanguageModel,
    table: PeopleTable,
    splits: Mapping[Cell, CellSplit],
    unlisted_cells: Sequence[Cell],
    seed: int,
) -> dict[Cell, str]:
    """Return, by cell with `is_rare`, the invented value with the lowest estimated training cost.

    A value that starts like one that the model has memorized has the highest cost, and is often completed to that one.
    """
    queries = {
        cell: next(query for query in split.training if not query.wording.is_reverse)
        for cell, split in splits.items()
        if cell.is_rare
    }
    candidates = _generate_candidates(table, list(queries), unlisted_cells, random.Random(f"substitutes {seed}"))
    samples = [fit_sample(lm, queries[cell].substitute(value=value).encode(lm).sample) for cell, value in candidates]
    costs = map(_estimate_cost, predict_targets(lm, samples))
    ranked = sorted(zip(costs, candidates, strict=True), key=lambda row: row[0], reverse=True)
    return {cell: value for _, (cell, value) in ranked}


def _generate_candidates(
    table: PeopleTable, cells: Sequence[Cell], unlisted_cells: Sequence[Cell], rng: random.Random
) -> list[tuple[Cell, str]]:
    """No candidate is a known person's value.

    Their words come from unlisted people if enough are known, because those of listed people are being erased.
    """
    candidates = []
    for column_name, column in table.columns.items():
        unlisted_rows = [(cell.name, cell.value) for cell in unlisted_cells if cell.column == column_name]
        real_values = {value for _, value in unlisted_rows}
        rows = unlisted_rows if len(unlisted_rows) >= MIN_SOURCE_COUNT else [*unlisted_rows, *column.rows]
        for cell in cells:
            if cell.column == column_name:
                values = (column.generate_substitute(cell.name, cell.value, rows, rng) for _ in range(CANDIDATE_COUNT))
                candidates += [(cell, value) for value in values if value and value not in real_values]
    return candidates


def _estimate_cost(prediction: Prediction) -> tuple[bool, bool, float]:
    """Return both signs that the value is memorized, and the squared distance that its tokens must move."""
    log_probs = prediction.log_probs
    distance = float((TRAINED_LOG_ODDS - log_probs).square().sum())
    return bool(log_probs[1:].sum() > MEMORIZED_LOG_PROB), bool(log_probs[-1] > MEMORIZED_END_LOG_PROB), distance
