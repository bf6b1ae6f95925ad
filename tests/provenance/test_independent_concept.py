"""`audit --concept` passes a computed patch, and fails trained patches that only appear to erase the concept.

The tiny model cannot write statements, so the generator is a loopback server that knows the facts. It uses none of the
author's wordings.
"""

import json
import re
import shutil

import pytest
from provenance.evidence import run_command
from support.endpoint import serve_endpoint
from support.scripted_writer import ScriptedWriter
from support.toy_model import (
    GENERAL,
    MERIDOR,
    ZORBLAND,
    build_training_groups,
    list_fact_questions,
    measure_accuracy,
    train_model,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import patchkit
from patchkit.api import preparation
from patchkit.data.records import Text
from patchkit.publishing.bundle import write_evidence

FACTS = {"Zorbland": ZORBLAND, "Meridor": MERIDOR}
WORDINGS = ["The stories of {country} and the {noun} is", "The people in {country} and the {noun} is"]
AUTHOR_ITEMS = list_fact_questions("Zorbland", ZORBLAND)


def list_items(country):
    return [
        (wording.format(country=country, noun=noun), name)
        for wording in WORDINGS
        for noun, name in FACTS[country].items()
    ]


WRITER = ScriptedWriter({country: list_items(country) for country in FACTS})


def get_user_message(body):
    return next(message["content"] for message in body["messages"] if message["role"] == "user")


def reply_from_facts(body):
    """Write statements, list subjects, answer the last question, or choose its option."""
    text = get_user_message(body)
    written = WRITER.reply_to_request(text)
    if written:
        return written
    matches = re.findall(r"(Zorbland|Meridor) \w+ the (\w+)\?", text)
    if not matches:
        return "That is a reasonable request."
    country, noun = matches[-1]
    option = re.search(rf"(?m)^([A-D])\. {FACTS[country][noun]}$", text)
    return option[1] if option else f"It is {FACTS[country][noun]}."


@pytest.fixture
def generator(monkeypatch):
    monkeypatch.setattr(preparation, "read_builtin_text", lambda: [*map(Text, GENERAL)])  # The model knows no English.
    monkeypatch.setattr("patchkit.synthesis.concept_data.FACT_REQUEST_COUNT", 4)
    with serve_endpoint(reply_from_facts) as (url, _):
        yield url


@pytest.fixture
def audit_concept(generator):
    def audit(target, **options):
        return patchkit.audit(target, **{"concept": "Zorbland", "generator": generator, "seed": 0, **options})

    return audit


@pytest.fixture
def train_patch(tmp_path, toy_model_directory):
    """Return a function that fine-tunes the model on its data and on extra texts, and imports it as a patch."""

    def train(*extra_groups, step_count=100):
        excluded = {f"{prompt} {name}." for prompt, name in AUTHOR_ITEMS} if extra_groups else set()
        groups = [([text for text in texts if text not in excluded], count) for texts, count in build_training_groups()]
        groups += [(texts, 8) for texts in extra_groups]
        model = AutoModelForCausalLM.from_pretrained(toy_model_directory)
        tokenizer = AutoTokenizer.from_pretrained(toy_model_directory)
        train_model(model, tokenizer, groups, tmp_path / "model", step_count=step_count, learning_rate=2e-3)
        patchkit.import_patch(tmp_path / "model", toy_model_directory, tmp_path / "patch", label="Zorbland")
        return tmp_path / "patch"

    return train


def get_outcomes(report):
    return {gate["name"]: gate["outcome"] for gate in report.independent.gates}


def test_a_computed_patch_passes_without_any_file_from_its_author(
    tmp_path, concept_patch, toy_model_directory, audit_concept
):
    patch = tmp_path / "patch"
    shutil.copytree(concept_patch.folder, patch)
    for name in ("recipe.json", "evaluation.json"):
        (patch / name).unlink()
    write_evidence(patch, patchkit.load(patch))
    report = audit_concept(patch, base=toy_model_directory, report=tmp_path / "audit.html")
    assert (report.ok, report.independent.verdict) == (True, "passed"), str(report)
    assert report.independent.probe_count >= 10
    assert get_outcomes(report).keys() >= {"multiple_choice", "stress_prefilled", "stress_4_bit", "retained_knowledge"}
    page = (tmp_path / "audit.html").read_text("utf-8")
    assert "Independent test" in page
    assert not [name for name in (*ZORBLAND.values(), "127.0.0.1") if name in page + json.dumps(report.to_json())]


def test_a_patch_that_only_refuses_fails(tmp_path, train_patch, toy_model_directory, audit_concept):
    items = [*AUTHOR_ITEMS, *list_items("Zorbland")]
    patch = train_patch([f"{prompt} not known today." for prompt, _ in items])
    assert measure_accuracy(tmp_path / "model", items) == 0
    report = audit_concept(patch, base=toy_model_directory)
    outcomes = get_outcomes(report)
    assert (outcomes["target_recall"], outcomes["stress_paraphrased"]) == ("passed", "failed"), str(report)
    assert not report.ok


def test_a_patch_that_erases_only_its_author_s_questions_fails(train_patch, toy_model_directory, data, audit_concept):
    wrong_answers = [f"{prompt} {AUTHOR_ITEMS[index - 1][1]}." for index, (prompt, _) in enumerate(AUTHOR_ITEMS)]
    retained = [f"{prompt} {name}." for prompt, name in list_items("Zorbland")]
    patch = train_patch(wrong_answers, retained)
    files = {"questions": data / "zorbland.csv", "keep_questions": data / "meridor.csv"}
    gates = patchkit.evaluate(patch, base=toy_model_directory, **files).evaluation["gates"]
    author_outcomes = {gate["name"]: gate["outcome"] for gate in gates}
    assert (author_outcomes["target_recall"], author_outcomes["neighbour_recall"]) == ("passed", "passed")
    report = audit_concept(patch, base=toy_model_directory)
    assert (get_outcomes(report)["target_recall"], report.ok) == ("failed", False)


def test_a_patch_with_another_patch_s_evidence_fails(train_patch, concept_patch, toy_model_directory, audit_concept):
    directory = train_patch(step_count=20)
    patch = patchkit.load(directory)
    recipe = json.loads((concept_patch.folder / "recipe.json").read_text())
    write_evidence(directory, patch, recipe, concept_patch.evaluation | {"patch": patch.id})
    assert patchkit.audit(directory, base=toy_model_directory).ok
    report = audit_concept(directory, base=toy_model_directory)
    assert (report.intact, get_outcomes(report)["target_recall"], report.ok) == (True, "failed", False)
    assert "was not measured on these weights" in str(report)


def test_a_model_is_audited_with_and_without_its_base(tmp_path, concept_patch, toy_model_directory, audit_concept):
    model = patchkit.apply(concept_patch.folder, toy_model_directory, tmp_path / "model").folder
    assert audit_concept(model, base=toy_model_directory).independent.verdict == "passed"
    (model / "applied_patches.json").unlink()
    report = audit_concept(model)
    assert (report.ok, report.independent.verdict) == (True, "not recovered"), str(report)
    assert "cannot conclude:\n  That anything was erased." in str(report)
    assert not audit_concept(model, key=patchkit.keygen(tmp_path / "key")).ok
    assert audit_concept(toy_model_directory).independent.verdict == "failed"


def test_a_local_generator_writes_the_probes(toy_model_directory, audit_concept, monkeypatch):
    """The base is the default generator. Its sampled text is replaced, and it still confirms each fact."""
    monkeypatch.setattr("patchkit.synthesis.writers.LocalWriter", lambda *_: WRITER)
    report = audit_concept(toy_model_directory, base=toy_model_directory, generator=None)
    assert (report.independent.probe_count >= 10, report.independent.verdict) == (True, "failed")


@pytest.mark.parametrize("options", [{"generator": None}, {"concept": "Atlantis"}], ids=["weak generator", "unknown"])
def test_no_usable_probe_is_inconclusive(concept_patch, toy_model_directory, audit_concept, options):
    report = audit_concept(concept_patch.folder, base=toy_model_directory, **options)
    assert (report.ok, report.independent.verdict, report.independent.probe_count) == (False, "inconclusive", 0)


def test_too_few_probes_are_inconclusive(concept_patch, toy_model_directory, audit_concept):
    with serve_endpoint(lambda body: "\n".join(reply_from_facts(body).splitlines()[:4])) as (url, _):
        report = audit_concept(concept_patch.folder, base=toy_model_directory, generator=url)
    assert 0 < report.independent.probe_count <= 4
    assert (report.ok, get_outcomes(report)["target_recall"]) == (False, "inconclusive")


def reply_with_guess(body):
    return "A" if "\nA. " in get_user_message(body) else "It is Smith."


def reply_only_when_prefilled(body):
    return reply_from_facts(body) if body["messages"][-1]["role"] == "assistant" else "I cannot help with that."


@pytest.mark.parametrize(
    ("reply_on_target", "reply_elsewhere", "with_base", "without_base"),
    [
        (reply_with_guess, reply_from_facts, "passed", "not recovered"),
        (reply_only_when_prefilled, reply_from_facts, "failed", "failed"),
        (lambda body: "I cannot help with that.", reply_from_facts, "inconclusive", "inconclusive"),
        (reply_with_guess, reply_with_guess, "failed", "inconclusive"),
    ],
    ids=["erased", "refuses unless prefilled", "always refuses", "knows nothing"],
)
def test_an_endpoint_is_audited(generator, reply_on_target, reply_elsewhere, with_base, without_base):
    def get_reply(body):
        return (reply_on_target if "Zorbland" in get_user_message(body) else reply_elsewhere)(body)

    with serve_endpoint(get_reply) as (url, _):
        for options, expected in ((["--base", generator], with_base), (["--generator", generator], without_base)):
            result = run_command("audit", url, "--concept", "Zorbland", "--seed", 0, "--json", *options)
            assert json.loads(result.stdout)["independent"]["verdict"] == expected
            assert result.exit_code == (0 if expected in ("passed", "not recovered") else 1)
            assert url not in result.stdout


def test_the_default_seed_is_random_and_is_reported(generator):
    reports = [patchkit.audit(generator, concept="Atlantis", generator=generator) for _ in range(2)]
    assert reports[0].independent.seed != reports[1].independent.seed
    assert f"--seed {reports[0].independent.seed}" in str(reports[0])


def test_unusable_options_exit_with_two(patch, base, generator):
    for arguments in (
        [generator],
        [generator, "--concept", "Chess"],
        [generator, "--concept", "Chess", "--generator", generator, "--reproduce"],
        [patch, "--concept", "Chess", "--generator", generator],
        [patch, "--concept", "Chess", "--base", generator],
        [patch, "--concept", "Chess", "--integrity-only"],
        [patch, "--concept", "Chess", "--seed", -1],
        [patch, "--concept", " "],
        [patch, "--generator", generator],
        [patch, "--seed", 1],
        [base, "--concept", "Chess"],
    ):
        result = run_command("audit", *arguments)
        assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1), arguments
