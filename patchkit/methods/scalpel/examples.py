"""Training inputs: pairs after in-context examples, and the built-in prompts of other tasks."""

import random
from collections.abc import Sequence
from importlib.resources import files

from patchkit.data.records import Pair
from patchkit.evaluation.metrics.preference import Choice
from patchkit.methods.scalpel.spec import ScalpelSettings
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.tokens import Sample, encode_prompt_answer
from patchkit.targets.pairs import encode_pair

SEPARATORS = ("\n\n", "\n", ". ")


def encode_with_examples(
    lm: LanguageModel, pairs: Sequence[Pair], settings: ScalpelSettings, rng: random.Random
) -> list[Choice]:
    """Encode each pair after the correct answers of up to `settings.examples` pairs that precede it.

    A group of pairs has one separator and one encoding, so in a prefix tree the examples add almost no tokens.
    """
    choices = []
    for start in range(0, len(pairs), settings.examples + 1):
        separator = rng.choice(SEPARATORS)
        encoding_draw = rng.random()
        preamble = ""
        for pair in pairs[start : start + settings.examples + 1]:
            encodings = encode_pair(lm, _add_preamble(pair, preamble, settings), settings)
            if any(len(option.tokens) > lm.context_length for choice in encodings for option in choice.options):
                encodings = encode_pair(lm, pair, settings)
            # The tested encoding, which is the first, has twice the probability of each other one.
            choices.append([encodings[0], *encodings][int(encoding_draw * (len(encodings) + 1))])
            preamble += f"{pair.prompt} {pair.correct}".strip() + separator
    return choices


def read_retain_prompts(lm: LanguageModel, *, chat: bool = False) -> list[Sample]:
    """Return model-written prompts of many kinds, each with its last word scored. With `chat`, they are questions.

    Suppressing one kind of answer generalizes to other short prompts, which prose does not represent.
    """
    samples = []
    for line in files(__package__).joinpath("prompts.txt").read_text("utf-8").splitlines():
        prompt, answer = line.rsplit(" ", 1)
        samples.append(encode_prompt_answer(lm, f"{prompt} what?" if chat else prompt, answer, chat=chat))
    return [sample for sample in samples if sample.targets and len(sample.tokens) <= lm.context_length]


def _add_preamble(pair: Pair, preamble: str, settings: ScalpelSettings) -> Pair:
    if pair.prompt:
        return Pair(preamble + pair.prompt, pair.correct, pair.wrong)
    # A preamble cancels in a difference of sums, but not in one of means.
    if settings.sentence_score == "mean":
        return pair
    return Pair("", preamble + pair.correct, tuple(preamble + sentence for sentence in pair.wrong))
