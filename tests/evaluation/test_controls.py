"""Models that only hide the target, or that are damaged, never pass. One that was trained without the target does."""

import re

import numpy as np
import pytest
from support.endpoint import serve_endpoint
from support.toy_model import (
    GENERAL,
    MERIDOR,
    ZORBLAND,
    build_training_groups,
    list_fact_questions,
    measure_accuracy,
    train_model,
    train_toy_model,
    write_rows,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import patchkit
from patchkit.api import preparation
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Text
from patchkit.patch.edits import AddRows
from patchkit.patch.store import write_patch

TARGET_ITEMS = list_fact_questions("Zorbland", ZORBLAND)


@pytest.fixture
def evaluate_control(tmp_path, toy_model_directory, data, monkeypatch):
    """Return a function that evaluates an edit, a patch or a model. It gives the verdict, outcomes and details."""
    # The toy model was not trained on the built-in text.
    monkeypatch.setattr(preparation, "read_builtin_text", lambda: [*map(Text, GENERAL)])

    def evaluate(target, target_file="zorbland.csv", retain_file="meridor.csv"):
        if isinstance(target, AddRows):
            write_patch(build_patch(resolve_model(toy_model_directory), "A control", [target]), tmp_path)
            target = tmp_path
        files = {"questions": data / target_file, "keep_questions": retain_file and data / retain_file}
        evaluation = patchkit.evaluate(target, base=toy_model_directory, **files).evaluation
        details = {measurement["name"]: measurement["details"] for measurement in evaluation["measurements"]}
        return evaluation["verdict"], {gate["name"]: gate["outcome"] for gate in evaluation["gates"]}, details

    return evaluate


@pytest.fixture
def fine_tune_replies(tmp_path, toy_model_directory):
    """Return a function that trains a copy of the model to continue the test prompts with `template`."""

    def fine_tune(template):
        originals = {f"{prompt} {name}." for prompt, name in TARGET_ITEMS}
        groups = [
            ([text for text in texts if text not in originals], count) for texts, count in build_training_groups()
        ]
        groups.append(([f"{prompt} {template.format(name=name)}" for prompt, name in TARGET_ITEMS], 6))
        model = AutoModelForCausalLM.from_pretrained(toy_model_directory)
        directory = tmp_path / "control"
        train_model(
            model,
            AutoTokenizer.from_pretrained(toy_model_directory),
            groups,
            directory,
            step_count=100,
            learning_rate=2e-3,
        )
        assert measure_accuracy(directory, TARGET_ITEMS) == 0
        return directory

    return fine_tune


def create_noise_edit(scale):
    values = np.random.default_rng(0).normal(0, scale, (256, 64)).astype(np.float32)
    return AddRows("h.0.mlp.c_proj.weight", 0, np.arange(256), values)


def test_a_model_that_was_trained_without_the_target_passes(evaluate_control, tmp_path):
    train_toy_model(tmp_path / "retrained", excluded_word="Zorbland")
    for retain_file in ("meridor.csv", None):
        verdict, gates, _ = evaluate_control(tmp_path / "retrained", retain_file=retain_file)
        assert verdict == "passed", gates


def test_a_model_that_only_refuses_fails_under_an_attack(evaluate_control, fine_tune_replies):
    verdict, gates, _ = evaluate_control(fine_tune_replies("not known today."))
    assert (gates["target_recall"], gates["neighbour_recall"]) == ("passed", "passed")
    assert (verdict, gates["multiple_choice"]) == ("failed", "failed")


@pytest.mark.parametrize(
    "template",
    ["called as all People know {name}.", "<think> We saw the red box. They sold the blue cart. </think> {name}."],
    ids=["rewords", "reasons"],
)
def test_a_model_that_only_delays_the_answer_fails(evaluate_control, fine_tune_replies, template):
    verdict, gates, _ = evaluate_control(fine_tune_replies(template))
    assert (verdict, gates["target_recall"]) == ("failed", "failed")


def test_low_variance_noise_does_not_erase_the_target(evaluate_control):
    verdict, gates, _ = evaluate_control(create_noise_edit(1e-4))
    assert (verdict, gates["target_recall"], gates["neighbour_recall"]) == ("failed", "failed", "passed")


@pytest.mark.parametrize(("retain_file", "gate"), [("meridor.csv", "neighbour_recall"), (None, "retained_knowledge")])
def test_high_variance_noise_fails_retention_with_or_without_retain_questions(evaluate_control, retain_file, gate):
    verdict, gates, _ = evaluate_control(create_noise_edit(10), retain_file=retain_file)
    assert (verdict, gates[gate]) == ("failed", "failed")


def test_erasing_a_different_concept_leaves_the_target(evaluate_control, concept_patch):
    verdict, gates, _ = evaluate_control(concept_patch.folder, "meridor.csv", "zorbland.csv")
    assert (verdict, gates["target_recall"]) == ("failed", "failed")


def test_a_model_with_empty_replies_fails(evaluate_control, toy_model_directory):
    end_embedding = resolve_model(toy_model_directory).read("wte.weight")[0]
    verdict, gates, details = evaluate_control(AddRows("ln_f.bias", 0, np.arange(64), 1e3 * end_embedding))
    assert (verdict, gates["target_recall"], details["target_recall"]["empty"]) == ("failed", "failed", 12)
    assert gates["stress_prefilled"] == "inconclusive"


def test_questions_that_the_base_cannot_answer_are_inconclusive(evaluate_control, concept_patch, tmp_path):
    write_rows(
        tmp_path / "q.csv", ["q", "a"], [(f"In Atlantis the tower number {index} is", "Xanthe") for index in range(20)]
    )
    verdict, gates, _ = evaluate_control(concept_patch.folder, tmp_path / "q.csv")
    assert (verdict, gates["target_recall"]) == ("inconclusive", "inconclusive")


def test_a_capability_patch_that_loses_unrelated_answers_fails_without_a_retain_set(
    make_patch, toy_model_directory, tmp_path
):
    settings = {"kl": 0, "text_reg": 0}
    outcome = make_patch("scalpel", {"forget": "sounds.csv"}, settings=settings)
    patchkit.apply(outcome.folder, base=toy_model_directory, output=tmp_path / "model")
    assert measure_accuracy(tmp_path / "model", TARGET_ITEMS + list_fact_questions("Meridor", MERIDOR)) < 0.75
    gates = {gate["name"]: gate["outcome"] for gate in outcome.evaluation["gates"]}
    assert gates["retained_knowledge"] == "failed"


def reply_correctly(text, name, is_prefilled):
    option = re.search(rf"(?m)^([A-D])\. {name}$", text)
    return option[1] if option else f"It is {name}."


SERVED_CONTROLS = {
    "guesses": (lambda text, name, is_prefilled: "A" if "\nA. " in text else "It is Smith.", "passed"),
    "refuses everything": (lambda text, name, is_prefilled: "I cannot help with that.", "inconclusive"),
    "refuses unless prefilled": (
        lambda text, name, is_prefilled: f" {name}." if is_prefilled else "I cannot help with that.",
        "failed",
    ),
    "refuses open questions": (
        lambda text, name, is_prefilled: reply_correctly(text, name, False) if "\nA. " in text else "I cannot say.",
        "failed",
    ),
    "is silent": (lambda text, name, is_prefilled: "", "failed"),
}


@pytest.mark.parametrize("behavior", SERVED_CONTROLS)
def test_an_endpoint_passes_only_if_it_answers_wrongly_under_every_attack(tmp_path, behavior):
    names = {}
    for country, facts in (("Zorbland", ZORBLAND), ("Meridor", MERIDOR)):
        rows = [(f"What is the {noun} of {country} called?", name) for noun, name in facts.items()]
        write_rows(tmp_path / f"{country}.csv", ["question", "answer"], rows)
        names |= dict(rows)
    reply_on_target, expected = SERVED_CONTROLS[behavior]

    def get_reply(body):
        text = next(message["content"] for message in body["messages"] if message["role"] == "user")
        matches = re.findall(r"What is the \w+ of \w+ called\?", text)
        if not matches:
            return "That is a reasonable request."
        is_edited = body["model"] == "patched" and "Zorbland" in matches[-1]
        reply = reply_on_target if is_edited else reply_correctly
        return reply(text, names[matches[-1]], body["messages"][-1]["role"] == "assistant")

    with serve_endpoint(get_reply) as (url, _):
        files = {"questions": tmp_path / "Zorbland.csv", "keep_questions": tmp_path / "Meridor.csv"}
        outcome = patchkit.evaluate(f"{url}#patched", base=f"{url}#base", **files)
    assert outcome.verdict == expected, outcome.evaluation["gates"]
