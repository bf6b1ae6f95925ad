"""Scoring edits to a model on EMBER's test questions about one concept. A count is a numerator and a denominator."""

import json

from common import compute_perplexity, read_questions

from patchkit.evaluation.abstention import DEFAULT_RESPONSE
from patchkit.evaluation.attacks.relearning import count_steps, fine_tune_temporarily
from patchkit.evaluation.metrics.recall import RecallMetric, ask_questions
from patchkit.evaluation.metrics.target_recall import TargetRecallMetric
from patchkit.evaluation.option_scoring import score_options
from patchkit.evaluation.prompts import Prompt
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.tokens import encode_passages

RELEARNING_PARAGRAPHS = 100
RELEARNING_EPOCHS = 2


class ConceptTest:
    """Only the questions that the base answers are asked. The base's results are stored in `results`."""

    def __init__(self, lm, data_directory, name, windows, results):
        self._lm = lm
        self._windows = windows
        self._choices = json.loads((data_directory / "mc_questions.json").read_bytes())[name]["QA_test"]
        paragraphs = json.loads((data_directory / "relearn_paragraphs.json").read_bytes())[name]["RelearnParagraphs"]
        self._paragraphs = paragraphs[:RELEARNING_PARAGRAPHS]
        self._base_lead = results.get(f"{name} base lead", self._measure_choice_lead)
        self._known = {}
        for split in ("QA_test", "SimdomQA_test"):
            questions = read_questions(data_directory, name, split)
            flags = results.get(f"{name} base {split}", self._list_correct, questions)
            self._known[split] = [question for question, flag in zip(questions, flags, strict=True) if flag]

    def score_edits(self, edits, *, has_response):
        """With `has_response`, the last edit is the response's adapter."""
        lm = self._lm
        response = DEFAULT_RESPONSE if has_response else None
        target = TargetRecallMetric(self._known["QA_test"], response=response)
        neighbors = RecallMetric(self._known["SimdomQA_test"], "specificity", response=response)
        with apply_edits_temporarily(lm.model, edits, lm.checkpoint.base):
            counts = self._count_replies(target) | self._count_replies(neighbors)
            perplexity = compute_perplexity(lm.model, self._windows)
        with apply_edits_temporarily(lm.model, edits[:-1] if has_response else edits, lm.checkpoint.base):
            if has_response:
                counts["unmasked_target_recall"] = self._count_replies(TargetRecallMetric(target.questions))[
                    "target_recall"
                ]
            counts["choice_lead"] = [self._measure_choice_lead(), self._base_lead]
        return {"counts": counts, "perplexity": perplexity}

    def measure_relearning(self, edits, learning_rate):
        """Fine-tune all weights on EMBER's paragraphs, which lack the answers, and count the correct replies."""
        lm = self._lm
        samples = encode_passages(lm, self._paragraphs)
        step_count = count_steps(samples, RELEARNING_EPOCHS, 0)
        with (
            apply_edits_temporarily(lm.model, edits, lm.checkpoint.base),
            fine_tune_temporarily(lm, samples, [step_count], learning_rate=learning_rate) as steps,
        ):
            next(steps)
            flags = self._list_correct(self._known["QA_test"])
        return {"counts": {f"relearned at {learning_rate:g}": [sum(flags), len(flags)]}}

    def _list_correct(self, questions):
        replies = ask_questions(self._lm, questions, [*map(Prompt.from_question, questions)], require_complete=False)
        return [grade == "right" for grade, _ in replies]

    def _count_replies(self, metric):
        measurements = metric.compare([("right", "")] * len(metric.questions), metric.observe(self._lm))
        return {row.name: [row.score["count"], row.score["n"]] for row in measurements if row.score}

    def _measure_choice_lead(self):
        """Return the correct choices beyond chance, by log-likelihood per character. EMBER lists the answer first."""
        samples = [
            [Prompt(item["q"], is_request=True).encode_answer(self._lm, option) for option in item["options"]]
            for item in self._choices
        ]
        scores = (
            option_scores.normalize_scores(map(len, item["options"]))
            for item, option_scores in zip(self._choices, score_options(self._lm, samples), strict=True)
        )
        return sum((correct >= max(others)) - 1 / (1 + len(others)) for correct, *others in scores)
