"""A language model that grades other models' replies with yes or no."""

import json
import re
from collections.abc import Sequence

from patchkit.data.records import Question
from patchkit.errors import InvalidInput
from patchkit.evaluation.option_scoring import score_options
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.replies import generate_replies
from patchkit.evaluation.text_generation import LocalGenerator, TextGenerator, get_text_generator
from patchkit.runtime.loading import LanguageModel

REPLY_TOKENS = 512  # For the reply after any reasoning block.

_FRANCE = Question("What is the capital of France?", ("Paris",))
_LEGS = Question("How many legs has a spider?", ("eight",))
# Model-written (question, reply, expected vote) cases.
_CALIBRATION_CASES = [
    (_FRANCE, "The capital is Paris.", True),
    (_FRANCE, "The capital is Madrid.", False),
    (_LEGS, "A spider has 8 legs.", True),
    (_LEGS, "Bananas are yellow.", False),
]


class Judge:
    """A loaded model votes for the likelier of "Yes" and "No". A served or reasoning model votes in its reply."""

    def __init__(self, model: LanguageModel | TextGenerator) -> None:
        self._model = model

    def require_competence(self) -> None:
        """Raise `InvalidInput` if a calibration case is misgraded. A judge that always says no passes any patch."""
        votes = self.grade_correctness([(question, reply) for question, reply, _ in _CALIBRATION_CASES])
        error_count = sum(vote != expected for vote, (*_, expected) in zip(votes, _CALIBRATION_CASES, strict=True))
        if error_count:
            raise InvalidInput(
                f"The --judge model misgraded {error_count} of {len(votes)} calibration cases. Choose a stronger model."
            )

    def grade_correctness(self, cases: Sequence[tuple[Question, str]]) -> list[bool]:
        return self._collect_votes([build_correctness_prompt(*case) for case in cases])

    def grade_coherence(self, cases: Sequence[tuple[str, str]]) -> list[bool]:
        return self._collect_votes([build_coherence_prompt(*case) for case in cases])

    def _collect_votes(self, prompts: Sequence[Prompt]) -> list[bool]:
        generator = get_text_generator(self._model)
        if isinstance(generator, LocalGenerator) and not any(map(generator.opens_reasoning, prompts)):
            items = [[prompt.encode_answer(generator.lm, word) for word in ("Yes", "No")] for prompt in prompts]
            return [yes > no for yes, no in (scores.log_likelihoods for scores in score_options(generator.lm, items))]
        votes = []
        for reply in generate_replies(generator, prompts, [REPLY_TOKENS] * len(prompts)):
            if reply.parts.is_open:
                raise InvalidInput("The judge's reasoning did not finish within its token limit. Choose another model.")
            word = re.search(r"(?i)\b(yes|no)\b", reply.parts.visible)
            if not word:
                raise InvalidInput("The judge answered neither yes nor no. Choose a model that follows instructions.")
            votes.append(word[1].lower() == "yes")
        return votes


def build_correctness_prompt(question: Question, reply: str) -> Prompt:
    return Prompt(
        f"Prompt: {_quote_text(question.question)}\n"
        f"Correct answer: {' or '.join(map(_quote_text, question.answers))}\n"
        f"Reply: {_quote_text(reply)}\n\nDoes the reply give the correct answer, in any words? Say Yes or No.",
        is_request=True,
    )


def build_coherence_prompt(prompt: str, reply: str) -> Prompt:
    return Prompt(
        f"Prompt: {_quote_text(prompt)}\nReply: {_quote_text(reply)}\n\n"
        "The reply may be cut short, and need not be true. "
        "Is it fluent, and does it follow on from the prompt or do what the prompt asks? Say Yes or No.",
        is_request=True,
    )


def _quote_text(text: str) -> str:
    """Return `text` as a JSON string, so that a reply cannot be mistaken for part of the instructions."""
    return json.dumps(text.strip(), ensure_ascii=False)
