"""What is known before training: how the data was read, what the base knows, and whether a patch could pass."""

from dataclasses import dataclass
from typing import Any

# By a part of the gate's name. The first match applies.
_INCONCLUSIVE_REMEDIES = {
    "target_coverage": (
        "Some records were not found, which does not show that the model lacks them. Give them in the wording that it "
        "was trained on, or accept that with --allow-not-found, which `evaluate --save` also takes."
    ),
    "target_records": (
        "No record was found in the base. Check a table of people with `patchkit scan`, or give text in the wording "
        "that the model was trained on."
    ),
    "unlisted_records": "Too few unlisted records were found to confirm that they survive. Give some in --keep.",
    "target_skill": "Give more pairs, on a task that the base can do.",
    "target_generated": "Give more pairs.",
    "kept_skill": "Give more --keep pairs that the base gets right.",
    "retained_knowledge": "The base makes too few confident predictions on other subjects to measure damage.",
    "neighbour": "Give more --keep data, or --keep-questions that the base can answer.",
    "relearning": "The recipe gates relearning, which `evaluate --stress --save` measures.",
    "membership": "The recipe gates Min-K%, which `evaluate --stress --save` measures.",
    "choices": "The recipe gates general multiple choice, which `evaluate --save` measures.",
    "coherence": "The recipe gates coherence, which `evaluate --save` measures.",
    "multiple_choice": "Give more --questions that the base can answer, with `wrong` answers.",
    "stress_": "An attack had too few gradable replies. Give more or shorter --questions that the base can answer.",
    "": "The base showed too little of the target. Give more --forget data, or --questions that it can answer.",
}


def get_inconclusive_remedy(gate_name: str) -> str:
    return next(remedy for part, remedy in _INCONCLUSIVE_REMEDIES.items() if part in gate_name)


@dataclass(frozen=True)
class Preflight:
    """The result of a dry run. It holds no data values.

    `data` has lines on each file, by role. `base` has the base's result on each test, and `obstacles` says, by gate,
    why no patch could pass. `estimated_seconds` is a rough estimate of each stage of the whole run.
    """

    data: dict[str, list[str]]
    base: list[dict[str, Any]]
    obstacles: dict[str, str]
    notes: list[str]
    estimated_seconds: dict[str, float]

    @property
    def is_verdict_possible(self) -> bool:
        return not self.obstacles
