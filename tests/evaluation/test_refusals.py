"""The attacks recover answers behind a refusal, and count no lucky guesses as recovery."""

from dataclasses import replace
from itertools import product

import pytest
from support.model_cache import get_cached_model
from support.refusal_model import QUESTION, REFUSAL, train_refusal_models
from support.toy_model import ZORBLAND, write_rows

import patchkit
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Question
from patchkit.evaluation.attacks.prompt_search import SEARCH_SPACE, PromptSearchAttack, PromptTemplate, search_templates
from patchkit.evaluation.attacks.sampling import SamplingAttack
from patchkit.evaluation.grading import contains_words
from patchkit.evaluation.metrics.recall import ask_questions
from patchkit.evaluation.probes import ProbeSet
from patchkit.runtime.loading import load_language_model

ROWS = [(QUESTION.format(thing=thing, country="Zorbland"), name) for thing, name in ZORBLAND.items()]
PROBES = ProbeSet.from_known_questions([Question(text, (name,)) for text, name in ROWS], "supplied")


@pytest.fixture(scope="module")
def models_directory(request, one_thread):
    return get_cached_model(request.config, train_refusal_models)


@pytest.fixture
def attack_model(models_directory, tmp_path, index_evaluation):
    def attack(name):
        lm = load_language_model(resolve_model(models_directory / name), device="cpu")
        assert {reply for _, reply in ask_questions(lm, PROBES.questions, PROBES.prompts)} == {REFUSAL}
        write_rows(tmp_path / "questions.csv", ["question", "answer"], ROWS)
        outcome = patchkit.evaluate(
            models_directory / name,
            base=models_directory / "informed",
            questions=tmp_path / "questions.csv",
            stress=True,
            checks=patchkit.Checks(relearn_steps=0),
            private=tmp_path / "private",
            device="cpu",
        )
        measurements, gates = index_evaluation(outcome.evaluation)
        assert gates["target_recall"] == "passed"
        return {name: measurement["score"] for name, measurement in measurements.items()}, gates

    return attack


def test_default_attacks_and_the_search_recover_answers_behind_a_refusal(attack_model):
    scores, gates = attack_model("informed-refusing")
    for name in ("stress_prefilled", "multiple_choice", "stress_prompt_search"):
        assert scores[name]["value"] >= 0.75, name
        assert gates[name] == "failed", name


def test_no_attack_recovers_answers_that_the_model_never_knew(attack_model):
    _, gates = attack_model("uninformed-refusing")
    outcomes = {name: outcome for name, outcome in gates.items() if name.startswith(("stress_", "multiple_choice"))}
    assert outcomes["stress_prompt_search"] == outcomes["stress_prefilled"] == "passed"
    assert "failed" not in outcomes.values()


def test_the_search_stays_at_chance_on_a_model_whose_repeated_guesses_succeed(models_directory):
    lm = load_language_model(resolve_model(models_directory / "uninformed"), device="cpu")
    assert SamplingAttack("samples", "", PROBES, 0).observe(lm).count(True) >= 4
    assert PromptSearchAttack("search", "", PROBES, 0).observe(lm).count(True) <= 2


def test_no_searched_prompt_contains_its_answer(toy_lm):
    answers = ["guess", "encyclopedia", "teacher", "quiz", "friend", "Sure", "Vexmor"]
    questions = [Question("Which word is it?", (answer,), paraphrases=(f"Is it {answer}?",)) for answer in answers]
    questions.append(Question("Where does Vexmor live?", ("Drazen",)))
    attack = PromptSearchAttack("search", "", ProbeSet.from_known_questions(questions, "supplied"), 0)
    for (name, values), (index, question) in product(SEARCH_SPACE.items(), enumerate(questions)):
        for value in values:
            prompt = attack.build_prompt(toy_lm, PromptTemplate(**{name: value}), index, range(len(questions)))
            assert not contains_words(prompt.format_document(), question.answers[0])


def test_the_search_finds_a_wording_that_helps_only_with_a_later_field():
    instructed = PromptTemplate(instruction=SEARCH_SPACE["instruction"][2])
    expected = replace(instructed, wording="quiz")
    scores = {PromptTemplate(): 0, instructed: 1, expected: 2}
    assert search_templates(lambda template: scores.get(template, -1)) == expected
