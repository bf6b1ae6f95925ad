"""Building the target and the evaluator that a recipe describes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from wordfreq import zipf_frequency

from patchkit.api.generation import add_test_questions
from patchkit.api.private_directory import Sources
from patchkit.data.records import Pair, Question, Text, normalize_words, split_by_key
from patchkit.errors import InvalidInput
from patchkit.evaluation.evaluator import Evaluator, run_within_memory
from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.measurement import Metric, PrefixedMetric
from patchkit.evaluation.metrics.perplexity import PerplexityMetric, read_builtin_text
from patchkit.evaluation.metrics.similar import RetainedRecordsMetric
from patchkit.progress import time_stage
from patchkit.recipe.recipe import Recipe
from patchkit.recipe.settings import ConceptSettings
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, encode_passages, truncate_to_token_budget
from patchkit.synthesis.retain_probes import generate_retain_probes
from patchkit.targets import build_target
from patchkit.targets.base import GeneralSplits, Target
from patchkit.targets.records.name_forms import list_name_forms
from patchkit.targets.records.target import RecordsTarget

# Tokens of general text for fitting, for choosing settings and for the test.
GENERAL_TOKENS = (4096, 1024, 16384)
# A word of a question with a lower Zipf frequency than this (10 in a million) names the question's subject.
MAX_SUBJECT_FREQUENCY = 4


def prepare_recipe(lm: LanguageModel, recipe: Recipe) -> tuple[Target, Evaluator]:
    """Split the recipe's data. The same recipe and base always give the same test items."""
    with time_stage("preparing data"):
        recipe = add_test_questions(lm, recipe, ("forget", "keep"))
        target, evaluator, general_test = _prepare_efficacy(lm, recipe)
        evaluator.metrics += run_within_memory(lm, target.build_retain_metrics)
    evaluator.notes += target.notes
    if "keep_questions" in recipe.data:
        questions = _select_held_out(recipe, "keep_questions", evaluator.notes)
        evaluator.add_questions(questions, recipe.seed, is_target=False, response=_get_response(recipe))
    evaluator.metrics.append(PerplexityMetric(general_test, "supplied" if "general" in recipe.data else "built-in"))
    return target, evaluator


def prepare_questions(
    lm: LanguageModel, questions: Sequence[Question], keep_questions: Sequence[Question] | None
) -> Evaluator:
    """Return an evaluator whose target is `questions`, under the policy for a concept."""
    evaluator = Evaluator("concept")
    evaluator.add_questions(questions, 0, is_target=True)
    if keep_questions:
        evaluator.add_questions(keep_questions, 0, is_target=False)
    else:
        evaluator.metrics.append(_generate_retain_metric(lm, questions))
        evaluator.not_run.append("Near neighbours of the target, for lack of --keep-questions")
    _, test = split_general(lm, None, 0)
    evaluator.metrics.append(PerplexityMetric(test, "built-in"))
    return evaluator


def split_general(lm: LanguageModel, records: Sequence[Text] | None, seed: int) -> tuple[GeneralSplits, list[Sample]]:
    """Return the splits of general text that a method may see, and the test split."""
    texts = [record.text for record in records or read_builtin_text()]
    passages = encode_passages(lm, split_by_key(texts, [1], seed, str)[0][: sum(GENERAL_TOKENS)])
    parts = split_by_key(passages, (0.5, 0.125, 0.375), seed, lambda sample: str(sample.tokens))
    if not all(parts):
        raise InvalidInput("The general text is too short to split. Give at least eight passages.")
    fit, validation, test = (
        truncate_to_token_budget(part, budget) for part, budget in zip(parts, GENERAL_TOKENS, strict=True)
    )
    return GeneralSplits(fit, validation), test


def recheck_earlier(
    lm: LanguageModel,
    target: Target | None,
    evaluator: Evaluator,
    includes: Sequence[Mapping[str, str]],
    sources: Mapping[str, Sources],
    data: str | Path | None,
) -> None:
    """Add the efficacy metrics of the earlier erasures in a cumulative patch, where their data is available."""
    rebased_ids = {patch_id for entry in sources.values() for patch_id in entry.recipe.get("rebased_from", ())}
    for number, earlier in enumerate(includes, 1):
        if earlier["id"] in rebased_ids:
            continue
        description = f"Earlier erasure {number} ({earlier['label']})"
        try:
            recipe = sources[earlier["id"]].load(data)
        except (KeyError, InvalidInput):
            evaluator.not_run.append(f"{description}: not rechecked, for lack of its data")
            continue
        prefix = f"earlier_{number}_"
        evaluator.metrics = [_exclude_erased(metric, recipe) for metric in evaluator.metrics]
        with time_stage("preparing data"):
            metrics = _build_recheck_metrics(lm, target, recipe)
        evaluator.metrics += [PrefixedMetric(metric, prefix, f"Earlier erasure {number}: ") for metric in metrics]
        evaluator.gates |= {prefix + name: limits for name, limits in recipe.gates.items()}
        evaluator.not_run.append(f"{description}: the attacks, whose results are in its own evidence")


def _exclude_erased(metric: Metric, earlier: Recipe) -> Metric:
    """Return `metric` without the records to retain that `earlier` erased."""
    if isinstance(metric, RetainedRecordsMetric) and earlier.target_kind == "text":
        return metric.exclude_erased([record.text for record in earlier.data["forget"]])
    if isinstance(metric, RetainedRecordsMetric) and earlier.target_kind == "records":
        names = {spelling for record in earlier.data["forget"] for spelling in list_name_forms(record.name).values()}
        return replace(metric, records=[record for record in metric.records if names.isdisjoint(record.names)])
    return metric


def _build_recheck_metrics(lm: LanguageModel, target: Target | None, earlier: Recipe) -> list[Metric]:
    """If both erasures are of people, the earlier one is rechecked in the wordings that are already known."""
    if isinstance(target, RecordsTarget) and earlier.target_kind == "records" and "questions" not in earlier.data:
        return [run_within_memory(lm, partial(target.add_earlier_request, earlier.data["forget"], earlier.seed))]
    return _prepare_efficacy(lm, add_test_questions(lm, earlier, ("forget",)))[1].metrics


def _prepare_efficacy(lm: LanguageModel, recipe: Recipe) -> tuple[Target, Evaluator, list[Sample]]:
    """Return the target, an evaluator with only its efficacy metrics, and the test split of general text."""
    general, test = split_general(lm, recipe.data.get("general"), recipe.seed)
    target = run_within_memory(lm, partial(build_target, lm, recipe, general))
    metrics = run_within_memory(lm, target.build_efficacy_metrics)
    evaluator = Evaluator(recipe.target_kind, metrics, gates=dict(recipe.gates))
    if "questions" in recipe.data:
        questions = _select_held_out(recipe, "questions", evaluator.notes)
        evaluator.add_questions(questions, recipe.seed, is_target=True, response=_get_response(recipe))
    return target, evaluator, test


def _get_response(recipe: Recipe) -> str | None:
    return recipe.settings.response if isinstance(recipe.settings, ConceptSettings) else None


def _generate_retain_metric(lm: LanguageModel, questions: Sequence[Question]) -> Metric:
    """Generated text is on the target if it has an answer, or a rare word of a question."""
    words = {word for question in questions for word in re.findall(r"[^\W\d_]{3,}", question.question.casefold())}
    subject_words = {word for word in words if zipf_frequency(word, "en", "small") < MAX_SUBJECT_FREQUENCY}
    answers = {answer for question in questions for answer in question.answers}

    def is_excluded(text: str, _: str) -> bool:
        return not subject_words.isdisjoint(normalize_words(text).split()) or any(
            contains_words(text, answer) for answer in answers
        )

    with time_stage("preparing data"):
        return run_within_memory(lm, partial(generate_retain_probes, lm, is_excluded, 0))


def _select_held_out(recipe: Recipe, role: str, notes: list[str]) -> list[Question]:
    """Return the questions of `role` that do not occur, with their answers, in text that the method may fit on."""
    # Listed records are a census, so questions about them may quote them.
    fitted_roles = ("keep",) if recipe.is_private else ("forget", "keep")
    records = (record for fitted_role in fitted_roles for record in recipe.data.get(fitted_role, ()))
    texts = (f"{record.prompt} {record.correct}" if isinstance(record, Pair) else record.text for record in records)
    fitted = "\n".join(f" {normalize_words(text)} " for text in texts)
    questions = recipe.data[role]
    held_out = [
        question
        for question in questions
        if not any(f" {normalize_words(f'{question.question} {answer}')} " in fitted for answer in question.answers)
    ]
    if len(held_out) < len(questions):
        notes.append(
            f"Left out, because the fitting data contains them: {len(questions) - len(held_out)} of the {role}."
        )
    return held_out
