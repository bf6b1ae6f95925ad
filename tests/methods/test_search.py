import json
from dataclasses import replace

import pytest
from support.toy_model import GENERAL, MERIDOR, ZORBLAND, list_fact_questions

from patchkit.methods import search
from patchkit.methods.pisces.objective import SuppressionObjective
from patchkit.methods.search import Trial, TrialScorer, search_trials
from patchkit.runtime.tokens import encode_passages, encode_prompt_answer
from patchkit.targets.concept import ConceptValidation

FACTORS = (0.001, 0.01, 0.1, 0.3, 1, 30, 100, 300, 1000, 3000, 10000)


@pytest.fixture
def validation(toy_lm):
    countries = list_fact_questions("Zorbland", ZORBLAND), list_fact_questions("Meridor", MERIDOR)
    target, neighbors = ([encode_prompt_answer(toy_lm, *item) for item in items] for items in countries)
    return ConceptValidation(target, neighbors, encode_passages(toy_lm, GENERAL[:10]))


def build_scaled_trial(edits, factor):
    return Trial({"factor": factor}, [replace(edit, values=edit.values * factor) for edit in edits])


def test_the_search_finds_the_best_trial_without_scoring_all(concept_patch, toy_lm, validation, tmp_path):
    sweep = [build_scaled_trial(concept_patch.patch.edits, factor) for factor in FACTORS]
    scorer = TrialScorer(toy_lm, validation, tmp_path / "all.json")
    best_trial = max(sweep, key=lambda trial: scorer.score_trial(trial, use_all_passages=True)["score"])
    result = search_trials(toy_lm, [sweep], validation, tmp_path / "progress")
    assert result.edits == best_trial.edits
    assert best_trial.settings == {"factor": 1}
    assert len(json.loads(result.reports["search.json"])) < len(sweep) / 2


def test_an_interrupted_search_repeats_no_training_and_no_trial(make_patch, tmp_path, monkeypatch, interrupt_training):
    files = {"forget": "zorbland.txt", "keep": "meridor.txt"}
    files |= {"questions": "zorbland.csv", "keep_questions": "meridor.csv"}
    settings = {"contrast": {"penalties": [100, 25, 5], "steps": 8}}
    expected_id = make_patch("pisces", files, settings=settings).patch.id
    apply_edits = search.apply_edits_temporarily
    applied_trials = []

    def record_trial(*arguments):
        applied_trials.append(arguments)
        return apply_edits(*arguments)

    monkeypatch.setattr(search, "apply_edits_temporarily", record_trial)
    # Step 17 is the first of the third stage.
    started_steps = interrupt_training(SuppressionObjective, 17)
    with pytest.raises(KeyboardInterrupt):
        make_patch("pisces", files, settings=settings, output=tmp_path / "patch")
    assert applied_trials
    assert make_patch("pisces", files, settings=settings, output=tmp_path / "patch").patch.id == expected_id
    history = json.loads((tmp_path / "patch.private" / "search.json").read_text())
    assert started_steps == [*range(1, 18), *range(17, 25)]
    assert len(applied_trials) == sum(1 + entry["whole"] for entry in history)


def test_the_search_reverses_direction_after_a_plateau(toy_lm, validation, tmp_path, monkeypatch):
    scores = [0.001, 0.002, 0.004, 0.3, 0.8]

    def score_trial(self, trial, *, use_all_passages):
        return {"efficacy": 0.9, "specificity": 1, "coherence": 0.1, "score": scores[trial.settings["index"]]}

    monkeypatch.setattr(TrialScorer, "score_trial", score_trial)
    sweep = [Trial({"index": index}, []) for index in range(len(scores))]
    assert "chose index 4" in search_trials(toy_lm, [sweep], validation, tmp_path / "progress").summary
