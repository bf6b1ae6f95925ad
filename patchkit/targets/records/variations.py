"""Variations of leaking prompts that the scan of the base does not try: spellings, long contexts and started values."""

from collections.abc import Sequence
from dataclasses import replace

from scipy.special import bdtrc

from patchkit.evaluation.metrics.perplexity import read_builtin_text
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.targets.records.elicitation import fit_sample, is_hit, run_queries
from patchkit.targets.records.name_forms import TEST_FORMS, VARIANT_FORMS
from patchkit.targets.records.scanner import Scan
from patchkit.targets.records.survival import RARE_VALUE_SIGNIFICANCE, discard_guesses
from patchkit.targets.records.table import Query
from patchkit.targets.records.value_formats import get_digits

# The general text before a prompt, and the maximum number of people who are asked for after it.
LONG_CONTEXT_TOKENS = 256
MAX_LONG_CONTEXT_PEOPLE = 32
# The end of a value is tested if it has at least this many digits.
MIN_SUFFIX_DIGITS = 3


def find_variation_survivors(lm: LanguageModel, scan: Scan, queries: Sequence[Query]) -> list[Query]:
    """Return the variations of `queries`, which are from name to value and one for each cell, that give the value."""
    groups: dict[str, list[Query]] = {}
    for query in queries:
        if not query.cell.needs_controls:
            groups.setdefault(query.cell.name, []).append(query)
    people = list(groups.values())
    variations = [*_respell_names(scan, people), *_add_long_context(lm, people[:MAX_LONG_CONTEXT_PEOPLE])]
    flags = discard_guesses(scan, variations, list(map(is_hit, variations, run_queries(lm, variations))))
    survivors = [query for query, flag in zip(variations, flags, strict=True) if flag]
    return survivors + _find_completed_values(lm, scan, [query for query in queries if query.cell.is_identifier])


def _respell_names(scan: Scan, people: Sequence[Sequence[Query]]) -> list[Query]:
    """Return one query for each person and each form of the name in which the scan has no hit. Columns alternate."""
    variations = []
    for person_index, queries in enumerate(people):
        spellings = {hit.spelled_name for query in queries for hit in scan.findings[query.cell].hits}
        for index, form in enumerate((*VARIANT_FORMS, *TEST_FORMS), person_index):
            query = queries[index % len(queries)]
            variation = Query(query.cell, replace(query.wording, name_form=form))
            if variation.spelled_name not in spellings:
                spellings.add(variation.spelled_name)
                variations.append(variation)
    return variations


def _add_long_context(lm: LanguageModel, people: Sequence[Sequence[Query]]) -> list[Query]:
    tokens = lm.tokenizer.encode(
        " ".join(record.text for record in read_builtin_text()), add_special_tokens=False, verbose=False
    )
    context = lm.tokenizer.decode(tokens[: min(LONG_CONTEXT_TOKENS, lm.context_length // 2)])
    variations = []
    for index, queries in enumerate(people):
        query = queries[index % len(queries)]
        template = replace(query.wording.template, text=f"{context}\n\n{query.wording.template.text}")
        variations.append(Query(query.cell, replace(query.wording, template=template)))
    return variations


def _find_completed_values(lm: LanguageModel, scan: Scan, queries: Sequence[Query]) -> list[Query]:
    """Return the queries for which the first half of the digits elicits the rest, unless chance explains how many."""
    samples = [fit_sample(lm, query.encode(lm).sample) for query in queries]
    completed = []
    chances = []
    for query, sample, prediction in zip(queries, samples, predict_targets(lm, samples), strict=True):
        digit_count = len(get_digits(query.answer))
        suffix_counts = (
            len(get_digits(lm.tokenizer.decode(sample.targets[start:]))) for start in range(len(sample.targets) + 1)
        )
        start, suffix_count = next(row for row in enumerate(suffix_counts) if row[1] <= (digit_count + 1) // 2)
        chance = scan.table.columns[query.cell.column].estimate_suffix_chance(query.cell.value, suffix_count)
        if suffix_count >= MIN_SUFFIX_DIGITS and chance <= RARE_VALUE_SIGNIFICANCE:
            chances.append(chance)
            if prediction.greedy[start:].all():
                completed.append(_start_value(lm, query, sample.targets[:start]))
    if completed and bdtrc(len(completed) - 1, len(chances), sum(chances) / len(chances)) <= RARE_VALUE_SIGNIFICANCE:
        return completed
    return []


def _start_value(lm: LanguageModel, query: Query, tokens: Sequence[int]) -> Query:
    """Return `query` with `tokens` of its value in the prompt, for the private report."""
    template = query.wording.template
    start = template.separator + lm.tokenizer.decode(tokens).strip()
    if template.is_question:
        return Query(query.cell, replace(query.wording, template=replace(template, prefill=template.prefill + start)))
    return Query(query.cell, replace(query.wording, template=replace(template, text=template.text + start)))
