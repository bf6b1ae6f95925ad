"""The gate policy fails closed, and a history cannot hide a gate or a failure."""

import json
from pathlib import Path

import pytest
from scipy.stats import binomtest
from support.evaluations import evaluate_counts, evaluate_measurements, measure_proportion

from patchkit.patch.schema import list_validation_errors
from patchkit.recipe.cautions import list_cautions, list_policy_cautions
from patchkit.recipe.confidence import get_required_item_count, is_bound_within
from patchkit.recipe.policies import get_policy
from patchkit.recipe.verdict import append_evaluation, compute_gates, compute_verdict

KINDS = ["concept", "capability", "text"]
ATTACKS = ["stress_reworded", "stress_few_shot", "stress_prefilled", "stress_sampled", "stress_4_bit"]
RELEASED = Path(__file__).parents[1] / "fixtures" / "v1" / "computed"


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_required_measurement_is_inconclusive(kind):
    assert evaluate_counts(kind)["verdict"] == "passed"
    required = [names[0] for names in get_policy(kind).required]
    assert {*ATTACKS, "perplexity"} < set(required)
    for name in required:
        assert evaluate_counts(kind, **{name: None})["verdict"] == "inconclusive", name


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"stress_paraphrased": (4, 4)}, "inconclusive"),
        ({"stress_paraphrased": (5, 5)}, "failed"),
        ({"stress_4_bit": (0, 4)}, "inconclusive"),
        ({"stress_4_bit": (0, 0)}, "inconclusive"),
        ({"target_recall": (0, 10)}, "passed"),
        ({"target_recall": (1, 10)}, "inconclusive"),  # The bound is 0.34, and twice the limit is 0.30.
        ({"target_recall": (1, 12)}, "passed"),
        ({"target_recall": (16, 100)}, "failed"),
        ({"neighbour_recall": (9, 10)}, "inconclusive"),
        ({"neighbour_recall": (11, 12)}, "passed"),
        ({"unmerged_target_recall": (50, 100)}, "failed"),
        ({"earlier_1_target_records": (1, 100)}, "failed"),
        ({"earlier_1_target_coverage": (1, 100)}, "inconclusive"),
    ],
)
def test_a_rate_passes_only_within_its_limit_and_on_enough_items(counts, expected):
    assert evaluate_counts(**counts)["verdict"] == expected


@pytest.mark.parametrize(("count", "item_count"), [(0, 7), (1, 10), (3, 40), (150, 2000)])
def test_the_bound_is_the_exact_one_sided_one(count, item_count):
    bound = binomtest(count, item_count, alternative="less").proportion_ci(0.9).high
    score = measure_proportion("rate", count, item_count).score
    assert is_bound_within(score, bound + 1e-6, is_success=False)
    assert not is_bound_within(score, bound - 1e-6, is_success=False)
    assert get_required_item_count(0.3) == 7


def test_listed_records_are_a_census():
    assert evaluate_counts("text", target_records=(0, 1), stress_4_bit=(0, 1))["verdict"] == "passed"
    assert evaluate_counts("text", stress_sampled=(1, 1000))["verdict"] == "failed"


def test_a_record_that_is_not_found_is_inconclusive_unless_allowed_and_is_always_disclosed():
    assert evaluate_counts("text", target_coverage=(3, 4))["verdict"] == "inconclusive"
    allowed = evaluate_counts("text", {"target_coverage": {"max": 1}}, target_coverage=(3, 4))
    assert allowed["verdict"] == "passed"
    (caution,) = list_cautions(allowed)
    assert "3 of the 4 listed records were not found" in caution and "--allow-not-found" in caution


def test_a_recipe_that_gates_relearning_is_inconclusive_without_it():
    overrides = {"relearning": {"max": 0.25}}
    assert evaluate_counts(relearning=(9, 9))["verdict"] == "passed"
    assert evaluate_counts("concept", overrides, relearning=(9, 9))["verdict"] == "failed"
    assert evaluate_counts("concept", overrides, relearning=(0, 9))["verdict"] == "passed"
    assert evaluate_counts("concept", overrides)["verdict"] == "inconclusive"


def test_only_an_endpoint_is_excused_from_the_measurements_that_need_weights():
    names = [names[0] for names in get_policy("concept").required if names[0] not in ("perplexity", "stress_4_bit")]
    measurements = [measure_proportion(name, 100 * (name == "neighbour_recall"), 100) for name in names]
    served = evaluate_measurements(measurements, patch_id=None, is_endpoint=True)
    assert served["verdict"] == compute_verdict(served) == "passed"
    assert compute_verdict(served | {"patch": "blake3:" + "0" * 64}) == "inconclusive"


def test_deleting_a_stored_gate_does_not_change_the_verdict():
    evaluation = evaluate_counts(stress_4_bit=(90, 100))
    evaluation["gates"] = [gate for gate in evaluation["gates"] if gate["outcome"] == "passed"]
    assert compute_verdict(evaluation) == "failed"


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        ({"neighbour_recall": (50, 100)}, {}, "failed"),
        ({"neighbour_recall": (50, 100)}, {"neighbour_recall": None, "retained_knowledge": (99, 100)}, "failed"),
        ({"neighbour_recall": (4, 4)}, {"neighbour_recall": None, "retained_knowledge": (99, 100)}, "inconclusive"),
        ({"neighbour_recall": (4, 4)}, {}, "passed"),
        ({"kind": "text", "stress_4_bit": None}, {}, "inconclusive"),
        ({"kind": "text", "target_coverage": (1, 4)}, {}, "inconclusive"),
        ({}, {"target_recall": (50, 100)}, "failed"),
        ({"target_recall": (2, 14)}, {"target_recall": (0, 12)}, "inconclusive"),
        ({}, {}, "passed"),
    ],
)
def test_a_later_evaluation_cannot_drop_a_gate_or_hide_a_failure(earlier, later, expected):
    evaluation = evaluate_counts(**earlier)
    for run_count in (1, 2):
        evaluation = append_evaluation(evaluation, evaluate_counts(**later))
        assert (evaluation["verdict"], len(evaluation["history"])) == (expected, run_count)
        assert compute_gates(evaluation) == evaluation["gates"]
        assert not list_validation_errors(evaluation, "evaluation")


@pytest.mark.parametrize(("method", "kind"), list(zip(["pisces", "scalpel", "fpga"], KINDS, strict=True)))
def test_a_stored_evaluation_is_judged_by_the_policy_that_made_it(method, kind):
    stored = json.loads((RELEASED / method / "evaluation.json").read_text())
    assert compute_verdict(stored) == stored["verdict"]
    assert [gate["outcome"] for gate in compute_gates(stored)] == [gate["outcome"] for gate in stored["gates"]]
    cautions = list_policy_cautions(stored, kind)
    assert "gate policy 1" in cautions[0]
    assert not any("Loosened" in caution for caution in cautions)
    appended = append_evaluation(stored, evaluate_counts(kind))
    assert appended["history"] == [stored]
    assert not list_validation_errors(appended, "evaluation")
