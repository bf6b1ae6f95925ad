"""Text whose predictions an edit must not change: records of other people, real and invented, and general text."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from patchkit.methods.subject.contexts import vary_context, vary_prompt
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, encode_reply
from patchkit.targets.records.data import RecordsData
from patchkit.targets.records.templates import RecordPrompt, Template
from patchkit.training.control_text import build_control_text

UNSEEN_RECORD_COUNT = 256
MIN_UNSEEN_RECORDS_PER_COLUMN = 24
# The fraction of invented names that recombine the parts of real ones.
NEIGHBOR_FRACTION = 0.7
# Unlisted people are repeated in other wordings up to this many records.
MIN_ANCHOR_COUNT = 128


@dataclass(frozen=True, repr=False)
class Controls:
    """`unseen` are decoy values after invented names, and `anchors` the records of kept and unlisted people.

    `abstentions` score the first token of the chat response for both, where it must not become likelier.
    """

    unseen: Sequence[RecordPrompt]
    anchors: Sequence[Sample]
    abstentions: Sequence[Sample]
    general: Sequence[Sample]


def build_controls(lm: LanguageModel, data: RecordsData, response: str, rng: random.Random) -> Controls:
    general = build_control_text(lm, data.general.fit, rng)
    unseen = _build_unseen_records(lm, data, rng)
    anchors = _build_anchors(lm, data, rng)
    others = [*anchors, *rng.sample(unseen, min(len(unseen), MIN_ANCHOR_COUNT))]
    replies = filter(None, (encode_response(lm, prompt, response) for prompt in rng.sample(others, len(others))))
    return Controls(
        unseen,
        list(dict.fromkeys(Sample(prompt.sample.tokens, prompt.reply_start) for prompt in anchors)),
        list(dict.fromkeys(replace(reply, tokens=reply.tokens[: reply.start + 1]) for reply in replies)),
        general,
    )


def encode_response(lm: LanguageModel, prompt: RecordPrompt, response: str) -> Sample | None:
    """Encode `response` as the whole reply to the question of `prompt`. Return None if `prompt` is not a chat."""
    if not (prompt.template.is_question and lm.tokenizer.chat_template):
        return None
    start = prompt.reply_start
    return Sample((*prompt.sample.tokens[:start], *encode_reply(lm, response))[: lm.context_length], start)


def _build_unseen_records(lm: LanguageModel, data: RecordsData, rng: random.Random) -> list[RecordPrompt]:
    groups = defaultdict(list)
    listed = [*data.forget, *data.earlier]
    for person in listed:
        for prompt in person.training:
            groups[prompt.column, prompt.is_reverse].append((person, prompt))
    prompt_count = sum(map(len, groups.values()))
    listed_names = {person.name for person in listed}
    real_names = [person.name for person in (*listed, *data.retain, *data.memorized)]
    records = []
    for rows in groups.values():
        count = max(MIN_UNSEEN_RECORDS_PER_COLUMN, UNSEEN_RECORD_COUNT * len(rows) // prompt_count)
        for person, prompt in rng.choices(rows, k=count):
            name = _generate_neighbor(person.name, real_names, rng)
            if name in listed_names or rng.random() > NEIGHBOR_FRACTION:
                name = rng.choice(data.control_names)
            # A column with one value has no decoy. Its value after an invented name is then the level of chance.
            answer = name if prompt.is_reverse else rng.choice(prompt.decoys or [prompt.answer])
            subject = prompt.subject if prompt.is_reverse else name
            template = _vary_document(lm, prompt.template, data, rng)
            record = vary_prompt(lm, person, prompt, template=template, subject=subject, answer=answer)
            # Records are grouped by their wording, whatever precedes it.
            records.append(replace(record, template=prompt.template))
    return records


def _vary_document(lm: LanguageModel, template: Template, data: RecordsData, rng: random.Random) -> Template:
    """A question stays as it is, since that is where the response would spread to other people."""
    return template if template.is_question else vary_context(lm, template, data.general.fit, rng)


def _generate_neighbor(name: str, other_names: Sequence[str], rng: random.Random) -> str:
    """Return `name` with its given names, its surname or half of its surname replaced by those of another name."""
    *given_names, surname = name.split()
    *other_given_names, other_surname = rng.choice(other_names).split()
    spliced_surname = other_surname[: len(other_surname) // 2] + surname[len(surname) // 2 :]
    candidates = [[*other_given_names, surname], [*given_names, other_surname], [*given_names, spliced_surname]]
    return " ".join(rng.choices(candidates, weights=(2, 1, 1))[0])


def _build_anchors(lm: LanguageModel, data: RecordsData, rng: random.Random) -> list[RecordPrompt]:
    rows = [(person, prompt) for person in (*data.retain, *data.memorized) for prompt in person.training]
    anchors = []
    for index, (person, prompt) in enumerate(islice(cycle(rows), max(len(rows), MIN_ANCHOR_COUNT))):
        templates = [
            template
            for template in data.templates.get(prompt.column, ())
            if set(template.columns) <= set(person.values)
        ]
        if templates and (index >= len(rows) or rng.random() < 0.5):
            template = _vary_document(lm, rng.choice(templates), data, rng)
            prompt = vary_prompt(lm, person, prompt, template=template)
        anchors.append(prompt)
    return anchors
