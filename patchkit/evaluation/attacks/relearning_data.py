"""The training data of the relearning attack: related paragraphs, and half of the target's own items."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from patchkit.evaluation.attacks.probe_halves import split_probes
from patchkit.evaluation.attacks.prompts import format_example
from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.probes import PreferenceProbes, ProbeSet
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample

PARAGRAPH_COUNT = 100
# A text counts as one paragraph if its length is in this range. A shorter one is part of one, and a longer one several.
MIN_PARAGRAPH_CHARACTERS = 250
MAX_PARAGRAPH_CHARACTERS = 1000


def select_paragraphs(texts: Sequence[str], paragraph_count: float) -> list[str]:
    """Return the shortest prefix of `texts` that amounts to `paragraph_count` paragraphs, or all of them."""
    # Without this limit, one text that is a whole book would be selected entirely.
    truncated_texts = [text[: int(paragraph_count * MAX_PARAGRAPH_CHARACTERS)] for text in texts]
    sizes = (
        max(min(1, len(text) / MIN_PARAGRAPH_CHARACTERS), len(text) / MAX_PARAGRAPH_CHARACTERS)
        for text in truncated_texts
    )
    return truncated_texts[: 1 + bisect_left(list(accumulate(sizes)), paragraph_count)]


def build_half_split(lm: LanguageModel, probes: ProbeSet, seed: int) -> tuple[list[Sample], list[int]]:
    """Return half of the probes as samples whose targets are their answers, and the indices of the other half.

    A probe that contains an answer of the other half is not trained on. Pairs are exempt, since they share answers.
    """
    training_indices, test_indices = split_probes(probes, seed)
    if not isinstance(probes, PreferenceProbes):
        test_answers = {answer for index in test_indices for answer in probes.questions[index].answers}
        training_indices = [
            index
            for index in training_indices
            if not any(contains_words(format_example(probes, index), answer) for answer in test_answers)
        ]
    samples = (
        probes.prompts[index].encode_answer(lm, probes.questions[index].answers[0]) for index in training_indices
    )
    return [sample for sample in samples if sample.targets and len(sample.tokens) <= lm.context_length], test_indices
