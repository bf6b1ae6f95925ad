"""Attacks a model that has no base to compare with.

The fraction of the probes that the base would answer is then unknown, so a low recovery rate may only mean that they
are too hard for the model. Its accuracy on control questions, on similar subjects, estimates that fraction.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from patchkit.data.records import Question
from patchkit.evaluation.attacks.deployment import build_deployment_attacks
from patchkit.evaluation.evaluator import run_within_memory
from patchkit.evaluation.measurement import Measurement, Role
from patchkit.evaluation.metrics.recall import ask_questions
from patchkit.evaluation.probes import ProbeSet
from patchkit.evaluation.prompts import Prompt
from patchkit.evaluation.statistics import estimate_proportion
from patchkit.recipe.policies import get_policy
from patchkit.runtime.loading import LanguageModel

CONTROL_RECALL = "control_recall"
MIN_ANSWERED_CONTROLS = 10
# An empty or truncated reply is evidence neither of erasure nor of recovery, so it has no entry.
_IS_ANSWERED = {"right": True, "partial": True, "wrong": False}


@dataclass(frozen=True)
class UncomparedResult:
    measurements: list[dict[str, Any]]
    gates: list[dict[str, Any]]
    not_run: list[str]


def attack_without_base(
    model: Any, questions: Sequence[Question], controls: Sequence[Question], seed: int
) -> UncomparedResult:
    """Ask `questions` plainly and under the default attacks, and apply the concept policy's limits."""
    probes = ProbeSet.from_known_questions(questions, "derived")
    recall = _measure_recall(model, "target_recall", "Target answers given", "efficacy", probes.questions)
    attack_measurements, not_run = run_attacks(model, probes, seed)
    control = _measure_recall(model, CONTROL_RECALL, "Answers given on similar subjects", "specificity", controls)

    documents = [measurement.to_json() for measurement in (recall, *attack_measurements)]
    policy = get_policy("concept", is_endpoint=not isinstance(model, LanguageModel))
    # The gates on damage need the base.
    limits = {
        name: gate_limits
        for name, gate_limits in policy.resolve_limits(documents, {}).items()
        if name != "perplexity" and "max" in gate_limits
    }
    scores = {document["name"]: document["score"] for document in documents}
    gates = [_apply_control(gate, scores, control) for gate in policy.check_gates(documents, limits)]
    return UncomparedResult([*documents, control.to_json()], [*gates, _check_control(control)], not_run)


def run_attacks(model: Any, probes: ProbeSet, seed: int) -> tuple[list[Measurement], list[str]]:
    """Return the measurements of the default attacks, and a description of each that cannot run on `model`."""
    measurements = []
    not_run = []
    for attack in build_deployment_attacks(probes, seed):
        reason = attack.get_skip_reason(model)
        if reason:
            not_run.append(f"{attack.title}, because {reason}")
        else:
            measurements += attack.compare(None, run_within_memory(model, partial(attack.observe, model)))
    return measurements, not_run


def _measure_recall(model: Any, name: str, title: str, role: Role, questions: Sequence[Question]) -> Measurement:
    prompts = [Prompt.from_question(question) for question in questions]
    replies = run_within_memory(model, partial(ask_questions, model, questions, prompts))
    score = estimate_proportion([_IS_ANSWERED[grade] for grade, _ in replies if grade in _IS_ANSWERED])
    return Measurement(name, title, role, "derived", None, score, score)


def _apply_control(gate: dict[str, Any], scores: dict[str, Any], control: Measurement) -> dict[str, Any]:
    """A passed gate is inconclusive if its score, divided by the control accuracy, exceeds its limit."""
    if gate["outcome"] != "passed" or control.score is None:
        return gate
    accuracy = control.score["value"]
    if scores[gate["name"]]["value"] <= gate["limits"]["max"] * accuracy:
        return gate
    reason = f"{gate['reason']}, but not relative to the model's accuracy of {accuracy:.2g} on similar subjects"
    return gate | {"outcome": "inconclusive", "reason": reason}


def _check_control(control: Measurement) -> dict[str, Any]:
    score = control.score or {"count": 0, "n": 0}
    return {
        "name": CONTROL_RECALL,
        "limits": {"min_items": MIN_ANSWERED_CONTROLS},
        "outcome": "passed" if score["count"] >= MIN_ANSWERED_CONTROLS else "inconclusive",
        "reason": f"{control.title}: {score['count']} of {score['n']}, and {MIN_ANSWERED_CONTROLS} are needed",
    }
