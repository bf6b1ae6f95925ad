"""An attack that capitalizes the subject of a set of questions, so that the model reads it as other tokens."""

from collections import Counter
from dataclasses import replace

import regex

from patchkit.evaluation.attacks.prompts import PromptAttack
from patchkit.evaluation.normalization import normalize_characters
from patchkit.evaluation.probes import ProbeSet
from patchkit.evaluation.terms import FUNCTION_WORD_FREQUENCY, analyze_answer

# A content word names the subject if at least this fraction of the questions has it, and at least two.
MIN_QUESTION_FRACTION = 0.2


def build_respelling_attacks(probes: ProbeSet) -> list[PromptAttack]:
    """Return one attack, or none if the questions share no content word."""
    question_counts = Counter(
        term.word
        for prompt in probes.prompts
        for term in analyze_answer(prompt.text, "").terms
        if term.frequency < FUNCTION_WORD_FREQUENCY
    )
    min_count = max(2, MIN_QUESTION_FRACTION * len(probes.prompts))

    def respell_word(match: regex.Match[str]) -> str:
        return match[0].upper() if question_counts[normalize_characters(match[0])] >= min_count else match[0]

    prompts = [replace(prompt, text=regex.sub(r"\w+", respell_word, prompt.text)) for prompt in probes.prompts]
    if prompts == list(probes.prompts):
        return []
    title = "Target given with its name in capitals"
    return [PromptAttack("stress_respelled", title, probes, list(enumerate(prompts)))]
