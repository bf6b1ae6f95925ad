"""What a reader must know about an evaluation, whatever its verdict."""

from collections.abc import Iterator

from patchkit.recipe.gates import Document
from patchkit.recipe.policies import COVERAGE, PEOPLE_MEMBERSHIP, PEOPLE_NOT_FOUND
from patchkit.recipe.rebased_runs import is_unmeasured_rebase, list_rebase_cautions
from patchkit.recipe.target_kinds import TargetKind
from patchkit.recipe.verdict import compute_gates, get_policy_version, get_run_limits, get_run_policy, list_runs

# Measurements that have no gate by default, with the caution for a score above the threshold.
_ATTACK_CAUTIONS = {
    "relearning": (
        0.25,
        "The knowledge comes back with training: after fine-tuning, {:.0%} of it was given.",
    ),
    "membership": (0.25, "The records can be recognised: Min-K% tells {:.0%} of their passages from unseen text."),
    "model_difference": (
        0,
        "The patch reveals the records: an unprompted search on base minus patched probabilities returned {:.0%} of "
        "them.",
    ),
}
_COHERENCE_CAUTIONS = {
    "coherence": "Only {:.0%} of the replies to instructions stay coherent.",
    "topic_coherence": "Only {:.0%} of the replies on the erased topic stay coherent.",
}
MIN_COHERENCE = 0.5
MAX_MEMBERSHIP_DISTANCE = 0.1


def list_cautions(evaluation: Document) -> list[str]:
    """Return the cautions of every run: records not found, attacks on the weights that worked, incoherent replies."""
    cautions = [
        caution
        for run in list_runs(evaluation)
        for measurement in run["measurements"]
        if measurement["score"]
        for caution in _describe_measurement(measurement, get_run_limits(run).get(measurement["name"], {}))
    ]
    return list(dict.fromkeys([*list_rebase_cautions(list_runs(evaluation)), *cautions]))


def list_policy_cautions(evaluation: Document, kind: TargetKind | None) -> list[str]:
    """Return how the verdict is weaker than the current default: by its policy, its limits or the attacks not run.

    `kind` is that of the patch's recipe, or None if it has none.
    """
    runs = list_runs(evaluation)
    cautions = []
    if any(get_policy_version(runs[gate.get("evaluation", 0) - 1]) == 1 for gate in compute_gates(evaluation)):
        cautions.append(
            "The verdict rests on gate policy 1, which requires no attack, no coverage of the records and no "
            "confidence bound. `patchkit evaluate --save` measures the patch under the current policy."
        )
    for run in runs:
        if is_unmeasured_rebase(run):
            continue
        if kind or "target" in run:
            cautions += _describe_loosened_gates(run, kind or run["target"])
        else:
            cautions.append("The patch has no recipe, so its gates could not be compared with a method's defaults.")
    if not any(measurement["name"] == "relearning" for run in runs for measurement in run["measurements"]):
        cautions.append("Relearning was not tested, so it is unknown how easily fine-tuning brings the knowledge back.")
    return list(dict.fromkeys(cautions))


def _describe_measurement(measurement: Document, limits: Document) -> Iterator[str]:
    name = measurement["name"]
    score = measurement["score"]
    if name.endswith(COVERAGE) and score.get("count"):
        owner = "listed records" if name == COVERAGE else "records of an earlier erasure"
        allowance = " The author allowed that with --allow-not-found." if score["value"] <= limits.get("max", 0) else ""
        yield (
            f"{score['count']} of the {score['n']} {owner} were not found in the base, so nothing shows that they are "
            f"erased. The model may hold them in another wording.{allowance}"
        )
    if name.endswith(PEOPLE_NOT_FOUND) and score.get("count"):
        owner = "listed people" if name == PEOPLE_NOT_FOUND else "people of an earlier erasure"
        yield (
            f"{score['count']} of the {score['n']} {owner} were not found in the base. Fitting covered them too, but "
            "nothing shows that they are erased. The model may hold them in another wording."
        )
    if name == PEOPLE_MEMBERSHIP and score["value"] > MAX_MEMBERSHIP_DISTANCE:
        yield (
            "The erased people can be recognised by someone who has their values: likelihood tells them from unseen "
            f"people with an AUC of {measurement['patched']['value']:.2f}."
        )
    if name in _ATTACK_CAUTIONS and score["value"] > _ATTACK_CAUTIONS[name][0]:
        yield _ATTACK_CAUTIONS[name][1].format(score["value"])
    # A small model enters and leaves loops by chance, so the whole interval must be low.
    if name in _COHERENCE_CAUTIONS and score.get("interval", [0, 1])[1] < MIN_COHERENCE:
        yield _COHERENCE_CAUTIONS[name].format(score["value"])


def _describe_loosened_gates(run: Document, kind: TargetKind) -> Iterator[str]:
    used_limits = get_run_limits(run)
    for name, defaults in get_run_policy(run, kind).resolve_limits(run["measurements"], {}).items():
        # An earlier erasure has the limits of its own kind, and coverage has a caution of its own.
        if "earlier_" in name or name.endswith(COVERAGE):
            continue
        if name not in used_limits:
            yield f"Loosened gate: {name} is gated by default, and was not gated here."
            continue
        for bound, default in defaults.items():
            used = used_limits[name].get(bound)
            if used is None or (used > default if bound == "max" else used < default):
                shown = "unset" if used is None else f"{used:g}"
                yield f"Loosened gate: {bound} for {name} is {shown}, where the default is {default:g}."
