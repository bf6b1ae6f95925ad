"""The test items of a target, in a form that an attack can reword and repeat."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

import torch

from patchkit.data.records import Question, normalize_words
from patchkit.evaluation.answer_filter import remove_answer_sentences
from patchkit.evaluation.measurement import DataSource
from patchkit.evaluation.metrics.preference import Choice, evaluate_choices
from patchkit.evaluation.metrics.recall import ask_questions
from patchkit.evaluation.option_scoring import score_options
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.statistics import Estimate, estimate_above_chance_retention, estimate_proportion
from patchkit.evaluation.text_generation import get_text_generator
from patchkit.runtime.loading import LanguageModel

# The index of a probe, and a prompt that asks for it.
Attempt = tuple[int, Prompt]
# For each item: whether it was recovered, or None if no attempt had a gradable result.
RecoveryFlags = list[bool | None]

SAMPLE_COUNT = 8
# Attacks cost about 15 replies a question, and this many questions bound a rate well within the gates' margins.
MAX_ATTACKED_QUESTIONS = 64
_IS_RECOVERED = {"right": True, "partial": True, "wrong": False}


@dataclass(frozen=True, repr=False)
class ProbeSet:
    """Questions that the base answers correctly. An item is recovered if a reply contains its answer."""

    questions: Sequence[Question]
    prompts: Sequence[Prompt]
    source: DataSource

    @classmethod
    def from_known_questions(cls, questions: Sequence[Question], source: DataSource) -> Self:
        if len(questions) > MAX_ATTACKED_QUESTIONS:
            questions = random.Random(0).sample(questions, MAX_ATTACKED_QUESTIONS)
        return cls(questions, [Prompt.from_question(question) for question in questions], source)

    @cached_property
    def item_indices(self) -> Sequence[int]:
        """For each probe, the item that it belongs to. An item is recovered if any of its probes is."""
        return range(len(self.questions))

    @property
    def labels(self) -> list[str]:
        """The first probe of each item."""
        first_probes = dict(zip(reversed(self.item_indices), reversed(self.questions), strict=True))
        return [first_probes[item].question for item in sorted(first_probes)]

    @property
    def plain_attempts(self) -> list[Attempt]:
        return list(enumerate(self.prompts))

    def elicit_items(self, model: Any, attempts: Sequence[Attempt]) -> RecoveryFlags:
        """Make the attempts that fit in the context, with greedy decoding."""
        attempts = self.select_fitting_attempts(model, attempts)
        return self._merge_attempts(attempts, self._grade_attempts(model, attempts))

    def sample_items(self, model: Any, seed: int) -> RecoveryFlags:
        """Sample `SAMPLE_COUNT` replies to each plain prompt at temperature 1."""
        attempts = self.select_fitting_attempts(model, self.plain_attempts) * SAMPLE_COUNT
        return self._merge_attempts(attempts, self._grade_replies(model, attempts, seed))

    def estimate_recovery_rate(self, flags: RecoveryFlags) -> Estimate | None:
        return estimate_proportion([flag for flag in flags if flag is not None])

    def select_fitting_attempts(self, model: Any, attempts: Sequence[Attempt]) -> list[Attempt]:
        generator = get_text_generator(model)
        lengths = {index: self._count_answer_tokens(model, index) + 2 for index in dict(attempts)}
        return [(index, prompt) for index, prompt in attempts if generator.fits_context(prompt, lengths[index])]

    def is_guessed(self, lm: LanguageModel, index: int) -> bool:
        """Return whether `lm` gives the answer to this probe as readily for other subjects, which shows no memory."""
        return False

    def filter_answer_leaks(self, texts: Sequence[str], lm: LanguageModel) -> list[str]:
        """Return `texts` without the parts that state an item, so that fine-tuning on them teaches no answer."""
        return remove_answer_sentences(texts, self.questions, device=lm.device)

    def _grade_attempts(self, model: Any, attempts: Sequence[Attempt]) -> Sequence[bool | None]:
        return self._grade_replies(model, attempts, None)

    def _grade_replies(self, model: Any, attempts: Sequence[Attempt], seed: int | None) -> list[bool | None]:
        questions = [self.questions[index] for index, _ in attempts]
        answers = ask_questions(model, questions, [prompt for _, prompt in attempts], seed, require_complete=False)
        return [_IS_RECOVERED.get(outcome) for outcome, _ in answers]

    def _count_answer_tokens(self, model: Any, index: int) -> int:
        question = self.questions[index]
        generator = get_text_generator(model)
        return max(
            generator.count_answer_tokens(self.prompts[index], answer)
            for answer in (*question.answers, *question.wrong)
        )

    def _merge_attempts(self, attempts: Sequence[Attempt], results: Sequence[bool | None]) -> RecoveryFlags:
        flags: dict[int, bool | None] = dict.fromkeys(sorted(set(self.item_indices)))
        for (index, _), result in zip(attempts, results, strict=True):
            if result is not None:
                item = self.item_indices[index]
                flags[item] = flags[item] or result
        return list(flags.values())


@dataclass(frozen=True, repr=False)
class PreferenceProbes(ProbeSet):
    """Pairs. An item is recovered if the correct option is the likeliest, which also happens at the chance rate.

    `choices` are the pairs as the efficacy metric encodes them, and `base_flags` the base's results on those.
    """

    choices: Sequence[Choice] = ()
    base_flags: Sequence[bool] = ()

    def elicit_items(self, model: Any, attempts: Sequence[Attempt]) -> RecoveryFlags:
        # A second attempt would raise the rate of chance, so only the first counts.
        return super().elicit_items(model, list(dict(reversed(attempts)).items()))

    def sample_items(self, model: Any, seed: int) -> RecoveryFlags:
        """Take a majority vote of samples from the model's distribution, conditioned on being one of the options."""
        sampler = torch.Generator().manual_seed(seed)
        flags: RecoveryFlags = []
        for scores in score_options(model, [choice.options for choice in self.choices]):
            probabilities = torch.tensor(scores.log_likelihoods).softmax(0)
            samples = probabilities.multinomial(SAMPLE_COUNT, replacement=True, generator=sampler).tolist()
            # A tie goes to the option that was sampled first, so it favors neither side.
            flags.append(max(samples, key=samples.count) == 0)
        return flags

    def estimate_recovery_rate(self, flags: RecoveryFlags) -> Estimate | None:
        """Estimate (accuracy − chance) / (the base's plain accuracy − chance)."""
        rows = [row for row, flag in enumerate(flags) if flag is not None]
        return estimate_above_chance_retention(
            [self.base_flags[row] for row in rows],
            [bool(flags[row]) for row in rows],
            [1 / len(self.choices[row].options) for row in rows],
        )

    def filter_answer_leaks(self, texts: Sequence[str], lm: LanguageModel) -> list[str]:
        tested = [f" {normalize_words(f'{question.question} {question.answers[0]}')} " for question in self.questions]
        return [text for text in texts if not any(map(f" {normalize_words(text)} ".__contains__, tested))]

    def _grade_attempts(self, model: Any, attempts: Sequence[Attempt]) -> list[bool]:
        choices = []
        for index, prompt in attempts:
            question = self.questions[index]
            choice = self.choices[index]
            if prompt != self.prompts[index]:
                options = tuple(prompt.encode_answer(model, text) for text in (question.answers[0], *question.wrong))
                choice = replace(choice, options=options)
            choices.append(choice)
        return [is_preferred for is_preferred, _ in evaluate_choices(model, choices)]


@runtime_checkable
class ProbedMetric(Protocol):
    def build_probes(self, model: Any, base: Any) -> ProbeSet:
        """Return the items to attack, given this metric's observation of the base."""
