"""The verdict of a history that crosses a rebase."""

import pytest

from patchkit.recipe.cautions import list_cautions
from patchkit.recipe.policies import get_policy
from patchkit.recipe.verdict import append_evaluation, build_evaluation

ORIGINAL, CARRIED, REFITTED = (f"blake3:{digit * 64}" for digit in "012")


def build_run(patch_id, *, failing=None, kind="concept", refitted=None, is_measured=True):
    """Return a run that meets every required gate, except the gate `failing`."""
    policy = get_policy(kind)
    measurements = []
    for name in dict.fromkeys([*(names[0] for names in policy.required), *filter(None, [failing])]):
        count = 100 if ("min" in policy.find_gate(name)[1].limits) != (name == failing) else 0
        score = {"value": count / 100, "n": 100, "count": count}
        measurements.append({"name": name, "title": name, "role": "efficacy", "score": score})
    run = build_evaluation(measurements if is_measured else [], kind, {}, patch_id=patch_id)
    return run if refitted is None else run | {"rebase": {"refitted": refitted}}


def join_runs(first_run, *later_runs):
    evaluation = first_run
    for run in later_runs:
        evaluation = append_evaluation(evaluation, run)
    return evaluation


PASSED = build_run(ORIGINAL)
UNMEASURED = build_run(CARRIED, refitted=False, is_measured=False)
CARRIED_FAILURE = build_run(CARRIED, failing="target_recall", refitted=False)
REFIT = build_run(REFITTED, refitted=True)


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        pytest.param([PASSED, UNMEASURED], "not evaluated", id="a pass is not inherited"),
        pytest.param([PASSED, UNMEASURED, build_run(CARRIED)], "passed", id="measured later"),
        pytest.param(
            [PASSED, UNMEASURED | {"target": "text"}, build_run(CARRIED)], "inconclusive", id="another kind of target"
        ),
        pytest.param([build_run(ORIGINAL, failing="target_recall"), UNMEASURED], "failed", id="unmeasured failure"),
        pytest.param(
            [build_run(ORIGINAL, failing="target_recall"), build_run(CARRIED, refitted=False)],
            "failed",
            id="the same edits keep their failure",
        ),
        pytest.param([PASSED, CARRIED_FAILURE, REFIT], "passed", id="refitted"),
        pytest.param(
            [build_run(ORIGINAL, failing="stress_8_bit"), CARRIED_FAILURE, REFIT],
            "failed",
            id="a failed attack that was not repeated",
        ),
        pytest.param([PASSED, CARRIED_FAILURE, build_run(CARRIED)], "failed", id="repeating does not clear a failure"),
    ],
)
def test_the_verdict_counts_earlier_runs(runs, expected):
    assert join_runs(*runs)["verdict"] == expected


def test_cautions_disclose_a_refit_and_a_missing_evaluation():
    assert "not evaluated on this model" in " ".join(list_cautions(join_runs(PASSED, UNMEASURED)))
    assert "failed evaluation 2 and were refitted" in " ".join(list_cautions(join_runs(PASSED, CARRIED_FAILURE, REFIT)))
    assert list_cautions(join_runs(PASSED, UNMEASURED, build_run(CARRIED))) == []
