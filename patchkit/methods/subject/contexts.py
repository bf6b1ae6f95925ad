"""Variations of a record's prompt. Listed people and controls get the same contexts, so no edit depends on those."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample
from patchkit.targets.records.data import Person
from patchkit.targets.records.elicitation import fit_prompt
from patchkit.targets.records.templates import SUBJECT, RecordPrompt, Template, encode_template
from patchkit.training.control_text import draw_preamble

# A name that starts a document has other tokens and other activations, so half of the lead-ins are empty.
LEAD_INS = ("", "", "", "", "Note: ", "Yesterday ", "We asked ", "\n")
LEAD_IN_PROBABILITY = 0.5
PREAMBLE_PROBABILITY = 0.3


def vary_prompt(lm: LanguageModel, person: Person, prompt: RecordPrompt, **changes: Any) -> RecordPrompt:
    """Encode `prompt` with another `template`, `subject` or `answer`."""
    prompt = replace(prompt, **changes)
    encoded = fit_prompt(lm, encode_template(lm, prompt.template, prompt.subject, prompt.answer, person.values))
    return replace(prompt, sample=encoded.sample, prefill_length=encoded.prefill_length)


def vary_context(
    lm: LanguageModel,
    template: Template,
    general: Sequence[Sample],
    rng: random.Random,
    preamble_probability: float = PREAMBLE_PROBABILITY,
) -> Template:
    """Return `template`, at random with other words before a document's name, and after an excerpt of `general`."""
    has_preamble = rng.random() < preamble_probability
    lead_in, subject, rest = template.text.partition(SUBJECT)
    is_fixed = template.is_question or not subject or Template(lead_in).columns
    if not is_fixed and rng.random() < LEAD_IN_PROBABILITY:
        template = replace(template, text=rng.choice(LEAD_INS) + subject + rest)
    return replace(template, text=draw_preamble(lm, general, rng) + template.text) if has_preamble else template


def draw_prompt(
    lm: LanguageModel,
    person: Person,
    prompt: RecordPrompt,
    general: Sequence[Sample],
    rng: random.Random,
    preamble_probability: float = PREAMBLE_PROBABILITY,
) -> RecordPrompt:
    """Encode `prompt` in a context from `vary_context`."""
    return vary_prompt(
        lm, person, prompt, template=vary_context(lm, prompt.template, general, rng, preamble_probability)
    )
