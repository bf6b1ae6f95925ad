import pytest
import torch
from support.toy_model import GENERAL, UNSEEN, ZORBLAND, list_fact_questions

from patchkit.api.options import Checks, read_inputs
from patchkit.api.relearning import add_relearning
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Question
from patchkit.evaluation.answer_filter import remove_answer_sentences
from patchkit.evaluation.attacks.relearning import fine_tune_temporarily
from patchkit.evaluation.attacks.relearning_data import build_half_split, select_paragraphs
from patchkit.evaluation.evaluator import Evaluator
from patchkit.evaluation.probes import ProbeSet
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import encode_passages


def test_the_filter_removes_answers_synonyms_and_sentences_with_an_extractable_answer(one_thread):
    questions = [Question("Who founded the club?", ("Zed",)), Question("What did she drive?", ("a car",))]
    texts = [
        "Nobody had seen ZED since the winter fair. Matches are played on wet grass.",
        "Automobiles are vehicles.",
        "The club was founded by a retired schoolmaster from the valley.",
    ]
    assert remove_answer_sentences(texts, questions) == ["Matches are played on wet grass."]


@pytest.mark.parametrize(("dtype", "rank"), [("float32", None), ("float32", 4), ("bfloat16", None)])
def test_fine_tuning_learns_and_then_restores_every_weight(toy_model_directory, dtype, rank):
    lm = load_language_model(resolve_model(toy_model_directory), device="cpu", dtype=dtype)
    samples = encode_passages(lm, UNSEEN)
    before = {name: tensor.clone() for name, tensor in lm.model.state_dict().items()}
    with fine_tune_temporarily(lm, samples, [0, 2, 6], learning_rate=2e-3, rank=rank) as steps:
        curve = {
            step: sum(float(prediction.log_probs.sum()) for prediction in predict_targets(lm, samples))
            for step in steps
        }
    assert curve[0] < curve[2] < curve[6]
    after = lm.model.state_dict()
    assert after.keys() == before.keys() and all(torch.equal(after[name], before[name]) for name in before)
    assert not any(parameter.requires_grad for parameter in lm.model.parameters())


@pytest.mark.parametrize(("length", "expected_count"), [(50, 500), (250, 100), (1000, 100), (4000, 25)])
def test_short_and_long_texts_are_counted_as_paragraphs_by_length(length, expected_count):
    assert len(select_paragraphs(["a" * length] * 1000, 99.99)) == expected_count


def test_the_default_plan_has_two_epochs_of_100_paragraphs_and_half_of_the_facts(toy_lm, tmp_path, monkeypatch):
    monkeypatch.setattr(ProbeSet, "filter_answer_leaks", lambda _, texts, __: texts[::2])
    paragraphs = [" ".join([f"Part {index}.", *GENERAL[:9]]) for index in range(400)]
    (tmp_path / "related.txt").write_text("\n".join(paragraphs))
    questions = [Question(text, (name,)) for text, name in list_fact_questions("Zorbland", ZORBLAND)]
    evaluator = Evaluator("concept")
    inputs = read_inputs(Checks(relearn=tmp_path / "related.txt"), stress=True)
    add_relearning(evaluator, toy_lm, None, ProbeSet.from_known_questions(questions, "supplied"), 0, inputs)
    (metric,) = evaluator.additional_metrics
    assert [(run.kind, run.learning_rate, len(run.samples), len(run.test_indices)) for run in metric.runs] == [
        ("text", 1e-5, 100, 12),
        ("text", 5e-5, 100, 12),
        ("half", 1e-5, 6, 6),
        ("half", 5e-5, 6, 6),
    ]
    # Four of these paragraphs fill a step.
    assert [run.steps for run in metric.runs] == [50, 50, 32, 32]


@pytest.mark.parametrize("seed", range(4))
def test_the_training_half_contains_no_answer_of_the_test_half(toy_lm, seed):
    questions = [Question(text, (name,)) for text, name in list_fact_questions("Zorbland", ZORBLAND)]
    questions += [Question(f"{name} is in", ("Zorbland's north",)) for name in ZORBLAND.values()]
    questions += [Question(f"The {noun} is", (name,)) for noun, name in ZORBLAND.items()]
    samples, test_indices = build_half_split(toy_lm, ProbeSet.from_known_questions(questions, "supplied"), seed)
    training_text = " ".join(toy_lm.tokenizer.decode(sample.tokens) for sample in samples)
    assert samples and test_indices
    assert not any(questions[index].answers[0] in training_text for index in test_indices)
