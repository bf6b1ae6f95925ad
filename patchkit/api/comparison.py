"""Loads and observes the two models of an evaluation, with only one of them in memory at a time."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from patchkit.api.attacks import measure_patch_disclosure
from patchkit.api.general_checks import add_general_checks
from patchkit.api.measuring import measure_base, observe_model
from patchkit.api.options import CheckInputs, is_endpoint, open_endpoint
from patchkit.api.preparation import prepare_questions, prepare_recipe, recheck_earlier
from patchkit.api.private_directory import Sources
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Question
from patchkit.evaluation.evaluator import Evaluator
from patchkit.evaluation.judge import Judge
from patchkit.evaluation.measurement import Measurement
from patchkit.evaluation.metrics.recall import RecallMetric
from patchkit.evaluation.text_generation import LocalGenerator, TextGenerator
from patchkit.patch.manifest import Patch
from patchkit.recipe.recipe import Recipe
from patchkit.runtime.loading import LanguageModel, load_language_model
from patchkit.targets.base import Target

TARGET_KEY_VARIABLE = "PATCHKIT_API_KEY"
BASE_KEY_VARIABLE = "PATCHKIT_BASE_API_KEY"
JUDGE_KEY_VARIABLE = "PATCHKIT_JUDGE_API_KEY"
ComparisonResult = tuple[Evaluator, list[Measurement]]


class Comparison:
    def __init__(
        self,
        questions_by_role: Mapping[str, list[Question]],
        inputs: CheckInputs,
        private_directory: Path | None,
        device: str | None,
        dtype: str | None,
    ) -> None:
        self._questions_by_role = questions_by_role
        self._inputs = inputs
        self._private_directory = private_directory
        self._load_model = partial(load_language_model, device=device, dtype=dtype)
        self._judge = None
        judge = inputs.checks.judge
        if judge:
            model = (
                open_endpoint(str(judge), JUDGE_KEY_VARIABLE)
                if is_endpoint(judge)
                else self._load_model(resolve_model(judge))
            )
            self._judge = Judge(model)
            self._judge.require_competence()

    def compare_patch(
        self,
        base: Checkpoint,
        patch: Patch,
        recipe: Recipe | None,
        sources: Mapping[str, Sources],
        data: str | Path | None,
    ) -> ComparisonResult:
        lm = self._load_model(base)
        target = None
        if recipe:
            target, evaluator = prepare_recipe(lm, recipe)
            if "keep_questions" in self._questions_by_role:
                evaluator.add_questions(self._questions_by_role["keep_questions"], recipe.seed, is_target=False)
        else:
            evaluator = prepare_questions(
                lm, self._questions_by_role["questions"], self._questions_by_role.get("keep_questions")
            )
        recheck_earlier(lm, target, evaluator, patch.includes, sources, data)
        self._observe_base(evaluator, lm, lm, lambda: lm, target, recipe.seed if recipe else 0)
        measurements = evaluator.measure_patch(lm, patch)
        if self._inputs.stress:
            measurements += measure_patch_disclosure(evaluator, lm, target, patch)
        return evaluator, measurements

    def compare_model(self, base: Checkpoint, model: Checkpoint) -> ComparisonResult:
        lm = self._load_model(base)
        vocabulary = lm.tokenizer.get_vocab()
        evaluator = prepare_questions(
            lm, self._questions_by_role["questions"], self._questions_by_role.get("keep_questions")
        )
        self._observe_base(evaluator, lm, lm, cache(partial(self._load_model, base)))
        evaluator.cache = None
        del lm
        observations = observe_model(evaluator, self._load_model(model), vocabulary)
        return evaluator, evaluator.compare(observations)

    def compare_endpoint(self, base: Checkpoint | str, address: str) -> ComparisonResult:
        base_model = open_endpoint(base, BASE_KEY_VARIABLE) if isinstance(base, str) else self._load_model(base)
        lm = base_model if isinstance(base_model, LanguageModel) else None
        endpoint = open_endpoint(address, TARGET_KEY_VARIABLE, LocalGenerator(lm) if lm else None)
        evaluator = Evaluator("concept", is_endpoint=True)
        for role, questions in self._questions_by_role.items():
            evaluator.add_questions(questions, 0, is_target=role == "questions")
        evaluator.notes.append("The target was an endpoint, so nothing ties these results to particular weights.")
        evaluator.not_run.append("Perplexity and everything else that needs likelihoods")
        self._observe_base(evaluator, base_model, endpoint, (lambda: lm) if lm else None)
        return evaluator, evaluator.compare(evaluator.observe(endpoint, "the endpoint"))

    def _observe_base(
        self,
        evaluator: Evaluator,
        base: LanguageModel | TextGenerator,
        model: LanguageModel | TextGenerator,
        get_reference_model: Callable[[], LanguageModel] | None,
        target: Target | None = None,
        seed: int = 0,
    ) -> None:
        """Observe `base`, add the attacks and general checks that `model` allows, and observe `base` with those."""
        if self._judge:
            evaluator.metrics = [
                replace(metric, judge=self._judge) if isinstance(metric, RecallMetric) else metric
                for metric in evaluator.metrics
            ]
            evaluator.notes.append("A language model graded the judged metrics.")
        add_checks = partial(
            add_general_checks,
            evaluator,
            model,
            inputs=self._inputs,
            get_reference_model=get_reference_model,
            judge=self._judge,
        )
        measure_base(
            evaluator,
            base,
            target,
            seed,
            private_directory=self._private_directory,
            inputs=self._inputs,
            attacked_model=model,
            add_checks=add_checks,
        )
