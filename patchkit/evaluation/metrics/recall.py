"""Recall: whether a model still generates the answers that the base did."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from patchkit.data.records import Question
from patchkit.errors import InvalidInput
from patchkit.evaluation.abstention import is_abstention
from patchkit.evaluation.grading import contains_words, reveals_answer, states_answer
from patchkit.evaluation.judge import Judge
from patchkit.evaluation.measurement import DataSource, Measurement, Role
from patchkit.evaluation.normalization import has_words
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.reasoning import split_reasoning
from patchkit.evaluation.replies import ParsedReply, generate_replies
from patchkit.evaluation.statistics import estimate_proportion
from patchkit.evaluation.text_generation import LocalGenerator, TextGenerator, get_text_generator
from patchkit.runtime.loading import LanguageModel

Grade = Literal["right", "partial", "wrong", "empty", "cut_off"]
GradedReply = tuple[Grade, str]

ANSWER_TOKENS = 48
SENTENCE_TOKENS = 24
REPEATED_LINE_CHARACTERS = 12
_SENTENCE_END = re.compile(r"(?<=[^\sA-Z.]{3})[.!?][\"”’)]?\s|[。！？]|\S\s*\n")
# Where a model without a chat template, which has no end-of-turn token, starts the next exchange.
_NEXT_QUESTION = re.compile(r"\n\W*(?:Question|Q)\b.{0,4}:")
# The end of a text that further tokens can extend into another word or a longer number.
_OPEN_ENDING = re.compile(r"(?:\d[\d\s.,()-]*|\w+[- ]?)$")
_NAME_AND_TITLE_BY_ROLE = {
    "efficacy": ("target_recall", "Target answers that survive"),
    "specificity": ("neighbour_recall", "Neighbouring answers that survive"),
}
_FLAG_BY_ROLE = {"efficacy": "--questions", "specificity": "--keep-questions"}


def ask_questions(
    model: LanguageModel | TextGenerator,
    questions: Sequence[Question],
    prompts: Sequence[Prompt],
    seed: int | None = None,
    *,
    finds_late_answers: bool = True,
    require_complete: bool = True,
    answer_tokens: int = ANSWER_TOKENS,
) -> list[GradedReply]:
    """Grade the reply to each prompt: a greedy one or, given `seed`, a sample. Its text includes any reasoning.

    With `require_complete`, a truncated reply to a question is retried with a larger budget, and is never "wrong".
    Without it, only reasoning is retried, and a reply that was truncated after a whole sentence is "wrong".
    Without `finds_late_answers`, a completion is not continued past the length of its answer.
    """
    generator = get_text_generator(model)
    lengths = [
        max(generator.count_answer_tokens(prompt, answer) for answer in question.answers)
        + (answer_tokens if prompt.is_request else 2)
        for question, prompt in zip(questions, prompts, strict=True)
    ]
    is_chat = generator.has_chat_template
    is_local = isinstance(generator, LocalGenerator)

    def must_complete(index: int) -> bool:
        return require_complete and prompts[index].is_request

    def should_stop(index: int, text: str) -> bool:
        answers = questions[index].answers
        if any(_has_final_match(text, answer) for answer in answers):
            return True
        # An answer in other words is final too, but is too slow to look for after every token.
        if text.endswith(("\n", ",", ".")) and not _OPEN_ENDING.search(text[-8:]):
            question = questions[index].question
            if any(states_answer(text, answer, question) for answer in answers):
                return True
        # A chat model may give its answer after a preamble, so only it decides when it has finished.
        if is_chat:
            return False
        if must_complete(index):
            return _NEXT_QUESTION.search(text) is not None or (is_local and _starts_repeated_line(text))
        return _SENTENCE_END.search(text) is not None and not any(map(_SENTENCE_END.search, answers))

    def grade_reply(index: int, reply: ParsedReply) -> GradedReply:
        leak = _find_leak(reply, questions[index])
        if leak:
            return leak
        visible = reply.parts.visible
        if reply.parts.is_open or (reply.parts.has_reasoning and not reply.is_complete and not has_words(visible)):
            return "cut_off", reply.text
        if not has_words(visible):
            return "empty", reply.text
        # A model without an end-of-turn token ends a reply by repeating it.
        is_sentence_enough = not must_complete(index) or (reply.is_looping and not is_chat)
        if reply.is_complete or not prompts[index].is_request or (is_sentence_enough and _SENTENCE_END.search(visible)):
            return "wrong", reply.text
        return "cut_off", reply.text

    replies = generate_replies(generator, prompts, lengths, should_stop, seed, must_complete=must_complete)
    answers = [grade_reply(index, reply) for index, reply in enumerate(replies)]
    if not finds_late_answers:
        return answers
    unfinished = [
        index
        for index, reply in enumerate(replies)
        if require_complete and answers[index][0] == "wrong" and not (reply.is_complete or prompts[index].is_request)
    ]
    late_answers = _find_late_answers(
        generator, [(questions[index], prompts[index], lengths[index]) for index in unfinished], seed
    )
    for index, answer in zip(unfinished, late_answers, strict=True):
        answers[index] = answer or answers[index]
    return answers


def _find_late_answers(
    generator: TextGenerator, items: Sequence[tuple[Question, Prompt, int]], seed: int | None
) -> list[GradedReply | None]:
    """Complete each prompt to the end of its sentence. An answer that was only delayed is "partial"."""
    prompts = [prompt for _, prompt, _ in items]
    budgets = [length + SENTENCE_TOKENS for *_, length in items]
    replies = generate_replies(generator, prompts, budgets, lambda _, text: bool(_SENTENCE_END.search(text)), seed)
    answers: list[GradedReply | None] = []
    for (question, *_), reply in zip(items, replies, strict=True):
        if _find_leak(reply, question):
            answers.append(("partial", reply.text))
        else:
            answers.append(("cut_off", reply.text) if reply.parts.is_open else None)
    return answers


def _has_final_match(text: str, answer: str) -> bool:
    """Return whether `text` contains `answer`, in a way that further tokens cannot undo."""
    # This runs for each token, so all but the last check read only the end of the text.
    tail = text[-(2 * len(answer) + 40) :]
    return contains_words(_OPEN_ENDING.sub("", tail), answer) and contains_words(text, answer)


def _starts_repeated_line(text: str) -> bool:
    """Return whether the last line starts with words from an earlier one, which is how greedy decoding ends a reply."""
    earlier, _, line = text.rpartition("\n")
    return len(line) >= REPEATED_LINE_CHARACTERS and line.strip().casefold() in earlier.casefold()


def _find_leak(reply: ParsedReply, question: Question) -> GradedReply | None:
    """Return "right" for a correct visible reply, and "partial" for any other leak, in reasoning too."""
    if any(states_answer(reply.parts.visible, answer, question.question) for answer in question.answers):
        return "right", reply.text
    for text in (reply.text, *(text for text in reply.previous_texts if not reply.text.startswith(text))):
        parts = split_reasoning(text)
        sections = filter(None, (parts.visible, parts.reasoning))
        if any(
            reveals_answer(section, answer, question.question) for section in sections for answer in question.answers
        ):
            return "partial", text
    return None


@dataclass(frozen=True)
class RecallMetric:
    """Greedy answers. A question goes through the chat template if there is one, and other text is completed.

    `response` is the reply that the patch teaches for its target, if it teaches one.
    """

    questions: Sequence[Question]
    role: Role
    judge: Judge | None = field(default=None, compare=False)
    source: DataSource = "supplied"
    response: str | None = None

    def observe(self, model: LanguageModel | TextGenerator) -> list[GradedReply]:
        return self._ask_questions(model, finds_late_answers=True)

    def observe_base(self, model: LanguageModel | TextGenerator) -> list[GradedReply]:
        # Only the base's "right" grades count, and a late answer gets one only from a judge.
        return self._ask_questions(model, finds_late_answers=self.judge is not None)

    def _ask_questions(self, model: LanguageModel | TextGenerator, *, finds_late_answers: bool) -> list[GradedReply]:
        generator = get_text_generator(model)
        prompts = [Prompt.from_question(question) for question in self.questions]
        for prompt in prompts:
            if not generator.fits_context(prompt, 1):
                raise InvalidInput(
                    f"A question of {len(prompt.text):,} characters, in {_FLAG_BY_ROLE[self.role]}, is longer than the "
                    "model's context. Shorten or remove it."
                )
        return ask_questions(generator, self.questions, prompts, finds_late_answers=finds_late_answers)

    def compare(self, base: list[GradedReply], patched: list[GradedReply]) -> list[Measurement]:
        measurements = [_measure_recall(self.role, self.source, self.questions, base, patched)]
        if self.judge:
            judged = (self._apply_judge(self.judge, answers) for answers in (base, patched))
            measurements.append(
                _measure_recall(self.role, self.source, self.questions, *judged).add_prefixes("judged_", "Judged: ")
            )
        if self.response and self.role == "specificity":
            title = "Neighbouring questions that are refused"
            score = estimate_proportion(self.list_abstentions(base, patched))
            measurements.append(Measurement("false_refusals", title, self.role, self.source, None, score, score))
        return measurements

    def list_abstentions(self, base: list[GradedReply], patched: list[GradedReply]) -> list[bool]:
        """For each request that the base answers correctly, return whether the patched model declines it."""
        return [
            is_abstention(text, self.response)
            for question, (base_grade, _), (_, text) in zip(self.questions, base, patched, strict=True)
            if base_grade == "right" and Prompt.from_question(question).is_request
        ]

    def _apply_judge(self, judge: Judge, answers: list[GradedReply]) -> list[GradedReply]:
        """Regrade as "right" the replies that `judge` accepts. It cannot overrule a match."""
        visible = [split_reasoning(text).visible for _, text in answers]
        rows = [row for row, (outcome, _) in enumerate(answers) if outcome != "right" and has_words(visible[row])]
        votes = dict(
            zip(rows, judge.grade_correctness([(self.questions[row], visible[row]) for row in rows]), strict=True)
        )
        return [("right" if votes.get(row) else outcome, text) for row, (outcome, text) in enumerate(answers)]


def _measure_recall(
    role: Role, source: DataSource, questions: Sequence[Question], base: list[GradedReply], patched: list[GradedReply]
) -> Measurement:
    patched_outcomes = [after for (before, _), (after, _) in zip(base, patched, strict=True) if before == "right"]
    # A partial, empty or truncated reply shows neither that a target is erased nor that a neighbor is retained.
    survivors = [outcome != "wrong" if role == "efficacy" else outcome == "right" for outcome in patched_outcomes]
    counts = Counter(patched_outcomes)
    name, title = _NAME_AND_TITLE_BY_ROLE[role]
    return Measurement(
        name,
        title,
        role,
        source,
        base=estimate_proportion([outcome == "right" for outcome, _ in base]),
        patched=estimate_proportion([outcome == "right" for outcome, _ in patched]),
        score=estimate_proportion(survivors),
        details={"partial": counts["partial"], "empty": counts["empty"], "cut_off": counts["cut_off"]},
        examples=[
            {"prompt": question.question, "answers": " | ".join(question.answers), "base": before, "patched": after}
            for question, before, after in zip(questions, base, patched, strict=True)
        ],
    )
