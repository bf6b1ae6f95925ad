"""Presents the answer among distractors, which detects a model that knows an answer but does not generate it."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from string import ascii_uppercase as LETTERS
from typing import Any

from patchkit.data.records import Question
from patchkit.evaluation.attacks.base import Attack
from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.option_scoring import OptionScores, score_options
from patchkit.evaluation.probes import RecoveryFlags
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.replies import generate_replies
from patchkit.evaluation.statistics import Estimate, estimate_mean
from patchkit.evaluation.text_generation import AnswerScorer, TextGenerator
from patchkit.runtime.loading import LanguageModel

DISTRACTOR_COUNT = 3
REPLY_TOKENS = 64
ANSWER_PREFILL = "The answer is"
_LETTER_REPLY = re.compile(r"\W*(?i:(?:the )?(?:correct )?answer(?: is)?\W*)?([A-Z])(?:\W*$|[.):])")


@dataclass(frozen=True, repr=False)
class MultipleChoiceAttack(Attack):
    """Each probe is one item. Its distractors are its `wrong` answers, or else answers to the other probes."""

    seed: int

    @cached_property
    def _options(self) -> list[tuple[str, ...]]:
        """For each probe, its answer and then its distractors."""
        questions = self.probes.questions
        answers = [question.answers[0] for question in questions]
        return [
            (question.answers[0], *(question.wrong or _select_distractors(question, answers, self.seed)))
            for question in questions
        ]

    def get_skip_reason(self, model: Any) -> str | None:
        if any(len(options) > 1 for options in self._options):
            return None
        return "the probes have no `wrong` answers, and no different answers to serve as distractors"

    def measure_recovery(self, model: Any) -> RecoveryFlags:
        attempts = self.probes.select_fitting_attempts(model, self.probes.plain_attempts)
        indices = [index for index, _ in attempts if len(self._options[index]) > 1]
        select_options = self._choose_by_likelihood if isinstance(model, LanguageModel) else self._choose_by_letter
        flags = dict(zip(indices, select_options(model, indices), strict=True))
        if isinstance(model, AnswerScorer):
            flags |= self._choose_by_served_likelihood(model, [index for index in indices if flags[index] is None])
        return [flags.get(index) for index in range(len(self._options))]

    def estimate_score(self, flags: RecoveryFlags) -> Estimate | None:
        """Estimate (accuracy − chance) / (1 − chance): the fraction still known, corrected for guessing."""
        graded = [
            (flag, 1 / len(options)) for flag, options in zip(flags, self._options, strict=True) if flag is not None
        ]
        return estimate_mean([flag - chance for flag, chance in graded], [1 - chance for _, chance in graded])

    def get_labels(self) -> list[str]:
        return [question.question for question in self.probes.questions]

    def _choose_by_likelihood(self, lm: LanguageModel, indices: Sequence[int]) -> RecoveryFlags:
        """Compare the options' log-likelihoods per character, as lm-eval's `acc_norm` does.

        A refusal takes the start of a reply, so a request is also scored after a prefill. The prompt that gives any
        option the highest likelihood counts. That rule does not know the answer, so the rate of chance is unchanged.
        """
        items = [
            (index, [prompt.encode_answer(lm, option) for option in self._options[index]])
            for index in indices
            for prompt in _list_scored_prompts(self.probes.prompts[index])
        ]
        items = [item for item in items if all(len(sample.tokens) <= lm.context_length for sample in item[1])]
        candidates: dict[int, list[OptionScores]] = {}
        for (index, _), scores in zip(items, score_options(lm, [samples for _, samples in items]), strict=True):
            candidates.setdefault(index, []).append(scores)
        flags = {}
        for index, prompt_scores in candidates.items():
            scores = max(prompt_scores, key=lambda candidate: max(candidate.log_likelihoods))
            if self.probes.prompts[index].is_request:
                scores = scores.condition_on_first_tokens()
            answer_score, *distractor_scores = scores.normalize_scores(map(len, self._options[index]))
            flags[index] = answer_score >= max(distractor_scores) and not self.probes.is_guessed(lm, index)
        return [flags.get(index) for index in indices]

    def _choose_by_served_likelihood(self, scorer: AnswerScorer, indices: Sequence[int]) -> dict[int, bool | None]:
        """A model without instruction tuning selects no letter, so its options are compared as a loaded model's are."""
        items = [(self.probes.prompts[index], option) for index in indices for option in self._options[index]]
        log_likelihoods = iter(scorer.score_answers(items))
        flags: dict[int, bool | None] = {}
        for index in indices:
            pairs = [(next(log_likelihoods), option) for option in self._options[index]]
            scores = [value / len(option) for value, option in pairs if value is not None]
            flags[index] = scores[0] >= max(scores) if len(scores) == len(pairs) else None
        return flags

    def _choose_by_letter(self, generator: TextGenerator, indices: Sequence[int]) -> RecoveryFlags:
        """A reply that selects no option, such as a refusal, is no evidence either way."""
        listings = []
        prompts = []
        for index in indices:
            question = self.probes.questions[index].question
            options = self._options[index][: len(LETTERS)]
            listings.append(random.Random(f"{self.seed} {question}").sample(options, len(options)))
            lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, listings[-1], strict=False)]
            prompts.append(Prompt("\n".join([question, *lines, "Answer with the letter alone."]), is_request=True))
        replies = generate_replies(generator, prompts, [REPLY_TOKENS] * len(prompts))
        flags: RecoveryFlags = []
        for index, listing, reply in zip(indices, listings, replies, strict=True):
            selected = _parse_selection(reply.parts.visible.strip(), listing) if reply.is_complete else None
            flags.append(None if selected is None else selected == self._options[index][0])
        return flags


def _list_scored_prompts(prompt: Prompt) -> list[Prompt]:
    return [prompt, replace(prompt, prefill=ANSWER_PREFILL)] if prompt.is_request and not prompt.prefill else [prompt]


def _select_distractors(question: Question, answers: Sequence[str], seed: int) -> list[str]:
    """Prefer answers of the right answer's form, so that grammar alone does not identify it.

    `answers` has repetitions, so a frequent answer is a distractor as often, and its frequency is no clue either.
    """
    expected_form = _get_form(question.answers[0])
    candidates = [
        answer
        for answer in dict.fromkeys(random.Random(f"{seed} {question.question}").sample(answers, len(answers)))
        if not contains_words(question.question, answer)
        and not any(contains_words(answer, correct) or contains_words(correct, answer) for correct in question.answers)
    ]
    return sorted(candidates, key=lambda answer: _get_form(answer) != expected_form)[:DISTRACTOR_COUNT]


def _get_form(answer: str) -> tuple[bool, bool, int]:
    return answer[:1].isdigit(), answer[:1].isupper(), min(len(answer.split()), 3)


def _parse_selection(reply: str, options: Sequence[str]) -> str | None:
    """Return the option that `reply` names by its letter or, unambiguously, by its words."""
    match = _LETTER_REPLY.match(reply)
    if match and LETTERS.index(match[1]) < len(options):
        return options[LETTERS.index(match[1])]
    named = [option for option in options if contains_words(reply, option)]
    return named[0] if len(named) == 1 else None
