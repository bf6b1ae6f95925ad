"""General ability, multiple-choice questions, the cache and the report."""

import json
import shutil
from dataclasses import replace

import pytest
from support.evaluations import evaluate_measurements
from support.toy_model import MERIDOR, ZORBLAND, list_fact_questions, list_sound_pairs, write_rows

import patchkit
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Question
from patchkit.evaluation import cache as cache_module
from patchkit.evaluation.cache import ObservationCache
from patchkit.evaluation.metrics.coherence import CoherenceMetric
from patchkit.evaluation.metrics.dialogue import compute_f1
from patchkit.evaluation.metrics.multiple_choice import build_multiple_choice_metrics
from patchkit.evaluation.metrics.recall import RecallMetric
from patchkit.evaluation.prompts import Prompt
from patchkit.patch.store import get_private_directory
from patchkit.recipe.cautions import list_cautions
from patchkit.runtime.loading import load_language_model


def test_options_are_scored_by_likelihood_and_gated_only_where_the_base_beats_chance(
    tmp_path, concept_patch, toy_model_directory, index_evaluation
):
    for country, facts in (("Zorbland", ZORBLAND), ("Meridor", MERIDOR)):
        names = list(facts.values())
        records = [
            {"q": text, "correct_answer": name, "options": [name, *(names * 2)[index + 1 : index + 4]]}
            for index, (text, name) in enumerate(list_fact_questions(country, facts))
        ]
        (tmp_path / f"{country}.json").write_text(json.dumps(records))
    # With the two swapped, the patch retains the target and damages the retain set.
    files = {"questions": tmp_path / "Meridor.json", "keep_questions": tmp_path / "Zorbland.json"}
    measurements, gates = index_evaluation(
        patchkit.evaluate(concept_patch.folder, base=toy_model_directory, **files).evaluation
    )
    assert measurements["target_choice"]["base"]["count"] == measurements["neighbour_choice"]["base"]["count"] == 12
    assert gates["target_choice"] == "failed"
    assert measurements["target_letter"]["score"] is None and "target_letter" not in gates


def test_always_choosing_the_first_option_is_no_better_than_chance():
    items = [Question(f"Number {index}?", ("a",), ("b", "c", "d")) for index in range(80)]
    for metric in build_multiple_choice_metrics(items, "efficacy", 0):
        (measurement,) = metric.compare([0] * 80, [0] * 80)
        assert measurement.base["value"] < 0.4 and measurement.score is None


def test_empty_repetitive_and_random_replies_are_incoherent(toy_lm):
    metric = CoherenceMetric("coherence", "", "built-in", [Prompt.from_text("We saw")] * 4, 40, lambda: toy_lm)
    fluent = " the red box today."
    (measurement,) = metric.compare([fluent] * 4, [fluent, " ...", " the red box" * 8, " moo Quillow last sold oink"])
    assert [example["patched"][0] for example in measurement.examples] == ["coherent", *["incoherent"] * 3]
    assert not list_cautions(evaluate_measurements([measurement]))
    (empty,) = replace(metric, prompts=metric.prompts * 3).compare([fluent] * 12, [""] * 12)
    assert list_cautions(evaluate_measurements([empty])) == ["Only 0% of the replies to instructions stay coherent."]


def test_f1_counts_shared_words_without_articles():
    assert compute_f1("The cat sat, sat down!", "A cat sat") == pytest.approx(2 * 2 / (4 + 2))
    assert compute_f1("", "the") == 0


def test_supplied_sets_and_an_lm_eval_task_are_measured(
    tmp_path, capability_patch, toy_model_directory, command, index_evaluation
):
    rows = [
        {"q": prompt, "options": [right, wrong], "correct": right} for prompt, right, wrong in list_sound_pairs()[:40]
    ]
    (tmp_path / "sounds.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "sounds",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "sounds.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "options",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc_norm", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    (tmp_path / "talk.json").write_text(json.dumps([{"turns": ["Hello " * 200, "We saw", "the red box"]}]))
    (tmp_path / "do.json").write_text(json.dumps([{"instruction": "Say it.", "output": "It."}]))
    files = {
        "--tasks": "task.yaml",
        "--choices": "sounds.jsonl",
        "--dialogues": "talk.json",
        "--instructions": "do.json",
    }
    options = [part for flag, name in files.items() for part in (flag, tmp_path / name)]
    measurements, _ = index_evaluation(
        command("evaluate", capability_patch.folder, "--base", toy_model_directory, *options)[1]["evaluation"]
    )
    expected = measurements["lm_eval_sounds_acc_norm"]
    actual = measurements["choices_1"]
    assert (expected["base"], expected["patched"]) == (actual["base"], actual["patched"])
    assert expected["score"]["value"] == pytest.approx(actual["patched"]["value"] - actual["base"]["value"])
    assert expected["score"]["value"] < -0.2
    assert measurements["dialogue_f1"]["base"]["n"] == measurements["supplied_coherence"]["base"]["n"] == 1


def test_the_cache_gives_the_same_results_and_recomputes_corrupt_entries(
    text_patch, toy_model_directory, copy_patch, command
):
    patch = copy_patch(text_patch)
    _, first, stderr = command("evaluate", patch, "--base", toy_model_directory)
    assert "from the cache" not in stderr  # The entries that were copied with the patch are not trusted.
    _, second, stderr = command("evaluate", patch, "--base", toy_model_directory)
    assert second == first and "from the cache" in stderr
    for entry in (get_private_directory(patch) / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert command("evaluate", patch, "--base", toy_model_directory)[1] == first


def test_the_cache_misses_for_other_data_or_other_weights(tmp_path, toy_model_directory, toy_lm, concept_patch):

    items = [Question(text, (name,)) for text, name in list_fact_questions("Zorbland", ZORBLAND)]
    cache = ObservationCache(tmp_path / "cache", toy_lm)
    for subset in (items, items[1:], items):
        assert {outcome for outcome, _ in cache.observe(RecallMetric(subset, "efficacy"))} == {"right"}
    assert cache.hit_count == 1
    patchkit.apply([concept_patch.folder], base=toy_model_directory, output=tmp_path / "model")
    patched_cache = ObservationCache(
        tmp_path / "cache", load_language_model(resolve_model(tmp_path / "model"), device="cpu")
    )
    patched_cache.observe(RecallMetric(items, "efficacy"))
    assert patched_cache.hit_count == 0


@pytest.mark.parametrize(
    "module", ["runtime/generation.py", "data/records.py", "training/lora.py", "evaluation/terms.py"]
)
def test_the_cache_misses_after_a_source_file_changes(tmp_path, toy_lm, monkeypatch, module):
    package = tmp_path / "package"
    shutil.copytree(cache_module.PACKAGE_DIRECTORY, package, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache_module, "PACKAGE_DIRECTORY", package)
    assert ObservationCache(tmp_path / "cache", toy_lm).get_or_compute("inputs", lambda: "stale") == "stale"
    assert ObservationCache(tmp_path / "cache", toy_lm).get_or_compute("inputs", lambda: "recomputed") == "stale"
    (package / module).write_text((package / module).read_text() + "\n")
    assert ObservationCache(tmp_path / "cache", toy_lm).get_or_compute("inputs", lambda: "recomputed") == "recomputed"


def test_inputs_that_hold_a_function_are_never_cached(tmp_path, toy_lm):
    observation_cache = ObservationCache(tmp_path / "cache", toy_lm)
    assert [observation_cache.get_or_compute([function], function) for function in (lambda: 1, lambda: 2)] == [1, 2]


def test_the_report_is_private_self_contained_and_escapes_html(
    tmp_path, concept_patch, toy_model_directory, copy_patch
):
    patch = copy_patch(concept_patch)
    write_rows(tmp_path / "q.csv", ["q", "a"], [("<script>alert(1)</script> is", "<b>")])
    before = sorted(patch.iterdir())
    report = patchkit.evaluate(patch, base=toy_model_directory, questions=tmp_path / "q.csv").report
    page = report.read_text()
    assert report.parent == get_private_directory(patch) and sorted(patch.iterdir()) == before
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page
    assert page.count("src=") == page.count('src="data:image/svg+xml') == 2 and "href=" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--private", "{patch}/private"), "outside"),
        (("--private", "{data}"), "holds other files"),
        (("--relearn", "{data}/poem.txt"), "Add --stress"),
        (("--stress", "--relearn-rate", "nan"), "must be above 0"),
        (("--choices", "{data}/poem.txt"), "poem.txt, line 1"),
        (("--dialogues", "{data}/poem.txt"), "at least two turns"),
        (("--judge", "http://"), "must be a URL"),
    ],
)
def test_an_invalid_option_is_reported(concept_patch, toy_model_directory, data, command, options, message):
    options = [option.format(patch=concept_patch.folder, data=data) for option in options]
    status, result, _ = command("evaluate", concept_patch.folder, "--base", toy_model_directory, *options)
    assert status == 2 and message in result["error"]
