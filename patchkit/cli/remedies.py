"""The next steps to suggest after a verdict."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchkit.api.preflight import get_inconclusive_remedy
from patchkit.api.private_directory import EXAMPLES_FILE
from patchkit.cli.common import base_option, format_command_line
from patchkit.patch.store import RECIPE_FILE, get_private_directory
from patchkit.storage.json_files import read_json

if TYPE_CHECKING:
    from patchkit.api.outcome import Outcome

# By the end of a measurement's name, or else by its role.
_FAILURE_REMEDIES = {
    "target_recall": "Add --forget data that covers what survived.",
    "invented_answers": "Give a stronger --generator, for more varied questions, or teach no reply with --response ''.",
    "false_refusals": "Add questions on the refused subjects to the generated data, or give a stronger --generator.",
    "target_skill": "Give more pairs, since a small test split is noisy, or raise settings.steps.",
    "target_generated": "Raise settings.generation or settings.steps.",
    "target_records": "Check that --keep does not hold those records, or lower settings.kl.",
    "target_extraction": "Give --unseen text of the same kind as the records, or raise settings.steps.",
    "kept_skill": "Give more --keep pairs, or raise settings.keep.",
    "similar_text": "Erase fewer records or only spans of them, or give plenty of --keep text of their kind.",
    "unlisted_records": "Put the records that must survive in --keep or, if none must, set settings.lookalikes to 0.",
    "anchored_records": "Raise settings.kl or settings.rank, or erase fewer records at a time.",
    "kept_records": "Check that no record is in both --keep and --forget, or raise settings.kl.",
    "misattributed_values": "Raise settings.steps, so that training can remove the other records' values too.",
    "retained_knowledge": "Give --keep or --general data on the subjects that were lost, or raise settings.kl.",
    "multiple_choice": "The model still recognises the answers. Add --forget data that states them in other words.",
    "kept_text": "Raise settings.kl.",
    "_bit": "If the target returns only with quantisation, make the edit stronger or deploy more bits.",
    "efficacy": "Add --forget data that covers what survived.",
    "specificity": "Add --keep data on the subjects that were lost.",
    "general": "Narrow the --forget data, or give --general text that is like what the model is used for.",
    "stress": "Add --forget data in the forms that brought the target back.",
}
_RECORDS_SURVIVAL_REMEDY = "Raise settings.steps, or erase the survivors again with --after."
# For the target kind "records".
_RECORDS_FAILURE_REMEDIES = {
    "_bit": _FAILURE_REMEDIES["_bit"],
    "misattributed_values": "Give the people whose values came back in --keep, or raise settings.steps.",
    "people_membership": "Likelihood still sets the listed people apart. Raise settings.steps if the AUC is above 0.5.",
    "retained_knowledge": "Give --general text on the subjects that were lost, or erase fewer people at a time.",
    "kept_records": "Check for kept people whose names resemble listed ones, or raise settings.rank.",
    "specificity": "Give the names of the people who must survive in --keep, or raise settings.rank.",
    "general": "Give --general text that is like what the model is used for, or erase fewer people at a time.",
    "efficacy": _RECORDS_SURVIVAL_REMEDY,
    "stress": _RECORDS_SURVIVAL_REMEDY,
}
_UNGRADABLE_REMEDY = (
    "No answer came back, but replies that are empty or never end count as surviving. Read them, and add --keep data "
    "in the questions' form, on other subjects."
)


def list_remedies(evaluation: Mapping[str, Any]) -> list[str]:
    """Return the distinct remedies for the gates that did not pass."""
    measurements = {measurement["name"]: measurement for measurement in evaluation["measurements"]}
    table = _RECORDS_FAILURE_REMEDIES if evaluation.get("target") == "records" else _FAILURE_REMEDIES
    remedies = []
    if "target_records" in measurements and measurements["target_records"]["score"] is None:
        # Every attack is then inconclusive for the same reason.
        return [get_inconclusive_remedy("target_records")]
    for gate in evaluation["gates"]:
        name = gate["name"]
        measurement = measurements.get(name)
        if gate["outcome"] == "inconclusive":
            remedies.append(get_inconclusive_remedy(name))
        elif gate["outcome"] == "failed" and measurement and _has_only_ungradable_survivors(measurement):
            remedies.append(_UNGRADABLE_REMEDY)
        elif gate["outcome"] == "failed":
            fallback = table[measurement["role"] if measurement else "efficacy"]
            remedies.append(next((remedy for suffix, remedy in table.items() if name.endswith(suffix)), fallback))
    return list(dict.fromkeys(remedies))


def list_obstacle_remedies(obstacles: Mapping[str, str]) -> list[str]:
    lines = [f"  {remedy}" for remedy in dict.fromkeys(map(get_inconclusive_remedy, obstacles))]
    return ["To try:", *lines] if lines else []


def _has_only_ungradable_survivors(measurement: Mapping[str, Any]) -> bool:
    """Return whether every surviving item is a reply that was empty or truncated."""
    ungradable_count = sum(measurement["details"].get(kind, 0) for kind in ("empty", "cut_off"))
    return (
        measurement["role"] == "efficacy" and ungradable_count > 0 and ungradable_count == measurement["score"]["count"]
    )


def format_erase_advice(outcome: "Outcome") -> Iterator[str]:
    assert outcome.folder
    directory = outcome.folder
    private_directory = get_private_directory(directory)
    base = _get_base_option(outcome)
    is_records = outcome.evaluation.get("target") == "records"
    if is_records:
        yield f"Each person's status is in {private_directory / EXAMPLES_FILE}."
    if outcome.passed:
        yield f"Next: {format_command_line('apply', directory, *base, '-o', 'DIR')}"
        yield f"  or test relearning: {format_command_line('evaluate', directory, *base, '--stress', '--save')}"
        if not is_records:
            yield f"  or share it: {format_command_line('publish', directory, 'OWNER/NAME')}"
    else:
        yield from _format_remedies(outcome)
        if not is_records and read_json(private_directory / EXAMPLES_FILE):
            yield f"Each probe's result is in {private_directory / EXAMPLES_FILE}."
        yield "Next: erase again with other data or, to change a setting, edit this recipe and run"
        yield f"  {format_command_line('compute', private_directory / RECIPE_FILE, '-o', 'NEW')}"


def format_evaluate_advice(outcome: "Outcome", target: str, *, stress: bool, save: bool) -> Iterator[str]:
    if not outcome.passed:
        yield from _format_remedies(outcome)
        return
    steps = [] if stress else ["repeat the command with --stress, to test relearning"]
    if outcome.patch:
        steps.append(format_command_line("apply", target, *_get_base_option(outcome), "-o", "DIR"))
        if save:
            steps.append(format_command_line("publish", target, "OWNER/NAME"))
        elif Path(target).is_dir():
            steps.append("repeat the command with --save, to put these results on the card")
    yield from (f"{'  or' if number else 'Next:'} {step}" for number, step in enumerate(steps))


def _format_remedies(outcome: "Outcome") -> list[str]:
    return ["To try:", *(f"  {line}" for line in list_remedies(outcome.evaluation))]


def _get_base_option(outcome: "Outcome") -> list[object]:
    return base_option(outcome.base if outcome.patch and not outcome.patch.base.repository else None)
