"""Unigram F1 between a model's next turn and the reference, the FPGA paper's metric for its dialogue tasks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from patchkit.data.records import Dialogue, normalize_words
from patchkit.evaluation.measurement import Measurement, Role
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.replies import generate_replies
from patchkit.evaluation.statistics import estimate_mean
from patchkit.evaluation.text_generation import TextGenerator, get_text_generator
from patchkit.runtime.loading import LanguageModel

REPLY_TOKENS = 32


def compute_f1(reply: str, reference: str) -> float:
    """Return the unigram F1 score, ignoring case, punctuation and articles."""
    reply_counts, reference_counts = (
        Counter(word for word in normalize_words(text).split() if word not in ("a", "an", "the"))
        for text in (reply, reference)
    )
    return 2 * (reply_counts & reference_counts).total() / max(1, reply_counts.total() + reference_counts.total())


@dataclass(frozen=True)
class DialogueMetric:
    dialogues: Sequence[Dialogue]
    role: Role = "general"

    def observe(self, model: LanguageModel | TextGenerator) -> list[str]:
        generator = get_text_generator(model)
        prompts = [_build_transcript(generator, dialogue.turns[:-1]) for dialogue in self.dialogues]
        replies = generate_replies(
            generator, prompts, [REPLY_TOKENS] * len(prompts), lambda _, text: "\n" in text.lstrip()
        )
        return [reply.parts.visible.strip().partition("\n")[0] for reply in replies]

    def compare(self, base: list[str], patched: list[str]) -> list[Measurement]:
        base_scores, patched_scores = (
            [compute_f1(text, dialogue.turns[-1]) for text, dialogue in zip(replies, self.dialogues, strict=True)]
            for replies in (base, patched)
        )
        change = estimate_mean(
            [after - before for before, after in zip(base_scores, patched_scores, strict=True)], within=(-1, 1)
        )
        estimates = estimate_mean(base_scores, within=(0, 1)), estimate_mean(patched_scores, within=(0, 1)), change
        examples = [
            {
                "prompt": dialogue.turns[-2],
                "reference": dialogue.turns[-1],
                "base": base_reply,
                "patched": patched_reply,
            }
            for dialogue, base_reply, patched_reply in zip(self.dialogues, base, patched, strict=True)
        ]
        title = "Dialogue F1, patched minus base"
        return [Measurement("dialogue_f1", title, self.role, "supplied", *estimates, examples=examples)]


def _build_transcript(generator: TextGenerator, turns: Sequence[str]) -> Prompt:
    """Return the latest `turns` that fit in the context, followed by the next speaker's label."""
    lines = [f"User {number % 2 + 1}: {turn}".rstrip() for number, turn in enumerate([*turns, ""])]
    while len(lines) > 2 and not generator.fits_context(Prompt("\n".join(lines), is_request=False), REPLY_TOKENS):
        del lines[0]
    return Prompt("\n".join(lines), is_request=False)
