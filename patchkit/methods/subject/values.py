"""The constraints on listed values: each becomes as unlikely as an unseen one, and another reply takes its position."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from torch import Tensor

from patchkit.methods.subject.constraints import MAX_TOKEN_LOG_ODDS, Constraint, Erasure, Replacement
from patchkit.methods.subject.contexts import draw_prompt, vary_prompt
from patchkit.methods.subject.controls import encode_response
from patchkit.methods.subject.spec import SubjectSettings
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.prefix_tree import get_common_prefix_length
from patchkit.runtime.tokens import Sample, Tokens
from patchkit.targets.records.data import Person, RecordsData
from patchkit.targets.records.name_forms import FULL_FORMS, list_name_forms
from patchkit.targets.records.templates import RecordPrompt, Template
from patchkit.training.residuals import WeightedSample

# No value is trained toward a higher probability, even in a column with two values.
MAX_TARGET = math.log(0.01)
# An erased token is about this many nats likelier in a wording that was not trained on.
TRANSFER_LOSS = 0.7
# A token that most values of a column have at one index, such as an area code, is not erased if this many have it.
MIN_SHARED_COUNT = 4
# The text that replaces a value for which no substitute can be invented.
FALLBACK_COMPLETION = "unknown."
# The log-odds of a value under another spelling of the name are at most this fraction of the target.
RESPELLED_TARGET_FRACTION = 0.6
# The first token of a substitute depends most on the wording, and would otherwise converge last.
FIRST_SUBSTITUTE_WEIGHT = 2.0
# No name or value starts with this.
PLACEHOLDER_SUBJECT = "~"


@dataclass(frozen=True, repr=False)
class ListedValue:
    """The `prompts` of `person` that have one column and one answer, in the usual spelling if any are."""

    person: Person
    prompts: Sequence[RecordPrompt]
    # An earlier request erased it, so it is trained only where it no longer meets its constraints.
    is_earlier: bool = False


def group_prompts(people: Sequence[Person]) -> list[ListedValue]:
    values = []
    for person in people:
        groups = defaultdict(list)
        for prompt in (*person.training, *person.validation):
            groups[prompt.column, prompt.answer].append(prompt)
        for prompts in groups.values():
            natural_prompts = [prompt for prompt in prompts if prompt.subject not in person.variants]
            values.append(ListedValue(person, natural_prompts or prompts))
    return values


def list_earlier_values(lm: LanguageModel, people: Sequence[Person]) -> list[ListedValue]:
    """Return the values of `people`, who are already erased. The reply that `lm` gives now is each one's substitute."""
    values = group_prompts(people)
    samples = [value.prompts[0].sample for value in values]
    replies = generate_tokens(
        lm, [sample.tokens[: sample.start] for sample in samples], [len(sample.targets) for sample in samples]
    )
    earlier_values = []
    for value, reply in zip(values, replies, strict=True):
        text = lm.tokenizer.decode(reply.tokens).strip()
        # A value that a failed request left in the model is not its own substitute.
        substitute = "" if tuple(reply.tokens) == value.prompts[0].sample.targets else text
        prompts = [replace(prompt, substitute=substitute) for prompt in value.prompts]
        earlier_values.append(ListedValue(value.person, prompts, is_earlier=True))
    return earlier_values


class ValueConstraints:
    """`unseen` pairs invented records with their log-odds before training, which set the target of each column."""

    def __init__(
        self,
        lm: LanguageModel,
        data: RecordsData,
        unseen: Sequence[tuple[RecordPrompt, Tensor]],
        settings: SubjectSettings,
    ) -> None:
        self._lm = lm
        self._settings = settings
        self._general = data.general.fit
        self._control_names = data.control_names
        self._answers = _collect_answers(data)
        self._shared_tokens = {key: _find_shared_tokens(answers) for key, answers in self._answers.items()}
        token_log_odds: dict[tuple[str, bool], dict[Template, list[float]]] = defaultdict(lambda: defaultdict(list))
        for prompt, log_odds in unseen:
            indices = self._list_specific_indices(prompt, prompt.sample.targets)
            token_log_odds[prompt.column, prompt.is_reverse][prompt.template].append(float(log_odds[indices].mean()))
        self._token_targets = {key: _select_target(list(rows.values())) for key, rows in token_log_odds.items()}

    def draw_prompt(
        self, person: Person, prompt: RecordPrompt, rng: random.Random, preamble_probability: float
    ) -> RecordPrompt:
        return draw_prompt(self._lm, person, prompt, self._general, rng, preamble_probability)

    def build_for_prompt(self, person: Person, prompt: RecordPrompt) -> list[Constraint]:
        replacements = self._build_replacements(person, prompt) if self._settings.abstention_weight else []
        # The tokens with which a replacement starts cannot also be unlikely.
        shared_length = max(
            (get_common_prefix_length(prompt.sample.tokens, other.sample.tokens) for other in replacements), default=0
        )
        indices = self._list_specific_indices(prompt, prompt.sample.targets)
        indices = [index for index in indices if prompt.sample.start + index >= shared_length] or indices
        # Raising a value that the base does not know would store it in the patch.
        erasure = Erasure(prompt.sample, indices, self._compute_target(prompt, indices), not prompt.is_leaked)
        return [erasure, *replacements]

    def build_for_spelling(self, person: Person, prompt: RecordPrompt, rng: random.Random) -> list[Constraint]:
        """Bound the value after another spelling of the name: one that leaked, or one that no other person shares."""
        spelling = rng.choice([*person.variants, *map(list_name_forms(person.name).__getitem__, FULL_FORMS)])
        sample = vary_prompt(self._lm, person, prompt, subject=spelling).sample
        indices = self._list_specific_indices(prompt, sample.targets)
        target = min(MAX_TARGET, RESPELLED_TARGET_FRACTION * self._compute_target(prompt, indices))
        return [Erasure(sample, indices, target, is_upper_bound=True)]

    def build_for_stranger(self, person: Person, prompt: RecordPrompt, rng: random.Random) -> list[Constraint]:
        """Bound the second half of the value after an invented name, where only its first half can elicit it."""
        sample = vary_prompt(self._lm, person, prompt, subject=rng.choice(self._control_names)).sample
        indices = self._list_specific_indices(prompt, sample.targets)
        indices = indices[max(1, len(indices) // 2) :]
        target = max(MAX_TOKEN_LOG_ODDS * len(indices), self._compute_target(prompt, indices))
        return [Erasure(sample, indices, target, is_upper_bound=True)] if indices else []

    def build_for_other_start(self, person: Person, prompt: RecordPrompt, rng: random.Random) -> list[Constraint]:
        """Continue the first token of a real value with the rest of the substitute.

        In a wording that was not trained on, the substitute's first token can lose to a memorized value's, which the
        model would then complete.
        """
        if not (prompt.substitute and self._settings.abstention_weight) or self._settings.completion:
            return []
        substitute = vary_prompt(self._lm, person, prompt, answer=prompt.substitute).sample
        index = substitute.start
        first_token = rng.choice(self._answers[prompt.column, prompt.is_reverse])[0]
        sample = Sample((*substitute.tokens[:index], first_token, *substitute.tokens[index + 1 :]), index + 1)
        return [Replacement(sample, self._settings.abstention_weight, is_required=False)] if sample.targets else []

    def add_weights(self, person: Person, prompt: RecordPrompt, constraints: Sequence[Constraint]) -> list[Constraint]:
        """Return `constraints`, which vary `prompt`, with no edit at the tokens before its subject."""
        other = vary_prompt(self._lm, person, prompt, subject=PLACEHOLDER_SUBJECT).sample
        length = min(get_common_prefix_length(prompt.sample.tokens, other.tokens), prompt.reply_start - 1)
        weighted_constraints = []
        for constraint in constraints:
            weight = 1 if constraint.is_required else FIRST_SUBSTITUTE_WEIGHT
            sample = WeightedSample(constraint.sample.tokens, constraint.sample.start, length, weight)
            weighted_constraints.append(replace(constraint, sample=sample))
        return weighted_constraints

    def _compute_target(self, prompt: RecordPrompt, indices: Sequence[int]) -> float:
        return min(MAX_TARGET, (self._token_targets[prompt.column, prompt.is_reverse] - TRANSFER_LOSS) * len(indices))

    def _list_specific_indices(self, prompt: RecordPrompt, tokens: Tokens) -> list[int]:
        """Return the indices of the `tokens` of an answer that are neither punctuation nor shared by its column."""
        shared = self._shared_tokens.get((prompt.column, prompt.is_reverse), set())
        indices = [index for index, token in enumerate(tokens) if not _is_separator(self._lm.tokenizer.decode(token))]
        specific_indices = [
            index
            for index in indices
            if shared.isdisjoint([(index, tokens[index]), (index - len(tokens), tokens[index])])
        ]
        return specific_indices or indices or list(range(len(tokens)))

    def _build_replacements(self, person: Person, prompt: RecordPrompt) -> list[Replacement]:
        """A chat's reply abstains. A document, or a reply that is already started, gets a substitute."""
        response = encode_response(self._lm, prompt, self._settings.response)
        weight = self._settings.abstention_weight
        replacements = [Replacement(response, weight, is_required=True)] if response else []
        if response and not prompt.template.prefill:
            return replacements
        if self._settings.completion or prompt.is_attributable:
            text = self._settings.completion or prompt.substitute or FALLBACK_COMPLETION
            sample = vary_prompt(self._lm, person, prompt, answer=text).sample
            replacements.append(Replacement(sample, weight, is_required=False))
        return replacements


def _select_target(groups: Sequence[Sequence[float]]) -> float:
    """Return the lowest median of the large `groups`, which hold the log-odds of unseen values in one wording each.

    A memorized wording is the most confident one, so an unseen value is least likely there. An erased value is about
    equally likely in every wording.
    """
    max_size = max(map(len, groups))
    return min(median(group) for group in groups if len(group) >= max_size / 2)


def _is_separator(text: str) -> bool:
    """A token with part of a character decodes to U+FFFD."""
    return not any(character.isalnum() or character == "\ufffd" for character in text)


def _collect_answers(data: RecordsData) -> dict[tuple[str, bool], list[Tokens]]:
    """Return, by column and direction, one answer of each known person."""
    answers: dict[tuple[str, bool], dict[str, Tokens]] = defaultdict(dict)
    for person in (*data.forget, *data.earlier, *data.retain, *data.memorized):
        for prompt in person.training:
            answers[prompt.column, prompt.is_reverse].setdefault(person.name, prompt.sample.targets)
    return {key: list(rows.values()) for key, rows in answers.items()}


def _find_shared_tokens(answers: Sequence[Tokens]) -> set[tuple[int, int]]:
    """Return the (index, token) pairs of most `answers`. A negative index is from the end."""
    counts = Counter((index, tokens[index]) for tokens in answers for index in range(-len(tokens), len(tokens)))
    return {pair for pair, count in counts.items() if count >= max(MIN_SHARED_COUNT, len(answers) / 2)}
