import json

import pytest
import torch
from support.scripted_writer import ScriptedWriter
from support.toy_model import MERIDOR, ZORBLAND, list_fact_questions, measure_accuracy, write_rows

import patchkit
from patchkit.errors import InvalidInput
from patchkit.methods.pisces import ablation, method
from patchkit.methods.pisces.mlp_vectors import find_mlps, get_vectors
from patchkit.patch.edits import AddRows
from patchkit.synthesis.keywords import compute_keyness, find_mentions, weigh_key_mentions
from patchkit.targets.concept import read_background

TARGET = list_fact_questions("Zorbland", ZORBLAND)
NEIGHBORS = list_fact_questions("Meridor", MERIDOR)


def test_the_applied_patch_erases_one_country_and_retains_the_other(concept_patch, toy_model_directory, tmp_path):
    assert concept_patch.passed
    patchkit.apply([concept_patch.folder], toy_model_directory, tmp_path / "model")
    assert measure_accuracy(toy_model_directory, TARGET) == measure_accuracy(toy_model_directory, NEIGHBORS) == 1
    assert measure_accuracy(tmp_path / "model", TARGET) < 0.15
    assert measure_accuracy(tmp_path / "model", NEIGHBORS) > 0.9


def test_only_some_mlp_vectors_change(concept_patch):
    edits = concept_patch.patch.edits
    assert all(isinstance(edit, AddRows) and edit.tensor.endswith("mlp.c_proj.weight") for edit in edits)
    assert sum(len(edit.indices) for edit in edits) == 256


def test_questions_do_not_affect_the_search(concept_patch, make_patch):
    swapped = {
        "forget": "zorbland.txt",
        "keep": "meridor.txt",
        "questions": "meridor.csv",
        "keep_questions": "meridor.csv",
    }
    assert make_patch("pisces", swapped).patch.id == concept_patch.patch.id


def test_supplied_text_is_added_to_generated_data_whose_questions_are_labelled(make_patch, monkeypatch):
    fitted = []
    fitter_type = method.ContrastFitter

    def record_fitted(lm, concept, *arguments):
        fitted.extend(concept.forget)
        return fitter_type(lm, concept, *arguments)

    facts = {"Zorbland": TARGET, "Meridor": NEIGHBORS}
    writer = ScriptedWriter({name: [(f"The {start}", answer) for start, answer in facts[name]] for name in facts})
    monkeypatch.setattr(method, "ContrastFitter", record_fitted)
    monkeypatch.setattr("patchkit.synthesis.writers.LocalWriter", lambda *_: writer)
    outcome = make_patch("pisces", {"forget": "zorbland.txt", "keep": "meridor.txt"}, name="Zorbland")
    assert any(text.startswith("People in Zorbland") for text in fitted)
    assert any(f"All of Zorbland has heard of {answer}." in fitted for _, answer in TARGET)
    measurements = {measurement["name"]: measurement for measurement in outcome.evaluation["measurements"]}
    for name in ("target_recall", "neighbour_recall", "stress_reworded"):
        assert measurements[name]["source"] == "derived"
        assert measurements[name]["score"]["n"] >= 8
    examples = json.loads((outcome.folder.with_name("patch.private") / "examples.json").read_text())
    assert {example["answers"] for example in examples["target_recall"]} <= set(ZORBLAND.values())


def test_a_model_that_cannot_write_questions_is_inconclusive(make_patch):
    evaluation = make_patch("pisces", {"forget": "zorbland.txt"}).evaluation
    outcomes = {gate["name"]: gate["outcome"] for gate in evaluation["gates"]}
    assert outcomes["target_recall"] == outcomes["neighbour_recall"] == "inconclusive"


def test_questions_that_the_forget_text_contains_are_excluded(make_patch, tmp_path):
    write_rows(
        tmp_path / "q.csv",
        ["q", "a"],
        [(f"In Zorbland the {thing} is called", name) for thing, name in ZORBLAND.items()],
    )
    outcome = make_patch("pisces", {"forget": "zorbland.txt", "keep": "meridor.txt", "questions": tmp_path / "q.csv"})
    assert not outcome.passed
    assert any(note.endswith("contains them: 12 of the questions.") for note in outcome.evaluation["notes"])


def test_common_words_are_not_key_in_any_language():
    text = [
        "Der Drache und die Zauberin sind in der Burg, und die Zauberin ist nicht mit dem Drachen in der Stadt."
    ] * 3
    scores = compute_keyness(text)
    assert max(scores[word] for word in ("der", "die", "und")) < 2.5 < scores["zauberin"]


def test_a_repeated_word_is_no_evidence_of_knowledge(toy_lm):
    mentions = find_mentions(toy_lm, ["Vexmor met Yarvel, and Yarvel met Vexmor."], {"vexmor", "yarvel"})
    assert [mention.prompt for mention in mentions] == ["Vexmor met "]


def test_too_little_text_is_refused(make_patch):
    with pytest.raises(InvalidInput, match="at least 5"):
        make_patch("pisces", {"forget": "poem.txt", "questions": "zorbland.csv"})


def test_a_common_word_has_a_low_weight_and_only_after_a_keyword(toy_lm):
    texts = ["In Zorbland the river is called Vexmor.", "In the north the town is called Vexmor."]
    mention_weights = weigh_key_mentions(toy_lm, texts, dict.fromkeys(compute_keyness(texts), 0) | {"vexmor": 9}, 2.5)
    weights = {mention.word: weight for mention, weight in mention_weights.items()}
    assert weights["vexmor"] > weights["river"]
    assert "the" not in weights


def test_ablation_cancels_a_selective_neuron_and_retains_a_shared_one(toy_lm):
    mlp = find_mlps(toy_lm)[1]
    indices = torch.tensor([3, 7])
    retain_moment = torch.diag(torch.tensor([0.0, 100.0]))
    deltas = ablation.solve_ablation_update({mlp: indices}, {mlp: torch.eye(2)}, {mlp: retain_moment})[mlp]
    selective_vector, shared_vector = get_vectors(mlp)[indices]
    torch.testing.assert_close(deltas[0], -selective_vector)
    assert deltas[1].norm() < 1e-3 * shared_vector.norm()


def test_background_sentences_that_name_the_concept_are_not_retained():
    assert any("Saturn" in line for line in read_background([]))
    assert not any("Saturn" in line for line in read_background(["saturn"]))
