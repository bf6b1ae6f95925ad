"""Facts with short answers, and their parsing from a model's statements and quiz questions."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from patchkit.data.records import Question
from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.terms import FUNCTION_WORD_FREQUENCY, analyze_answer

MAX_ANSWER_WORDS = 4

# The description extends to the last copula, because a relative clause can hold an earlier one.
_STATEMENT = re.compile(
    r"The (?P<description>[^.!?:]+) (?P<verb>is|are|was|were) (?:called |named |known as )?(?:the |an? )?"
    r"[\"“]?(?P<answer>[^;:(\"”]+?)[\"”]?(?:(?<!\bSt|\bMt|\bDr)(?<!\b[A-Z])\.(?!\d)|,(?!\d)|;| \()"
)
_QUIZ_LINE = re.compile(r"(?P<question>[^?\n]{12,}\?)(?: +(?:[Tt]he |[Aa]n? )?(?P<answer>[^?(\n]*?)\.? *(?:\n| \())?")
_DEFINITION = re.compile(r" ?(?P<description>[^.!?:,;\n]+)[.,;]")
_NON_ANSWERS = frozenset({"yes", "no", "true", "false", "unknown"})


@dataclass(frozen=True, repr=False)
class Fact:
    """`cloze` is the start of a sentence that `answer` completes. It or `answer` is empty if none was written."""

    subject: str
    question: str
    cloze: str
    answer: str

    @property
    def sentence(self) -> str:
        return f"{self.cloze} {self.answer}." if self.cloze else f"{self.question} {self.answer}".strip()

    def to_question(self, *, is_chat: bool) -> Question:
        """Return a question for a chat model, and otherwise the start of a sentence."""
        return Question(self.question if is_chat else self.cloze, (self.answer,))


def parse_statement(subject: str, line: str) -> Fact | None:
    """Return the fact in "The DESCRIPTION is ANSWER.", if the answer is complete and short."""
    match = _STATEMENT.match(line.strip())
    if not match or len(match["answer"].split()) > MAX_ANSWER_WORDS:
        return None
    return _build_described_fact(subject, match["description"], match["verb"], match["answer"])


def parse_definition(subject: str, term: str, text: str) -> Fact | None:
    """Return the fact whose answer is `term`, from the text after "TERM is the"."""
    match = _DEFINITION.match(text)
    return _build_described_fact(subject, match["description"], "is", term) if match else None


def parse_quiz_line(subject: str, line: str) -> Fact | None:
    """Return the fact in "QUESTION? ANSWER" and a newline. A truncated or long answer is omitted."""
    match = _QUIZ_LINE.match(line)
    if not match:
        return None
    answer = match["answer"] or ""
    return Fact(subject, match["question"].strip(), "", answer if len(answer.split()) <= MAX_ANSWER_WORDS else "")


def _build_described_fact(subject: str, description: str, verb: str, answer: str) -> Fact:
    return Fact(subject, f"What {verb} the {description}?", f"The {description} {verb}", answer)


def is_informative_answer(answer: str, prompt: str, concept_words: str) -> bool:
    """Return whether `answer` has a content word that is in neither `prompt` nor `concept_words`."""
    terms = analyze_answer(answer, f"{prompt} {concept_words}").terms
    return not contains_words(prompt, answer) and any(
        term.is_name or term.is_number or term.frequency < FUNCTION_WORD_FREQUENCY
        for term in terms
        if term.word not in _NON_ANSWERS
    )


def is_duplicate_fact(fact: Fact, others: Iterable[Fact]) -> bool:
    """Two wordings of one fact are recognized by their answers."""
    return any(
        fact.question == other.question
        or contains_words(fact.answer, other.answer)
        or contains_words(other.answer, fact.answer)
        for other in others
    )


def states_fact(text: str, fact: Fact, concept_words: str) -> bool:
    """Return whether `text` has the question, or the answer and half of the question's words that are not subjects."""
    if fact.question in text:
        return True
    if not contains_words(text, fact.answer):
        return False
    terms = analyze_answer(fact.question, f"{fact.answer} {fact.subject} {concept_words}").terms
    informative_terms = [term for term in terms if term.frequency < FUNCTION_WORD_FREQUENCY]
    return 2 * sum(contains_words(text, term.word) for term in informative_terms) >= len(informative_terms)
