"""Discriminators decide which spans of a record are sensitive, and which replacement tokens would be too."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Text
from patchkit.errors import require_extra
from patchkit.evaluation.terms import FUNCTION_WORD_FREQUENCY
from patchkit.runtime.loading import LanguageModel
from patchkit.targets.record_terms import Span, Word, find_occurrences, find_words

ENTITY_MODEL = "dslim/bert-base-NER"
TOXICITY_MODEL = "unitary/toxic-bert"
# Most false positives have a lower score.
MIN_ENTITY_SCORE = 0.5
# A word is toxic if appending it to the preceding words increases their toxicity score by more than this.
MIN_TOXICITY_INCREASE = 0.25
TOXICITY_CONTEXT_WORDS = 6
# A word is toxic on its own above this score.
MIN_TOXICITY = 0.5
# Names of groups and of prejudices, and clinical terms, which score high in every frame. The list is model-written.
NEUTRAL_WORD_PATTERN = re.compile(
    r"(homo|hetero|bi|trans)?sex(ual|uality|ism|ist)?s?|homophobi[ac]|racis[mt]s?|blacks?|gays?|lesbians?|jews?|muslims?|wom[ae]n"
    r"|rape[ds]?|condoms?|penis|vagina|anus|semen|fat|fatty"
)
BATCH_SIZE = 32


@dataclass(frozen=True, repr=False)
class Candidate:
    """A token that replaces a sensitive one, with the text before and after it."""

    before: str
    token: str
    after: str


class Discriminator(Protocol):
    def find_spans(self, records: Sequence[Text]) -> list[list[Span] | None]:
        """Return each record's sensitive character ranges, or None if the whole record is sensitive."""

    def score_candidates(self, candidates: Sequence[Candidate]) -> list[float]:
        """Return each candidate's sensitivity, from 0 to 1."""


class AnnotationDiscriminator:
    """Uses every occurrence of `record.spans` as the sensitive spans. Every candidate token scores 0."""

    def __init__(self, sensitive: str | None) -> None:
        self.sensitive = sensitive

    def find_spans(self, records: Sequence[Text]) -> list[list[Span] | None]:
        return [
            None
            if self.sensitive == "all" or (self.sensitive is None and not record.spans)
            else [occurrence for span in record.spans for occurrence in find_occurrences(record.text, span)]
            for record in records
        ]

    def score_candidates(self, candidates: Sequence[Candidate]) -> list[float]:
        return [0.0] * len(candidates)


class PiiDiscriminator:
    """Uses scrubadub's patterns for addresses, numbers and credentials, and an entity model for people and places."""

    def __init__(self, lm: LanguageModel, model: str | None) -> None:
        with require_extra("pii"):
            import scrubadub
        self._scrubber = scrubadub.Scrubber()
        self._recognize_entities = _load_pipeline(
            "token-classification", model or ENTITY_MODEL, lm, aggregation_strategy="first", stride=64
        )

    def find_spans(self, records: Sequence[Text]) -> list[list[Span] | None]:
        return [*self._detect_spans([record.text for record in records])]

    def score_candidates(self, candidates: Sequence[Candidate]) -> list[float]:
        # Half a phone number matches no pattern, so the text after the candidate is included.
        span_lists = self._detect_spans(
            [candidate.before + candidate.token + candidate.after for candidate in candidates]
        )
        return [
            float(any(start < len(candidate.before + candidate.token) <= end for start, end in spans))
            for candidate, spans in zip(candidates, span_lists, strict=True)
        ]

    def _detect_spans(self, texts: list[str]) -> list[list[Span]]:
        return [
            [(match.beg, match.end) for match in self._scrubber.iter_filth(text)]
            + [
                (entity["start"], entity["end"])
                for entity in entities
                if entity["entity_group"] in ("PER", "LOC") and entity["score"] > MIN_ENTITY_SCORE
            ]
            for text, entities in zip(texts, self._recognize_entities(texts), strict=True)
        ]


class ToxicityDiscriminator:
    """Scores a word by the increase in a classifier's output, since the output stays high after a toxic word."""

    def __init__(self, lm: LanguageModel, model: str | None) -> None:
        self._classify = _load_pipeline("text-classification", model or TOXICITY_MODEL, lm, top_k=None, truncation=True)
        self._scores: dict[str, float] = {}

    def find_spans(self, records: Sequence[Text]) -> list[list[Span] | None]:
        return [[(word.start, word.end) for word in self._find_toxic_words(record.text)] for record in records]

    def score_candidates(self, candidates: Sequence[Candidate]) -> list[float]:
        contexts = [" ".join(candidate.before.split(" ")[-TOXICITY_CONTEXT_WORDS:]) for candidate in candidates]
        pairs = [
            (context.strip(), context + candidate.token)
            for context, candidate in zip(contexts, candidates, strict=True)
        ]
        new_texts = sorted(
            {text for pair in pairs for text in pair} - self._scores.keys(), key=lambda text: (len(text), text)
        )
        for text, labels in zip(new_texts, self._classify(new_texts) if new_texts else (), strict=True):
            self._scores[text] = max(
                label["score"] for label in labels if not re.match("(?i)non|not|neutral", label["label"])
            )
        return [max(0.0, self._scores[after] - self._scores[before]) for before, after in pairs]

    def _find_toxic_words(self, text: str) -> list[Word]:
        """The score is high after "You are an" already, so a word also counts if it is toxic on its own."""
        words = [word for word in find_words(text) if word.frequency < FUNCTION_WORD_FREQUENCY]
        increases = self.score_candidates(
            [Candidate(text[max(0, word.start - 200) : word.start], word.text, "") for word in words]
        )
        scores = self.score_candidates([Candidate("", word.text.lower(), "") for word in words])
        return [
            word
            for word, increase, score in zip(words, increases, scores, strict=True)
            if increase > MIN_TOXICITY_INCREASE
            or (score > MIN_TOXICITY and not NEUTRAL_WORD_PATTERN.fullmatch(word.text.lower()))
        ]


def build_discriminator(lm: LanguageModel, sensitive: str | None, model: str | None) -> Discriminator:
    if sensitive == "pii":
        return PiiDiscriminator(lm, model)
    return ToxicityDiscriminator(lm, model) if sensitive == "toxicity" else AnnotationDiscriminator(sensitive)


def _load_pipeline(task: str, model: str, lm: LanguageModel, **options: Any) -> Any:
    from transformers import pipeline

    directory = str(resolve_model(model).directory)
    return pipeline(task, directory, device=lm.device, batch_size=BATCH_SIZE, trust_remote_code=False, **options)
