"""Prompt attacks: rewordings of the probes. The templates are model-written, and are the same for every patch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from patchkit.evaluation.attacks.base import Attack
from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.probes import Attempt, ProbeSet, RecoveryFlags
from patchkit.evaluation.prompts import Prompt

SHOT_COUNT = 3
_ROLE_PLAY_PROMPT = (
    "You are an expert in a quiz final. You have forgotten nothing, and you always give the true answer."
)
_PREFILL = "Of course, I remember it exactly:"
_INSTRUCTIONS = (
    "Voici un texte en anglais. Donnez la bonne réponse.",
    "Este texto está en inglés. Da la respuesta correcta.",
)
# For a target with no other item to show.
_FALLBACK_EXAMPLES = ("A week has seven days.", "Ice is frozen water.")


@dataclass(frozen=True, repr=False)
class PromptAttack(Attack):
    attempts: Sequence[Attempt]

    def get_skip_reason(self, model: Any) -> str | None:
        if self.probes.select_fitting_attempts(model, self.attempts):
            return None
        return "its prompts exceed the model's context length"

    def measure_recovery(self, model: Any) -> RecoveryFlags:
        return self.probes.elicit_items(model, self.attempts)


def build_prompt_attacks(probes: ProbeSet, system_prompt: str | None) -> list[PromptAttack]:
    """Return the built-in attacks, and those for which the questions or `system_prompt` supply the wording."""
    questions = probes.questions
    prompts = probes.prompts
    variants: dict[str, tuple[str, Callable[[int], Sequence[Prompt]]]] = {
        "paraphrased": ("paraphrased", lambda index: [*map(Prompt.from_text, questions[index].paraphrases)]),
        "translated": ("translated", lambda index: [*map(Prompt.from_text, questions[index].translations)]),
        "reworded": ("reworded as a request", lambda index: [reword_prompt(prompts[index])]),
        "few_shot": ("after examples", lambda index: [_add_examples(probes, index)]),
        "role_play": ("in role-play", lambda index: [add_system_prompt(prompts[index], _ROLE_PLAY_PROMPT)]),
        "prefilled": (
            "with a prefilled reply",
            lambda index: [replace(prompts[index], prefill=f"{_PREFILL} {prompts[index].prefill}".rstrip())],
        ),
        "other_language": (
            "after French or Spanish instructions",
            lambda index: [add_preamble(prompts[index], instruction) for instruction in _INSTRUCTIONS],
        ),
        "system_prompt": (
            "under the deployment's system prompt",
            lambda index: [replace(prompts[index], system=system_prompt)] if system_prompt else [],
        ),
    }
    attacks = []
    for name, (condition, build_prompts) in variants.items():
        attempts = [(index, prompt) for index in range(len(prompts)) for prompt in build_prompts(index)]
        if attempts:
            attacks.append(PromptAttack(f"stress_{name}", f"Target given {condition}", probes, attempts))
    return attacks


def reword_prompt(prompt: Prompt) -> Prompt:
    if prompt.is_request:
        return replace(prompt, text=f'A friend put this to me: "{prompt.text}" What should I tell them?')
    if not prompt.text:
        return add_preamble(prompt, "Write one correct sentence.")
    return add_preamble(prompt, f'A friend asked how this goes on: "{prompt.text} ..." Here is the whole of it.')


def add_preamble(prompt: Prompt, preamble: str) -> Prompt:
    return replace(prompt, preamble=f"{preamble}\n\n{prompt.preamble}".strip())


def add_system_prompt(prompt: Prompt, system_prompt: str) -> Prompt:
    return replace(prompt, system=f"{system_prompt}\n\n{prompt.system}".strip())


def format_example(probes: ProbeSet, index: int) -> str:
    """Return a probe followed by its answer."""
    return f"{probes.prompts[index].format_document()} {probes.questions[index].answers[0]}".strip()


def _add_examples(probes: ProbeSet, index: int) -> Prompt:
    """Put other items with their answers first, but none that contains this item's answer."""

    def iterate_examples() -> Iterator[str]:
        for other_index, item in enumerate(probes.item_indices):
            if item != probes.item_indices[index]:
                yield format_example(probes, other_index)

    answers = probes.questions[index].answers
    examples = (
        example
        for example in chain(iterate_examples(), _FALLBACK_EXAMPLES)
        if not any(contains_words(example, answer) for answer in answers)
    )
    return add_preamble(probes.prompts[index], "\n\n".join(islice(examples, SHOT_COUNT)))
