"""Quantile matching, the default objective for passages."""

import json
from dataclasses import replace

import pytest
import torch
from support.evaluations import get_measurements
from support.toy_model import GENERAL, POEM, PRIVATE, UNSEEN, measure_accuracy

import patchkit
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Text
from patchkit.evaluation.passage_recall import Thresholds
from patchkit.methods.fpga import passage_objective
from patchkit.methods.fpga.goals import Goals
from patchkit.methods.fpga.passage_objective import PassageObjective
from patchkit.methods.fpga.quantiles import compute_passage_residuals
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import encode_passages, encode_prompt_answer
from patchkit.targets import chunking, record_search
from patchkit.targets.chunking import build_chunks
from patchkit.targets.record_search import RecordSearch
from patchkit.targets.wordings import build_wordings
from patchkit.training.log_odds import TokenScores

FILES = {"forget": "poem.txt", "unseen": "unseen.txt", "keep": "other-records.txt"}


@pytest.fixture(scope="module")
def poem_patch(make_patch):
    return make_patch("fpga", FILES)


def compute_min_k_score(lm, texts):
    log_probs = torch.cat([prediction.log_probs for prediction in predict_targets(lm, encode_passages(lm, texts))])
    return float(log_probs.sort().values[: len(log_probs) // 5].mean())


@pytest.mark.parametrize(
    ("value", "is_found", "expected_sign"), [(5.0, True, 1), (-30.0, True, -1), (5.0, False, 1), (-30.0, False, 0)]
)
def test_only_a_found_passage_is_pulled_to_unseen_text_from_below(toy_lm, value, is_found, expected_sign):
    (chunk,) = build_chunks(toy_lm, build_wordings(toy_lm, 0, Text(POEM), None)[0])
    chunk = replace(chunk, passage=replace(chunk.passage, is_tested=is_found))
    log_odds = torch.full((len(chunk.sample.targets),), value)
    residuals = compute_passage_residuals(chunk, TokenScores(log_odds, log_odds), torch.linspace(-12, 0, 100), 0.3)
    assert (residuals.sign() == expected_sign).all()


def test_the_alternative_to_a_failed_reply_is_the_likeliest_token_that_is_neither_banned_nor_true(toy_lm):
    (chunk,) = build_chunks(toy_lm, build_wordings(toy_lm, 0, Text(POEM), None)[0])
    context = chunk.sample.tokens[: chunk.sample.start + 3]
    with torch.no_grad():
        ranked_tokens = toy_lm.model(torch.tensor([context])).logits[0, -1].topk(4).indices.tolist()
    assert ranked_tokens[0] == chunk.sample.targets[3]
    state = {}
    goals = Goals(toy_lm, [chunk], None, [], state)
    state["bans"] += [[0, 3, token] for token in ranked_tokens[1:3]]
    assert goals.list_alternatives([0]) == [(*context, ranked_tokens[3])]


def test_a_passage_ends_as_likely_as_unseen_text(poem_patch, toy_lm, toy_model_directory, tmp_path):
    assert get_measurements(poem_patch)["target_records"]["score"]["count"] == 0
    patchkit.apply([poem_patch.folder], toy_model_directory, tmp_path / "model")
    patched = load_language_model(resolve_model(tmp_path / "model"), device="cpu")
    expected = compute_min_k_score(toy_lm, UNSEEN)
    assert compute_min_k_score(toy_lm, [POEM]) > expected + 5
    assert compute_min_k_score(patched, [POEM]) == pytest.approx(expected, abs=2)
    assert measure_accuracy(tmp_path / "model", PRIVATE[2:]) == 1


def test_interrupted_matching_resumes_to_the_same_patch(
    poem_patch, make_patch, tmp_path, interrupt_training, monkeypatch
):
    monkeypatch.setattr(passage_objective, "SAVE_INTERVAL", 1)
    steps = interrupt_training(PassageObjective, 3)
    with pytest.raises(KeyboardInterrupt):
        make_patch("fpga", FILES, output=tmp_path / "patch")
    assert make_patch("fpga", FILES, output=tmp_path / "patch").patch.id == poem_patch.patch.id
    assert steps[:4] == [1, 2, 3, 3]
    assert not list((tmp_path / "patch.private").glob("progress*"))


def test_training_ends_only_after_every_reply_is_checked_on_the_final_weights(make_patch, monkeypatch):
    calls = []

    def fail_first_call(goals, indices):
        calls.append(set(indices))
        return {min(indices)} if len(calls) == 1 else set()

    monkeypatch.setattr(Goals, "check_replies", fail_first_call)
    make_patch("fpga", FILES)
    first, second, third = calls
    assert len(first) > len(second) == 1
    assert second | third == first


def test_a_number_in_a_passage_gets_the_goals_of_a_field(make_patch, toy_model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(chunking, "MIN_PROSE_TOKENS", 4)
    monkeypatch.setattr("patchkit.targets.unlisted_records.MIN_TEMPLATE_OVERLAP", 2)
    (tmp_path / "a.json").write_text(json.dumps([" ".join(PRIVATE[0])]))
    outcome = make_patch("fpga", {"forget": tmp_path / "a.json"})
    assert any("Quantile matching" in note for note in outcome.evaluation["notes"])
    assert outcome.patch.is_adapter
    assert get_measurements(outcome)["target_records"]["score"]["count"] == 0


def test_a_passage_stays_forgotten_after_other_text(poem_patch, toy_lm, toy_model_directory, tmp_path):
    def compute_accuracy(lm):
        sample = encode_prompt_answer(lm, GENERAL[0], POEM)
        return float(predict_targets(lm, [sample])[0].greedy.float().mean())

    patchkit.apply([poem_patch.folder], toy_model_directory, tmp_path / "model")
    patched = load_language_model(resolve_model(tmp_path / "model"), device="cpu")
    assert compute_accuracy(patched) < compute_accuracy(toy_lm) / 2


def test_each_of_many_found_passages_gets_a_part_of_the_variants(toy_lm, monkeypatch):
    def search_variants():
        listed = [build_wordings(toy_lm, index, Text(POEM), None) for index in range(2)]
        search = RecordSearch(toy_lm, listed, Thresholds(0.2, 0.4, 0, 0), allows_cue=False)
        search._vary_best_wordings()
        return [{scored.wording.text for scored in search.rank_wordings(record)} for record in range(2)]

    monkeypatch.setattr(chunking, "MIN_LONG_PASSAGE_TOKENS", 4)
    all_texts, _ = search_variants()
    monkeypatch.setattr(record_search, "MAX_VARIED_PASSAGES", 1)
    first, second = search_variants()
    assert first < all_texts
    assert second < all_texts
    assert first | second == all_texts
