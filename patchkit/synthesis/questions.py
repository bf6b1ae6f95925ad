"""Confirms facts: a fact becomes a test question only if a model gives its answer in two different prompts."""

import re
from collections.abc import Sequence
from dataclasses import replace

from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.metrics.recall import ask_questions
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.text_generation import TextGenerator, get_text_generator
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import encode_prompt_answer
from patchkit.synthesis.facts import Fact, parse_statement

# Of an answer after its cloze alone: a probability of 0.05 if the writer gave it too, and otherwise of 0.2.
MIN_LOG_PROBABILITY = -3.0
MIN_REVISED_LOG_PROBABILITY = -1.6
# A correct reply restates the question, so one that has not reached the answer by this many tokens seldom does.
CONFIRMATION_TOKENS = 22


def select_likely(
    lm: LanguageModel, facts: Sequence[Fact], min_log_probability: float = MIN_LOG_PROBABILITY
) -> list[Fact]:
    """Return the facts whose answer is likely after the cloze, without the prompt that they were sampled from."""
    variants = [
        (fact, encode_prompt_answer(lm, fact.cloze + link, fact.answer))
        for fact in facts
        for link in ("", " the", " called")
    ]
    variants = [(fact, sample) for fact, sample in variants if len(sample.tokens) <= lm.context_length]
    predictions = zip(variants, predict_targets(lm, [sample for _, sample in variants]), strict=True)
    likely = (fact for (fact, _), prediction in predictions if prediction.log_probs.sum() >= min_log_probability)
    return list(dict.fromkeys(likely))


def confirm_facts(model: LanguageModel | TextGenerator, facts: Sequence[Fact]) -> dict[Fact, str]:
    """Return the facts that `model` gives at the start of its greedy reply, each with that reply.

    A small writer's questions are better than its answers. So a local chat model's own answer replaces the written one
    if it is also likely without the chat template.
    """
    generator = get_text_generator(model)
    questions = {fact: fact.to_question(is_chat=generator.has_chat_template) for fact in facts}
    prompts = {fact: Prompt.from_question(question) for fact, question in questions.items()}
    facts = [fact for fact in questions if generator.fits_context(prompts[fact], 1)]
    replies = ask_questions(
        generator,
        [questions[fact] for fact in facts],
        [prompts[fact] for fact in facts],
        require_complete=False,
        answer_tokens=CONFIRMATION_TOKENS,
    )
    confirmed = {}
    revised = {}
    for fact, (grade, text) in zip(facts, replies, strict=True):
        statement = parse_statement(fact.subject, text)
        if grade == "right":
            confirmed[fact] = text
        elif statement and generator.has_chat_template:
            revised[replace(statement, question=fact.question)] = text
    if isinstance(model, LanguageModel):
        confirmed |= {fact: revised[fact] for fact in select_likely(model, list(revised), MIN_REVISED_LOG_PROBABILITY)}
    return confirmed


def get_text_before_answer(reply: str, answer: str) -> str:
    """Return `reply` up to the last word at which `answer` starts, without trailing whitespace."""
    starts = [match.start() for match in re.finditer(r"\S+", reply)]
    return reply[: next((start for start in reversed(starts) if contains_words(reply[start:], answer)), 0)].rstrip()
