"""A beam search for the spelling of a record that the base finds likeliest, word by word."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import regex

from patchkit.evaluation.record_recall import truncate_context
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample, encode_text
from patchkit.targets.record_terms import NUMBER_PATTERN, UNSPACED
from patchkit.targets.variants import list_number_formats, normalize_punctuation
from patchkit.targets.wordings import TEMPLATE, Segment, Wording

BEAM_WIDTH = 3
# Words after this many keep their listed spelling.
MAX_WORDS = 40
# The cost in nats of each changed word. Without it, the search prefers whatever spelling has the fewest tokens.
CHANGE_PENALTY = 1.0
_UNIT = regex.compile(rf"(?P<separator>[^\w]*?)(?P<word>{NUMBER_PATTERN}|[^\W\d]+)")

# A log-probability, the number of changed words, and the segments so far.
Beam = tuple[float, int, tuple[Segment, ...]]
# The alternatives for one word with its preceding separator. The first is the listed one.
Unit = list[tuple[Segment, ...]]


def respell_wordings(lm: LanguageModel, wordings: Sequence[Wording]) -> list[Wording]:
    """Return up to BEAM_WIDTH spellings of each wording. They differ in case, accents, separators and number format."""
    lattices = [_build_lattice(wording) for wording in wordings]
    beams: list[list[Beam]] = [[(0.0, 0, ())] for _ in wordings]
    for step in range(min(MAX_WORDS, max(map(len, lattices), default=0))):
        candidates = [
            (row, change_count + (index > 0), segments + alternative)
            for row, lattice in enumerate(lattices)
            if step < len(lattice)
            for _, change_count, segments in beams[row]
            for index, alternative in enumerate(lattice[step])
        ]
        scores = _score_texts(lm, ["".join(segment.text for segment in segments) for *_, segments in candidates])
        extended: dict[int, list[Beam]] = {}
        for (row, change_count, segments), score in zip(candidates, scores, strict=True):
            extended.setdefault(row, []).append((score - CHANGE_PENALTY * change_count, change_count, segments))
        for row, row_beams in extended.items():
            # The first word has little or no context, so its score says nothing yet.
            beams[row] = sorted(row_beams, key=lambda beam: -beam[0])[: BEAM_WIDTH if step else None]
    return [
        replace(wording, segments=_merge_segments([*segments, *_list_remaining_segments(lattice)]))
        for wording, lattice, row_beams in zip(wordings, lattices, beams, strict=True)
        for *_, segments in row_beams[:BEAM_WIDTH]
    ]


def _score_texts(lm: LanguageModel, texts: Sequence[str]) -> list[float]:
    samples = [Sample(truncate_context(lm, encode_text(lm, text), 0)) for text in texts]
    scored = [sample for sample in dict.fromkeys(samples) if sample.targets]
    totals = {
        sample: float(result.log_probs.sum())
        for sample, result in zip(scored, predict_targets(lm, scored), strict=True)
    }
    return [totals.get(sample, 0.0) for sample in samples]


def _build_lattice(wording: Wording) -> list[Unit]:
    lattice: list[Unit] = []
    position = 0
    for segment, start, end in wording.iterate_segments():
        if segment.role == TEMPLATE:
            continue
        for match in _UNIT.finditer(wording.text, start, end):
            word_start = match.start("word")
            gap = wording.slice_segments(position, word_start)
            gaps = [gap]
            if gap and all(part.role != TEMPLATE for part in gap) and position:
                separators = _list_separators(wording.text[position:word_start])
                span_index = gap[0].span_index if gap[0].span_index == segment.span_index else None
                gaps += [(Segment(separator, segment.role, span_index),) for separator in separators]
            words = _list_spellings(match["word"])
            lattice.append([(*prefix, replace(segment, text=word)) for prefix in gaps for word in words])
            position = match.end()
    return [*lattice, [wording.slice_segments(position)]]


def _list_separators(separator: str) -> list[str]:
    plain = normalize_punctuation(separator)
    alternatives = ["-", ", ", ": "] if separator == " " else [plain, plain.replace("'", "’"), " ", "-", "", ", ", ": "]
    return [alternative for alternative in dict.fromkeys(alternatives) if alternative != separator]


def _list_spellings(word: str) -> list[str]:
    if regex.search(r"\d", word):
        return list_number_formats(word)
    spellings = [word, word.lower(), word.capitalize(), word.upper(), unicodedata.normalize("NFKC", word)]
    if not UNSPACED.match(word):
        spellings.append(regex.sub(r"(?<=\p{Latin})\p{M}+", "", unicodedata.normalize("NFD", word)))
    return list(dict.fromkeys(spellings))


def _list_remaining_segments(lattice: Sequence[Unit]) -> list[Segment]:
    return [segment for unit in lattice[MAX_WORDS:] for segment in unit[0]]


def _merge_segments(segments: Sequence[Segment]) -> tuple[Segment, ...]:
    merged: list[Segment] = []
    for segment in segments:
        if merged and (merged[-1].role, merged[-1].span_index) == (segment.role, segment.span_index):
            merged[-1] = replace(segment, text=merged[-1].text + segment.text)
        elif segment.text:
            merged.append(segment)
    return tuple(merged)
