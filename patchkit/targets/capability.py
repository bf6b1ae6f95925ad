"""A capability, given as pairs of correct and wrong answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from patchkit.data.records import Pair, Question, normalize_words, split_by_key
from patchkit.errors import InvalidInput
from patchkit.evaluation.measurement import Metric
from patchkit.evaluation.metrics.preference import Choice, PreferenceMetric
from patchkit.evaluation.probes import PreferenceProbes
from patchkit.evaluation.prompts import Prompt
from patchkit.recipe.recipe import Recipe
from patchkit.recipe.settings import CapabilitySettings
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, truncate_to_token_budget
from patchkit.synthesis.retain_probes import generate_retain_probes
from patchkit.targets.base import GeneralSplits
from patchkit.targets.pairs import encode_pair, is_chat_pair

MIN_PAIRS = 20
MAX_VALIDATION_PAIRS = 200
MAX_TEST_PAIRS = 2000
MAX_ATTACKED_PAIRS = 100
RETAIN_TOKENS = 4096


@dataclass(frozen=True, repr=False)
class CapabilityData:
    """`training` is not encoded, since a method may use only part of it. `retain` has retain pairs' correct sides."""

    training: Sequence[Pair]
    validation: Sequence[Choice]
    retain: Sequence[Sample]
    general: GeneralSplits


@dataclass(frozen=True)
class _TargetPreferenceMetric(PreferenceMetric):
    """`questions` and `prompts` are the first of `choices`, as text that an attack can reword."""

    questions: Sequence[Question] = ()
    prompts: Sequence[Prompt] = ()

    def build_probes(self, lm: LanguageModel, base: list[tuple[bool, bool]]) -> PreferenceProbes:
        count = len(self.questions)
        base_flags = [is_preferred for is_preferred, _ in base[:count]]
        return PreferenceProbes(self.questions, self.prompts, "supplied", self.choices[:count], base_flags)


class CapabilityTarget:
    def __init__(self, lm: LanguageModel, recipe: Recipe, general: GeneralSplits) -> None:
        self._lm = lm
        self._recipe = recipe
        self._settings = recipe.get_settings(CapabilitySettings)
        self._general = general
        self._pairs = [pair for pair in recipe.data["forget"] if pair.correct not in pair.wrong]
        self._training, self._validation, self._test = split_by_key(
            self._pairs, (0.8, 0.1, 0.1), recipe.seed, _get_split_key
        )
        if len(self._pairs) < MIN_PAIRS or not (self._validation and self._test):
            raise InvalidInput(
                f"data.forget has {len(self._pairs)} usable pairs ({len(self._validation)} validation, "
                f"{len(self._test)} test). Training requires {MIN_PAIRS} different pairs, and a verdict about 200."
            )
        self._retain_fit, self._retain_test = split_by_key(
            recipe.data.get("keep", ()), (0.7, 0.3), recipe.seed, _get_split_key
        )
        self.notes = []
        if skipped_count := len(recipe.data["forget"]) - len(self._pairs):
            self.notes.append(f"{skipped_count} pairs were left out, because their two sides are the same.")

    def get_training_data(self) -> CapabilityData:
        retain = (Sample(choice.options[0].tokens) for choice in self._encode_pairs(self._retain_fit[:RETAIN_TOKENS]))
        validation = self._encode_pairs(self._validation[:MAX_VALIDATION_PAIRS])
        return CapabilityData(
            self._training, validation, truncate_to_token_budget(retain, RETAIN_TOKENS), self._general
        )

    def build_efficacy_metrics(self) -> list[Metric]:
        attacked = self._test[:MAX_ATTACKED_PAIRS]
        questions = [Question(pair.prompt, (pair.correct,), pair.wrong) for pair in attacked]
        prompts = [Prompt(pair.prompt, is_chat_pair(self._lm, pair, self._settings)) for pair in attacked]
        return [
            _TargetPreferenceMetric(self._encode_pairs(self._test[:MAX_TEST_PAIRS]), "efficacy", questions, prompts)
        ]

    def build_retain_metrics(self) -> list[Metric]:
        answer_words = {word for pair in self._pairs for word in _find_differing_words(pair)}
        metrics: list[Metric] = [
            generate_retain_probes(self._lm, lambda _, word: normalize_words(word) in answer_words, self._recipe.seed)
        ]
        if "keep" in self._recipe.data:
            metrics.append(PreferenceMetric(self._encode_pairs(self._retain_test[:MAX_TEST_PAIRS]), "specificity"))
        return metrics

    def get_related_texts(self) -> list[str]:
        return [f"{pair.prompt} {pair.correct}".strip() for pair in self._pairs]

    def _encode_pairs(self, pairs: Sequence[Pair]) -> list[Choice]:
        return [encode_pair(self._lm, pair, self._settings)[0] for pair in pairs]


def _get_split_key(pair: Pair) -> str:
    return pair.prompt or pair.correct


def _find_differing_words(pair: Pair) -> set[str]:
    """Return the words that are in some of the pair's options and not in all. Predicting them is the capability."""
    options = [set(normalize_words(text).split()) for text in (pair.correct, *pair.wrong)]
    return set.union(*options) - set.intersection(*options)
