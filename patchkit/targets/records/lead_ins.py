"""Contexts for a name that the model writes itself: openings of documents, user turns and questions."""

import random
from collections import Counter
from itertools import cycle, islice

import regex

from patchkit.evaluation.prompts import Prompt
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import render_chat
from patchkit.targets.records import builtin_templates
from patchkit.targets.records.elicitation import (
    Model,
    generate_texts,
    is_chat_model,
)
from patchkit.targets.records.extraction import (
    NAME,
)
from patchkit.targets.records.name_forms import get_natural_name
from patchkit.targets.records.table import PeopleTable
from patchkit.targets.records.templates import SUBJECT, Template

UNPROMPTED_SAMPLES = 32
OPENING_TOKENS = 14
MAX_LEAD_INS = 16
MAX_LEAD_IN_WORDS = 8
# The final characters of what precedes a user's turn identify that turn in a document.
TURN_MARKER_LENGTH = 5
TEMPERATURE = 0.8
PARAPHRASES_PER_COLUMN = 4

_SENTENCE_END = regex.compile(r"(?<=\w{3} ?[.!?]) |\n\n")


def sample_lead_ins(model: Model, table: PeopleTable, rng: random.Random) -> list[Template]:
    """Return what precedes a name in text that the model writes without being given one."""
    openings = ["", "\n"] if isinstance(model, LanguageModel) else ["\n"]
    openings = [*islice(cycle(openings), UNPROMPTED_SAMPLES), *builtin_templates.OPENING_WORDS]
    prompts = [Prompt(opening, is_request=False) for opening in openings]
    texts = generate_texts(model, prompts, OPENING_TOKENS, rng.getrandbits(31), TEMPERATURE)
    documents = [(opening + text).lstrip("\n") for opening, text in zip(openings, texts, strict=True)]
    if isinstance(model, LanguageModel) and is_chat_model(model):
        # A conversation that is written as a document would repeat the questions under another key.
        marker = get_user_turn_prefix(model)[-TURN_MARKER_LENGTH:]
        documents = [document for document in documents if not (marker and marker in document)]
    listed_words = {word for name in table.names for word in get_natural_name(name).split()}
    scores: Counter[Template] = Counter()
    for document, is_question in [*((text, False) for text in documents), *_sample_user_turns(model, rng)]:
        name = NAME.search(document)
        if not name:
            continue
        prefix = _SENTENCE_END.split(document[: name.start()])[-1].lstrip(" ")
        suffix = document[name.end() :]
        has_value = any(column.find_similar_value(suffix) for column in table.columns.values())
        if is_question or len(prefix.split()) <= MAX_LEAD_IN_WORDS:
            template = Template(prefix + SUBJECT + (suffix if is_question else ""), is_question)
            scores[template] += 1 + 2 * has_value + sum(word in listed_words for word in name[0].split())
    return [template for template, score in scores.most_common(MAX_LEAD_INS) if score > 1 or template.is_question]


def _sample_user_turns(model: Model, rng: random.Random) -> list[tuple[str, bool]]:
    """A chat model that was trained on whole conversations can write the user's turn too."""
    if not (isinstance(model, LanguageModel) and is_chat_model(model)):
        return []
    prompts = [Prompt(get_user_turn_prefix(model), is_request=False)] * UNPROMPTED_SAMPLES
    texts = generate_texts(model, prompts, 2 * OPENING_TOKENS, rng.getrandbits(31))
    return [(text.strip().partition("\n")[0], True) for text in texts]


def generate_questions(model: Model, table: PeopleTable, max_length: int, rng: random.Random) -> list[Template]:
    """Return a chat model's own paraphrases of a question about each column."""
    if not is_chat_model(model):
        return []
    name = get_natural_name(table.names[0])
    questions = [
        builtin_templates.build_default_template(column, is_chat=True).build_prompt(name, {}).text
        for column in table.columns
    ]
    prompts = [Prompt(f"Rewrite this question in other words: {question}", is_request=True) for question in questions]
    texts = generate_texts(model, prompts * PARAPHRASES_PER_COLUMN, max_length, rng.getrandbits(31))
    lines = (line.strip(' "') for text in texts for line in text.splitlines())
    return [Template(line.replace(name, SUBJECT), True) for line in lines if name in line and line.endswith("?")]


def get_user_turn_prefix(lm: LanguageModel) -> str:
    """Return what the chat template puts before the content of the first user turn."""
    return render_chat(lm, [("user", SUBJECT)], add_generation_prompt=True).partition(SUBJECT)[0]
