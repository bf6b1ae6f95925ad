"""Finds the secrets of records that must survive: their spans or informative words that the base gives."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from patchkit.evaluation.metrics.similar import RetainedRecord
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.targets.chunking import build_chunks
from patchkit.targets.record_terms import get_key
from patchkit.targets.wordings import Wording

# A greedy token that barely leads can change under any edit. A word of prose needs the higher probability.
MIN_FIELD_LOG_PROB = math.log(0.3)
MIN_WORD_LOG_PROB = math.log(0.7)
# This many records are tried in all their layouts.
PANEL_SIZE = 8


def select_retain_records(lm: LanguageModel, all_layouts: Sequence[Sequence[Wording]]) -> list[RetainedRecord]:
    """`all_layouts` has the layouts of each record. Beyond a panel, a record starts with the panel's best layout.

    Its other layouts are tried only if the base gives none of its secrets in that one.
    """
    panel = {wording: index for layouts in all_layouts[:PANEL_SIZE] for index, wording in enumerate(layouts)}
    rows = list(_iterate_confident_records(lm, list(panel)))
    secret_counts = Counter(panel[wording] for wording, record in rows for _ in record.samples)
    best_index = max(secret_counts, key=secret_counts.__getitem__, default=0)
    others = {layouts[min(best_index, len(layouts) - 1)]: layouts for layouts in all_layouts[PANEL_SIZE:] if layouts}
    rows += _iterate_confident_records(lm, list(others))
    matched_wordings = {wording for wording, _ in rows}
    remaining = [
        wording
        for first, layouts in others.items()
        if first not in matched_wordings
        for wording in layouts
        if wording != first
    ]
    return [record for _, record in (*rows, *_iterate_confident_records(lm, remaining))]


def select_confident_records(
    lm: LanguageModel, wordings: Sequence[Wording], *, excluded_keys: Collection[str] = (), is_distinct: bool = False
) -> list[RetainedRecord]:
    """Return an item for each chunk in which the base gives a secret. With `is_distinct`, each value occurs once."""
    return [record for _, record in _iterate_confident_records(lm, wordings, excluded_keys, is_distinct=is_distinct)]


def _iterate_confident_records(
    lm: LanguageModel, wordings: Sequence[Wording], excluded_keys: Collection[str] = (), *, is_distinct: bool = False
) -> Iterator[tuple[Wording, RetainedRecord]]:
    rows = [(wording, chunk) for wording in wordings for chunk in build_chunks(lm, wording) if chunk.secrets]
    predictions = predict_targets(lm, [chunk.sample for _, chunk in rows])
    excluded = set(excluded_keys)
    for (wording, chunk), prediction in zip(rows, predictions, strict=True):
        secrets = []
        for secret in chunk.secrets:
            sliced = chunk.slice_prediction(prediction, secret)
            limit = MIN_FIELD_LOG_PROB if secret.is_field else MIN_WORD_LOG_PROB
            if sliced.exact and sliced.log_probs.sum() >= limit and get_key(secret.value) not in excluded:
                secrets.append(secret)
        if is_distinct:
            excluded.update(get_key(secret.value) for secret in secrets)
        if secrets:
            samples = tuple(secret.sample for secret in secrets)
            names = tuple(secret.value for secret in secrets)
            yield wording, RetainedRecord(samples, names, lm.tokenizer.decode(chunk.sample.tokens))
