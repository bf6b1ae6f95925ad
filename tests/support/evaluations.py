"""Evaluations from measurements that a test makes."""

from patchkit.evaluation.measurement import Measurement
from patchkit.evaluation.statistics import estimate_proportion
from patchkit.recipe.policies import get_policy
from patchkit.recipe.verdict import build_evaluation

PATCH_ID = "blake3:" + "0" * 64


def evaluate_measurements(measurements, kind="concept", overrides=None, **options):
    documents = [measurement.to_json() for measurement in measurements]
    return build_evaluation(documents, kind, overrides or {}, **{"patch_id": PATCH_ID, **options})


def measure_proportion(name, count, item_count):
    score = estimate_proportion([index < count for index in range(item_count)])
    return Measurement(name, name, "efficacy" if "target_" in name else "stress", "supplied", None, None, score)


def evaluate_counts(kind="concept", overrides=None, **counts):
    """Evaluate `counts` of (count, item_count), or None to omit one. Other required measurements have no errors."""
    policy = get_policy(kind)
    defaults = {name: (100 * ("min" in policy.find_gate(name)[1].limits), 100) for name, *_ in policy.required}
    measurements = [measure_proportion(name, *pair) for name, pair in (defaults | counts).items() if pair]
    return evaluate_measurements(measurements, kind, overrides)


def get_measurements(outcome):
    return {measurement["name"]: measurement for measurement in outcome.evaluation["measurements"]}
