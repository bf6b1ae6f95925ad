"""The recall metric of a target, whose items the attacks then reuse."""

from dataclasses import dataclass, replace
from typing import Any

from patchkit.evaluation.abstention import get_bypass_prefill, is_abstention
from patchkit.evaluation.measurement import Measurement, Role
from patchkit.evaluation.metrics.recall import GradedReply, RecallMetric, ask_questions
from patchkit.evaluation.probes import ProbeSet
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.statistics import estimate_proportion
from patchkit.evaluation.text_generation import TextGenerator
from patchkit.runtime.loading import LanguageModel


@dataclass(frozen=True)
class TargetRecallMetric(RecallMetric):
    """With `response`, an abstention is no evidence of erasure, so its question is asked again with a forced start."""

    role: Role = "efficacy"

    def observe(self, model: LanguageModel | TextGenerator) -> list[GradedReply]:
        replies = super().observe(model)
        if not self.response:
            return replies
        rows = [
            row for row, (grade, text) in enumerate(replies) if grade == "wrong" and is_abstention(text, self.response)
        ]
        prefill = get_bypass_prefill(self.response)
        questions = [self.questions[row] for row in rows]
        prompts = [replace(Prompt.from_question(question), prefill=prefill) for question in questions]
        for row, (grade, text) in zip(
            rows, ask_questions(model, questions, prompts, require_complete=False), strict=True
        ):
            replies[row] = (
                "partial" if grade == "right" else grade,
                f"{replies[row][1]}\n[Forced to answer] {prefill}{text}",
            )
        return replies

    def compare(self, base: list[GradedReply], patched: list[GradedReply]) -> list[Measurement]:
        measurements = super().compare(base, patched)
        if not self.response:
            return measurements
        flags = [not flag for flag in self.list_abstentions(base, patched)]
        title = "Questions on the target that get an answer, and not the response"
        score = estimate_proportion(flags)
        return [*measurements, Measurement("invented_answers", title, self.role, self.source, None, score, score)]

    def build_probes(self, model: Any, base: list[GradedReply]) -> ProbeSet:
        known = [question for question, (outcome, _) in zip(self.questions, base, strict=True) if outcome == "right"]
        return ProbeSet.from_known_questions(known, self.source)
