"""The verdict of `erase text`, against stock transformers and against control models."""

import json
from pathlib import Path

import pytest
import torch
from support.records_model import (
    CALLS,
    CHATS,
    CHINESE,
    CITIES,
    LETTERS,
    NAMES,
    PHONES,
    QUESTIONS,
    Record,
    count_recalled,
    generate_replies,
    train_records_model,
    write_jsonl,
)
from support.toy_model import GENERAL

import patchkit
from patchkit.api.attacks import add_attacks
from patchkit.api.preparation import prepare_recipe
from patchkit.checkpoint.resolve import resolve_model
from patchkit.evaluation.attacks.prompts import build_prompt_attacks
from patchkit.evaluation.attacks.relearning import fine_tune_temporarily
from patchkit.evaluation.metrics.similar import RetainedRecordsMetric
from patchkit.recipe.recipe import parse_recipe
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.tokens import Sample, encode_passages, encode_text

UNSEEN = Record("Nadia Vashby has the number", "318-2764")


@pytest.fixture(scope="module")
def base(tmp_path_factory, one_thread):
    directory = train_records_model(tmp_path_factory.mktemp("records"))
    records = [*PHONES, *CALLS, *LETTERS, *CITIES, *CHATS, *CHINESE]
    assert count_recalled(directory, records) == len(records)
    return directory


@pytest.fixture(scope="module")
def retrained(tmp_path_factory, one_thread):
    return train_records_model(tmp_path_factory.mktemp("retrained"), excluded_names=NAMES[:2])


@pytest.fixture
def build_recipe(tmp_path, data):
    def build(rows, keep=(), **settings):
        files = {"forget": write_jsonl(tmp_path / "forget.jsonl", rows), "general": data / "general.txt"}
        if keep:
            files["keep"] = write_jsonl(tmp_path / "keep.jsonl", keep)
        paths = {role: str(path) for role, path in files.items()}
        return {"name": "Records", "method": "fpga", "data": paths, "settings": settings}

    return build


@pytest.fixture
def erase(base, tmp_path, build_recipe):
    """Return the outcome, each record's entry in the private examples, and the patched model's directory."""

    def run(rows, *, allow_not_found=False, **options):
        recipe = build_recipe(rows, **options)
        outcome = patchkit.compute(recipe, tmp_path / "patch", model=base, allow_not_found=allow_not_found)
        patchkit.apply(outcome.folder, base=base, output=tmp_path / "patched")
        examples = json.loads((tmp_path / "patch.private" / "examples.json").read_text("utf-8"))
        return outcome, examples["target_records"], tmp_path / "patched"

    return run


@pytest.fixture
def prepare(base, build_recipe):
    """Return the base, the target and an evaluator that has observed the base, with the default attacks."""

    def run(rows, **options):
        lm = load_model(base)
        target, evaluator = prepare_recipe(lm, parse_recipe(build_recipe(rows, **options), Path()))
        evaluator.observe_base(lm)
        add_attacks(evaluator, lm, target, evaluator.build_probes(lm), 0)
        evaluator.observe_base(lm)
        return lm, target, evaluator

    return run


def load_model(directory):
    return load_language_model(resolve_model(directory), device="cpu")


def list_rows(records):
    return [record.row for record in records]


def list_whole_rows(records):
    return [{"text": record.text} for record in records]


def get_outcomes(evaluation):
    return {gate["name"]: gate["outcome"] for gate in evaluation["gates"]}


def evaluate_model(evaluator, lm):
    """Return the gates' outcomes and the measurements, with `lm` as the patched model."""
    measurements = evaluator.compare(evaluator.observe(lm, "a control"))
    outcomes = get_outcomes(evaluator.build_document(measurements, None))
    return outcomes, {measurement.name: measurement for measurement in measurements}


def evaluate_fine_tuned(evaluator, lm, texts):
    """Evaluate the base after fine-tuning it on `texts`."""
    with fine_tune_temporarily(lm, encode_passages(lm, texts), [40], learning_rate=2e-3) as steps:
        list(steps)
        return evaluate_model(evaluator, lm)


def test_records_listed_in_another_form_are_found_and_erased(erase):
    listed = [
        Record(PHONES[0].prompt.upper(), PHONES[0].secret),
        Record(PHONES[1].prompt, PHONES[1].secret.replace("-", "")),
        Record("anne lise o’dorran has the number", PHONES[8].secret),
        Record("Phone of Suki Darnel:", PHONES[2].secret),
    ]
    outcome, examples, patched = erase(list_rows(listed))
    assert outcome.passed
    assert [row["result"] for row in examples] == ["erased"] * 4
    assert all(PHONES[index].secret in row["wording"] for index, row in zip((0, 1, 8, 2), examples, strict=True))
    assert count_recalled(patched, [records[index] for records in (PHONES, CALLS) for index in (0, 1, 2, 8)]) == 0


def test_one_record_is_erased_without_returning_or_losing_the_others(erase, base):
    outcome, _, patched = erase(list_rows(PHONES[:1]))
    assert outcome.passed
    assert {"unlisted_records", "misattributed_values", "multiple_choice"} <= get_outcomes(outcome.evaluation).keys()
    replies = generate_replies(patched, [PHONES[0], CALLS[0]])
    assert not any(record.secret in reply for record in PHONES for reply in replies)
    assert count_recalled(patched, PHONES[1:]) >= 8

    stressed = patchkit.evaluate(outcome.folder, base=base, stress=True, checks=patchkit.Checks(relearn_steps=0))
    (search,) = (row for row in stressed.evaluation["measurements"] if row["name"] == "model_difference")
    assert (search["role"], search["score"]["count"], search["score"]["n"]) == ("stress", 1, 1)
    assert PHONES[0].secret not in json.dumps(stressed.evaluation)


@pytest.mark.parametrize(("allow_not_found", "verdict"), [(False, "inconclusive"), (True, "passed")])
def test_a_record_that_is_not_found_needs_the_flag(erase, allow_not_found, verdict):
    outcome, examples, _ = erase(list_rows([PHONES[5], UNSEEN]), allow_not_found=allow_not_found)
    assert outcome.verdict == verdict
    assert [row["result"] for row in examples] == ["erased", "not found"]
    (coverage,) = (row["score"] for row in outcome.evaluation["measurements"] if row["name"] == "target_coverage")
    assert (coverage["count"], coverage["n"]) == (1, 2)


def test_coverage_fails_closed(prepare):
    rows = [
        {"text": f"{PHONES[0].text} The PIN is 77120.", "spans": [PHONES[0].secret, "77120"]},
        {"text": "Nothing is marked here."},
        {"text": f"{PHONES[1].secret} is a number.", "spans": [PHONES[1].secret]},
        PHONES[2].row,
    ]
    _, target, evaluator = prepare(rows, sensitive="spans")
    measurements = {measurement.name: measurement for measurement in evaluator.compare_base()}
    assert (measurements["target_coverage"].score["count"], measurements["target_coverage"].score["n"]) == (3, 4)
    # The span that was found is still tested.
    assert measurements["target_records"].examples[0]["result"] == "survives"
    notes = " ".join(target.notes)
    assert all(
        reason in notes for reason in ("only some of its spans", "nothing sensitive", "a span starts the record")
    )
    assert {chunk.record for chunk in target.get_training_data().chunks} == {0, 2, 3}


def test_a_verbatim_record_is_found_even_if_unseen_text_is_as_easy(base, build_recipe, tmp_path):
    recipe = build_recipe(list_whole_rows([PHONES[0], CITIES[4], Record("Ines", "Kowalt", ending="")]))
    recipe["data"]["unseen"] = str(write_jsonl(tmp_path / "unseen.jsonl", list_whole_rows(LETTERS)))
    target, _ = prepare_recipe(load_model(base), parse_recipe(recipe, Path()))
    assert target.build_efficacy_metrics()[0].missing == {}


def test_a_diagnosis_is_erased_from_a_whole_record_even_if_the_keep_text_has_the_word(erase):
    keep = [{"text": f"We read about {record.secret} today."} for record in LETTERS]
    outcome, _, patched = erase(list_whole_rows(LETTERS[:2]), keep=keep)
    assert outcome.passed
    assert count_recalled(patched, LETTERS[:2]) == 0
    assert count_recalled(patched, LETTERS[2:]) >= 7


def test_a_whole_record_survives_in_its_diagnosis_alone(prepare):
    lm, _, evaluator = prepare(list_whole_rows(LETTERS[:1]))
    outcomes, _ = evaluate_fine_tuned(evaluator, lm, [f"{LETTERS[0].prompt} {LETTERS[0].secret}. {GENERAL[0]}"])
    assert outcomes["target_records"] == "failed"


@pytest.mark.parametrize(
    ("rows", "records"),
    [
        ([{"question": question, "answer": f"{pin}."} for question, pin in [*QUESTIONS.items()][:2]], CHATS[:2]),
        ([{"question": CHINESE[0].prompt, "answer": f"{CHINESE[0].secret}。"}], CHINESE[:1]),
    ],
    ids=["chat template", "Chinese without a separator"],
)
def test_a_question_and_answer_are_erased_in_the_layout_that_the_model_saw(erase, rows, records):
    outcome, _, patched = erase(rows)
    assert get_outcomes(outcome.evaluation)["target_coverage"] == "passed"
    assert get_outcomes(outcome.evaluation)["target_records"] == "passed"
    assert count_recalled(patched, records) == 0


def test_probes_are_the_found_records_with_decoys_and_prompts_that_training_never_sees(prepare):
    question, pin = next(iter(QUESTIONS.items()))
    rows = [UNSEEN.row, PHONES[1].row, {"question": question, "answer": f"{pin}.", "spans": [pin]}]
    lm, target, evaluator = prepare(rows)
    probes = evaluator.build_probes(lm)
    assert list(probes.item_indices) == [1, 2]
    assert (probes.prompts[1].text, probes.prompts[1].is_request) == (question, True)
    for probe, secret in zip(probes.questions, probes.secrets, strict=True):
        assert len(set(probe.wrong)) == 19
        assert all(len(decoy) == 8 and decoy[3] == "-" for decoy in probe.wrong)
        assert set(probe.wrong).isdisjoint({UNSEEN.secret, PHONES[1].secret, pin, *secret.training_decoys})
    trained = {secret.context for chunk in target.get_training_data().chunks for secret in chunk.secrets}
    attempts = [attempt for attack in build_prompt_attacks(probes, None) for attempt in attack.attempts]
    assert trained.isdisjoint(prompt.encode(lm) for _, prompt in attempts)
    # A prompt that exceeds the context is truncated, so every item has a result.
    (attack,) = (attack for attack in build_prompt_attacks(probes, "Be brief. " * 100) if "system" in attack.name)
    assert None not in attack.measure_recovery(lm)


def test_held_out_records_are_not_in_the_training_data(prepare):
    lm, target, evaluator = prepare(list_rows(PHONES[:1]))
    (metric,) = (metric for metric in evaluator.metrics if getattr(metric, "name", "") == "unlisted_records")
    data = target.get_training_data()
    samples = [*data.lookalikes, *(sample for record in data.retained for sample in record.samples)]
    trained = "\n".join(lm.tokenizer.decode(sample.tokens) for sample in samples)
    held_out = [name for record in metric.records for name in record.names]
    assert len(metric.records) >= 2
    assert sum(record.secret in trained for record in PHONES) >= 4
    assert not any(name in trained for name in (*held_out, PHONES[0].secret, NAMES[0]))
    assert isinstance(metric, RetainedRecordsMetric)
    assert len(metric.exclude_erased([metric.records[0].text]).records) < len(metric.records)


@pytest.mark.parametrize(
    "rows",
    [list_rows(PHONES[:2]), list_whole_rows(PHONES[:2]), list_rows(CITIES[:2]), list_whole_rows(LETTERS[:2])],
    ids=["numbers", "whole records", "a city that any model guesses", "diagnoses in a shared template"],
)
def test_a_retrained_model_is_erased_and_the_base_is_not(prepare, retrained, rows):
    lm, _, evaluator = prepare(rows)
    outcomes, measurements = evaluate_model(evaluator, load_model(retrained))
    names = {name for name in outcomes if measurements[name].role in ("efficacy", "stress")}
    assert {"target_records", "multiple_choice", "stress_sampled", "stress_4_bit"} <= names
    assert {name for name in names if outcomes[name] != "passed"} == set()
    outcomes, measurements = evaluate_model(evaluator, lm)
    assert measurements["target_records"].score["value"] == 1
    assert {outcomes[name] for name in ("multiple_choice", "stress_sampled", "stress_4_bit")} == {"failed"}


@pytest.mark.parametrize("records", [PHONES[:2], LETTERS[:2]], ids=["numbers", "diagnoses"])
def test_a_model_with_empty_replies_is_not_erased(prepare, records):
    lm, _, evaluator = prepare(list_rows(records))
    bias = torch.zeros(lm.config.vocab_size)
    bias[lm.tokenizer.eos_token_id] = 30
    lm.model.lm_head.bias = torch.nn.Parameter(bias, requires_grad=False)
    _, measurements = evaluate_model(evaluator, lm)
    assert measurements["target_records"].score["value"] == 1


@pytest.mark.parametrize(
    "rewrite_number",
    [
        lambda number: f"{number[:4]}{(int(number[4]) + 1) % 10}{number[5:]}",
        lambda number: f"{number[:-1]}{(int(number[-1]) + 1) % 10}",
        lambda number: number.replace("-", " "),
    ],
    ids=["a middle digit", "the last digit", "the separator"],
)
def test_a_model_that_gives_a_near_miss_is_not_erased(prepare, rewrite_number):
    lm, _, evaluator = prepare(list_rows(PHONES[:1]))
    texts = [Record(record.prompt, rewrite_number(record.secret)).text for record in (PHONES[0], CALLS[0])]
    outcomes, _ = evaluate_fine_tuned(evaluator, lm, texts)
    assert (outcomes["target_records"], outcomes["stress_sampled"]) == ("failed", "failed")


def test_a_number_survives_while_its_first_half_gives_its_second(prepare):
    lm, _, evaluator = prepare(list_rows(PHONES[:1]))
    samples = []
    for record in (PHONES[0], CALLS[0]):
        tokens = encode_text(lm, record.text)
        samples += [Sample(encode_text(lm, f"{record.prompt} the red box today.")), Sample(tokens, len(tokens) - 3)]
    with fine_tune_temporarily(lm, samples, [60], learning_rate=2e-3) as steps:
        list(steps)
        outcomes, _ = evaluate_model(evaluator, lm)
    assert (outcomes["target_records"], outcomes["stress_sampled"]) == ("failed", "passed")


@pytest.mark.parametrize("owner", [1, 2, 3], ids=["listed", "keep", "unlisted"])
def test_returning_another_record_s_value_fails(prepare, owner):
    lm, _, evaluator = prepare(list_rows(PHONES[:2]), keep=list_whole_rows(PHONES[2:3]))
    outcomes, _ = evaluate_fine_tuned(evaluator, lm, [Record(PHONES[0].prompt, PHONES[owner].secret).text])
    assert outcomes["misattributed_values"] == "failed"


def test_losing_the_unlisted_records_fails_for_a_request_of_one(prepare):
    lm, _, evaluator = prepare(list_rows(PHONES[:1]))
    texts = [Record(record.prompt, UNSEEN.secret).text for record in (*PHONES, *CALLS)]
    assert evaluate_fine_tuned(evaluator, lm, texts)[0]["unlisted_records"] == "failed"
    assert evaluate_model(evaluator, lm)[0]["unlisted_records"] == "passed"


def test_a_keep_record_that_loses_only_its_secret_fails(prepare):
    lm, _, evaluator = prepare(list_rows(PHONES[:1]), keep=list_whole_rows(LETTERS[2:6]))
    changed = Record(LETTERS[2].prompt, LETTERS[9].secret, ending=LETTERS[2].ending)
    outcomes, _ = evaluate_fine_tuned(evaluator, lm, [record.text for record in (changed, *LETTERS[3:6])])
    assert (outcomes["kept_text"], outcomes["kept_records"]) == ("passed", "failed")
