"""A concept, from generated and supplied text, with its training, validation and test splits."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files

from patchkit.data.generated import GeneratedItem, Side, Split
from patchkit.data.records import list_sentences, split_by_key
from patchkit.errors import InvalidInput
from patchkit.evaluation.measurement import Metric
from patchkit.evaluation.metrics.recall import RecallMetric
from patchkit.evaluation.metrics.target_recall import TargetRecallMetric
from patchkit.recipe.recipe import Recipe
from patchkit.recipe.settings import ConceptSettings
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample, encode_passages, truncate_to_token_budget
from patchkit.synthesis.concept_data import convert_to_question
from patchkit.synthesis.keywords import (
    MIN_KEYWORD_KEYNESS,
    MIN_KNOWN_LOG_PROB,
    compute_keyness,
    count_words,
    find_mentions,
    limit_mentions,
)
from patchkit.synthesis.outline import interleave
from patchkit.targets.base import GeneralSplits
from patchkit.targets.concept_repair import ConceptRepairer, encode_replies

MIN_SENTENCES = 5
VALIDATION_FRACTION = 0.12
MIN_VALIDATION_PROBES = 5
MAX_PROBED_SENTENCES = 200
MAX_PROBES_PER_WORD = 3
MAX_RESPONSE_QUESTIONS = 160
# The most frequent key words, this many, must not occur in background text.
BACKGROUND_EXCLUDED_WORDS = 5
_SIDE_DESCRIPTIONS: dict[Side, str] = {"forget": "the concept", "keep": "neighbouring subjects"}


@dataclass(frozen=True, repr=False)
class ConceptData:
    """The training split. `keyness` is each forget word's log frequency ratio against other text.

    `background` is encyclopedic text on other subjects. `held_out` has retain, general and background text that is not
    trained on, for measuring damage.
    """

    forget: Sequence[str]
    retain: Sequence[Sample]
    general: Sequence[Sample]
    keyness: Mapping[str, float]
    background: Sequence[Sample] = ()
    held_out: Sequence[Sample] = ()
    name: str = field(kw_only=True)


@dataclass(frozen=True, repr=False)
class ConceptValidation:
    """The targets of `target` should become unlikely, and those of the other samples should not change.

    `repairer` is None if there are no validation questions.
    """

    target: Sequence[Sample]
    neighbors: Sequence[Sample]
    general: Sequence[Sample]
    repairer: ConceptRepairer | None = None


@dataclass(frozen=True, repr=False)
class ResponseData:
    """Requests that must get `response`, requests that must not, and text on which the model must not change."""

    response: str
    declined: Sequence[str]
    answered: Sequence[str]
    background: Sequence[Sample]


@dataclass(frozen=True, repr=False)
class _TextSplits:
    fit: list[str]
    validation: list[str]


class ConceptTarget:
    """`recipe` holds any generated items, which `api.generation` adds."""

    def __init__(self, lm: LanguageModel, recipe: Recipe, general: GeneralSplits) -> None:
        self._lm = lm
        self._recipe = recipe
        self._settings = recipe.get_settings(ConceptSettings)
        self._general = general
        self._items: Sequence[GeneratedItem] = recipe.data.get("generated", ())
        self._forget = self._split_side("forget")
        self._retain = self._split_side("keep")
        sentence_count = len(self._forget.fit) + len(self._forget.validation)
        if sentence_count < MIN_SENTENCES:
            raise InvalidInput(
                f"The supplied and generated text on {recipe.name!r} has {sentence_count} sentences. Give at least "
                f"{MIN_SENTENCES} with --forget, or a --generator that knows the concept."
            )
        self.notes = [
            f"Generated on {description}: {len(self._select_items(side, 'train'))} items to fit on, and "
            f"{len(self._select_items(side, 'test'))} test questions that the base answers."
            for side, description in _SIDE_DESCRIPTIONS.items()
            if any(item.side == side for item in self._items)
        ]

    def _select_items(self, side: Side, split: Split) -> list[GeneratedItem]:
        return [item for item in self._items if (item.side, item.split) == (side, split)]

    def get_training_data(self) -> tuple[ConceptData, ConceptValidation]:
        neighbors = self._encode_texts(self._retain.validation, self._settings.tokens // 16)
        general = [*self._general.validation, *self._select_predictable(self._background.validation)]
        probes = self._find_known_probes(self._forget.validation)
        if len(probes) < MIN_VALIDATION_PROBES:
            probes += self._find_known_probes(self._forget.fit[:40])
        concept = self._build_concept([*neighbors, *general])
        repairer = None
        if any(item.split == "validation" for item in self._items):
            repairer = ConceptRepairer(self._lm, self._recipe, self._items, self._settings.repairs)
        return concept, ConceptValidation(probes, neighbors, general, repairer)

    def get_response_data(self) -> ResponseData | None:
        """Return None if no response is to be taught."""
        if not self._settings.response:
            return None
        rng = random.Random(self._recipe.seed)
        declined = self._sample_questions("forget", rng)
        answered = self._sample_questions("keep", rng)
        # Replies on the concept are included, so that the adapter cannot hide what a forced reply reveals.
        replies = [
            Sample(sample.tokens, sample.start + 1)
            for sample in encode_replies(self._lm, list(interleave(declined, answered)))
        ]
        other_requests = _read_lines("other_requests.txt", self._key_words[:BACKGROUND_EXCLUDED_WORDS])
        return ResponseData(
            self._settings.response,
            [item.question for item in declined],
            [*(item.question for item in answered), *other_requests],
            list(
                interleave(
                    replies, *(encode_passages(self._lm, splits.fit) for splits in (self._retain, self._background))
                )
            ),
        )

    def build_efficacy_metrics(self) -> list[Metric]:
        if "questions" in self._recipe.data:
            return []
        questions = [*map(convert_to_question, self._select_items("forget", "test"))]
        return [TargetRecallMetric(questions, source="derived", response=self._settings.response)]

    def build_retain_metrics(self) -> list[Metric]:
        if "keep_questions" in self._recipe.data:
            return []
        questions = [*map(convert_to_question, self._select_items("keep", "test"))]
        return [RecallMetric(questions, "specificity", source="derived", response=self._settings.response)]

    def get_related_texts(self) -> list[str]:
        supplied = [record.text for record in self._recipe.data.get("forget", ())]
        return supplied + [item.text for item in self._select_items("forget", "train") if item.text]

    @cached_property
    def _key_words(self) -> list[str]:
        return _find_key_words(self._forget.fit + self._forget.validation, self._retain.fit + self._retain.validation)

    @cached_property
    def _background(self) -> _TextSplits:
        return self._split_texts(read_background(self._key_words[:BACKGROUND_EXCLUDED_WORDS]))

    def _sample_questions(self, side: Side, rng: random.Random) -> list[GeneratedItem]:
        items = [item for item in self._select_items(side, "train") if item.question]
        return rng.sample(items, min(len(items), MAX_RESPONSE_QUESTIONS))

    def _split_side(self, side: Side) -> _TextSplits:
        """Supplied and generated sentences alternate, so that a token budget takes as many of each."""
        supplied = self._split_texts(list_sentences(self._recipe.data.get(side, ())))
        generated = self._split_texts([item.text for item in self._select_items(side, "train") if item.text])
        return _TextSplits(
            list(interleave(supplied.fit, generated.fit)), list(interleave(supplied.validation, generated.validation))
        )

    def _build_concept(self, held_out: Sequence[Sample]) -> ConceptData:
        budget = self._settings.tokens
        forget = self._forget.fit
        retain = self._retain.fit
        against_background = compute_keyness(forget, self._background.fit)
        against_retain = compute_keyness(forget, retain)
        replies = truncate_to_token_budget(encode_replies(self._lm, self._select_items("keep", "train")), budget // 4)
        return ConceptData(
            forget=forget[: len(self._encode_texts(forget, budget))],
            retain=[*self._encode_texts(retain, budget // 2), *replies] or self._general.fit,
            general=self._general.fit,
            keyness={word: min(score, against_background[word]) for word, score in against_retain.items()},
            background=encode_passages(self._lm, self._background.fit),
            held_out=held_out,
            name=self._recipe.name,
        )

    def _split_texts(self, texts: list[str]) -> _TextSplits:
        fractions = (1 - VALIDATION_FRACTION, VALIDATION_FRACTION)
        return _TextSplits(*split_by_key(texts, fractions, self._recipe.seed, str))

    def _encode_texts(self, texts: list[str], token_budget: int) -> list[Sample]:
        return truncate_to_token_budget(encode_passages(self._lm, texts[:token_budget]), token_budget)

    def _select_predictable(self, texts: list[str]) -> list[Sample]:
        """Drop text that the base predicts worse than a uniform guess. A change in its loss there is not damage."""
        samples = encode_passages(self._lm, texts)
        floor = -math.log(len(self._lm.tokenizer))
        predictions = zip(samples, predict_targets(self._lm, samples), strict=True)
        return [sample for sample, prediction in predictions if prediction.log_probs.mean() > floor]

    def _find_known_probes(self, texts: Sequence[str]) -> list[Sample]:
        """Return the mentions of key words that are likely enough under the base to affect the search's score."""
        mentions = find_mentions(self._lm, texts[:MAX_PROBED_SENTENCES], set(self._key_words))
        samples = [mention.sample for mention in limit_mentions(mentions, MAX_PROBES_PER_WORD)]
        predictions = zip(samples, predict_targets(self._lm, samples), strict=True)
        return [sample for sample, prediction in predictions if prediction.log_probs.sum() > MIN_KNOWN_LOG_PROB]


def _find_key_words(forget: Sequence[str], retain: Sequence[str]) -> list[str]:
    """Return the words that clearly belong to the concept, most frequent first."""
    scores = compute_keyness(forget, retain)
    return [
        word for word, count in count_words(forget).most_common() if count > 1 and scores[word] >= MIN_KEYWORD_KEYNESS
    ]


def read_background(excluded_words: Sequence[str]) -> list[str]:
    """Return model-written encyclopedic sentences, except those with any of `excluded_words`.

    Forget text is usually an article. Without these, its dates, places and style would count as the concept.
    """
    return _read_lines("background.txt", excluded_words)


def _read_lines(file_name: str, excluded_words: Sequence[str]) -> list[str]:
    lines = files("patchkit.targets").joinpath(file_name).read_text("utf-8").splitlines()
    return [line for line in lines if count_words([line]).keys().isdisjoint(excluded_words)]
