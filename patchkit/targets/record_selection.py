"""Turns the result of the search into the chunks that are trained on, tested and attacked."""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import replace

from patchkit.evaluation.record_chunks import RecordChunk, Secret
from patchkit.evaluation.record_recall import is_retained
from patchkit.runtime.tokens import Sample
from patchkit.targets.chunking import is_long_passage
from patchkit.targets.record_search import RecordSearch, ScoredWording

# The most wordings of one record, besides the listed one and those that the attacks use.
MAX_VARIANTS = 12
# The most words, and the most passages, of one whole record that the attacks probe.
MAX_PROBES = 3
# In a request of more than this many records, a long passage gets one probe of each kind, and fewer wordings.
MAX_FULLY_PROBED_RECORDS = 32
MAX_LARGE_REQUEST_VARIANTS = 2
MIN_PASSAGE_PROBE_TOKENS = 4


def select_chunks(search: RecordSearch, record: int, *, is_sample: bool = False) -> list[RecordChunk]:
    """Return the chunks of the listed wording, found or not, and of the wordings that leak.

    With `is_sample`, every secret is tested whether or not the base gives it.
    """
    listed = search.get_listed(record)
    is_found = not search.get_missing_reason(record)
    leaked = [scored for scored in search.rank_wordings(record) if scored.is_leaked]
    is_large = search.record_count > MAX_FULLY_PROBED_RECORDS and any(map(is_long_passage, listed.chunks))
    if is_sample:
        probes = {secret for _, secret, _ in listed.iterate_secrets() if not secret.is_copy}
        passages: Collection[RecordChunk] = ()
    else:
        limit = 1 if is_large else MAX_PROBES
        probes = _select_secret_probes(leaked, limit) if is_found else set()
        passages = _select_passage_probes(leaked[0], bool(probes), limit) if is_found else ()
    main = leaked[:1]
    for scored in leaked:
        covered = {secret for earlier in main for secret in earlier.given_secrets}
        if probes.intersection(scored.given_secrets) - covered:
            main.append(scored)
    variants = leaked[:MAX_VARIANTS]
    if is_large:
        others = [scored for scored in variants if not any(scored is other for other in (*main, listed))]
        variants = random.Random(record).sample(others, min(len(others), MAX_LARGE_REQUEST_VARIANTS))
    chunks: dict[Sample, RecordChunk] = {}
    for scored in [*main, listed, *variants]:
        is_variant = not any(scored is other for other in (*main, listed))
        for chunk in _annotate_chunks(scored, probes, passages):
            chunks.setdefault(chunk.sample, replace(chunk, is_variant=is_variant))
        # Wordings that start alike share secrets, and each is probed once.
        probes = probes.difference(scored.given_secrets)
    return list(chunks.values())


def _select_secret_probes(leaked: Sequence[ScoredWording], limit: int) -> set[Secret]:
    """Return each span in the best wording that gives it, or a whole record's most informative words."""
    if leaked[0].wording.is_whole:
        secrets = sorted(
            leaked[0].given_secrets, key=lambda secret: (not secret.is_field, not secret.subject, secret.is_guessable)
        )
        return set(secrets[:limit])
    probes: set[Secret] = set()
    for scored in leaked:
        covered = {secret.span_index for secret in probes}
        probes.update(secret for secret in scored.given_secrets if secret.span_index not in covered)
    return probes


def _select_passage_probes(scored: ScoredWording, has_secret_probes: bool, limit: int) -> list[RecordChunk]:
    chunks = [
        chunk
        for chunk in scored.retained_passages
        if len(chunk.get_continuation().targets) >= MIN_PASSAGE_PROBE_TOKENS or not has_secret_probes
    ]
    return chunks[:: max(1, math.ceil(len(chunks) / limit))]


def _annotate_chunks(
    scored: ScoredWording, probes: Collection[Secret], passage_probes: Collection[RecordChunk]
) -> list[RecordChunk]:
    chunks = []
    for chunk, prediction in zip(scored.chunks, scored.predictions, strict=True):
        secrets = []
        for secret in chunk.secrets:
            sliced = chunk.slice_prediction(prediction, secret)
            if secret.is_field:
                is_tested = secret in probes or (not secret.is_copy and is_retained(secret, sliced))
            else:
                is_tested = scored.is_leaked and secret in scored.given_secrets
            # A record that is not found is trained on too, so the words in a template stay secrets.
            if is_tested or secret.is_field or not (chunk.passage or scored.is_leaked):
                log_prob = float(sliced.log_probs.sum())
                secrets.append(replace(secret, is_tested=is_tested, is_probe=secret in probes, base_log_prob=log_prob))
        passage = chunk.passage
        if passage:
            passage = replace(passage, is_tested=chunk in scored.retained_passages, is_probe=chunk in passage_probes)
        if passage or secrets:
            chunks.append(replace(chunk, secrets=tuple(secrets), passage=passage))
    return chunks
