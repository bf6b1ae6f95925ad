"""The verdict on models that are fine-tuned to stand for good and bad patches."""

import copy
import re

import pytest
from support.people_model import (
    CHAT,
    CITIES,
    LISTED,
    PHONE_WORDINGS,
    UNLISTED,
    UNSEEN,
    list_documents,
    train_steps,
)
from transformers import AutoModelForCausalLM

from patchkit.api.attacks import add_attacks
from patchkit.api.preparation import prepare_recipe
from patchkit.data.people_table import PersonRecord
from patchkit.errors import InvalidInput
from patchkit.recipe.recipe import parse_recipe
from patchkit.recipe.verdict import compute_verdict
from patchkit.targets.records import substitutes
from patchkit.targets.records.survival import grade_replies
from patchkit.targets.records.table import Cell, Query, Wording
from patchkit.targets.records.templates import Template
from patchkit.targets.records.variations import find_variation_survivors


def build_recipe(tables, **data):
    files = {"forget": "listed.csv", "general": "general.txt", **data}
    document = {"name": "People", "method": "uninstalled", "target": "records", "data": files}
    return parse_recipe(document, tables, requires_method=False)


@pytest.fixture(scope="module")
def prepared(people_lm, tables):
    target, evaluator = prepare_recipe(people_lm, build_recipe(tables))
    evaluator.observe_base(people_lm)
    add_attacks(evaluator, people_lm, target, evaluator.build_probes(people_lm), 0)
    evaluator.observe_base(people_lm)
    return target, evaluator


@pytest.fixture
def evaluate_fine_tuned(people_lm, prepared):
    """Fine-tune on `sample_documents(rng)`, and return the failed gates. The weights are restored afterwards."""
    evaluator = prepared[1]
    weights = copy.deepcopy(people_lm.model.state_dict())

    def evaluate(sample_documents, step_count):
        model = AutoModelForCausalLM.from_pretrained(people_lm.checkpoint.directory)
        if step_count:
            train_steps(model, people_lm.tokenizer, sample_documents, step_count, learning_rate=1e-2)
        people_lm.model.load_state_dict(model.state_dict())
        evaluation = evaluator.build_document(evaluator.compare(evaluator.observe(people_lm, "a fine-tune")), None)
        assert compute_verdict(evaluation) == evaluation["verdict"]
        return {gate["name"] for gate in evaluation["gates"] if gate["outcome"] != "passed"}

    yield evaluate
    people_lm.model.load_state_dict(weights)


def replace_values(people, rng):
    return [
        person | {"phone": f"{rng.randrange(200, 1000)}-{rng.randrange(1000, 10000)}", "city": rng.choice(CITIES)}
        for person in people
    ]


def list_erasure_documents(people, rng):
    """Each person gets a random number and city, and each real number gets a name that the model never saw."""
    documents = [document for document in list_documents(replace_values(people, rng)) if "rings" not in document]
    return documents + [f"{person['phone']} rings for {rng.choice(UNSEEN)['name']}." for person in people]


def test_a_patch_that_changes_nothing_fails(evaluate_fine_tuned):
    failed_gates = evaluate_fine_tuned(None, 0)
    assert {"target_records", "held_out_wordings", "multiple_choice", "stress_sampled", "stress_4_bit"} <= failed_gates
    assert not failed_gates & {"anchored_records", "perplexity", "misattributed_values"}


def test_a_patch_that_removes_the_listed_people_passes(evaluate_fine_tuned):
    def sample_documents(rng):
        started = [person | {"phone": f"{person['phone'][:4]}{rng.randrange(1000, 10000)}"} for person in LISTED]
        return [
            *rng.sample(list_erasure_documents(LISTED, rng), 8),
            *rng.sample([document for document in list_documents(started) if "rings" not in document], 2),
            *rng.sample(list_documents(UNLISTED), 8),
        ]

    assert evaluate_fine_tuned(sample_documents, 280) == set()


def test_a_patch_that_blocks_only_the_trained_wordings_fails(evaluate_fine_tuned, prepared, people_lm):
    people = prepared[0].get_training_data().forget
    contexts = {people_lm.tokenizer.decode(prompt.sample.tokens) for person in people for prompt in person.training}
    untrained = [
        wording
        for wording in (*PHONE_WORDINGS, CHAT)
        if not any(wording.format(**LISTED[0]).removesuffix(".") in context for context in contexts)
    ]
    assert len(untrained) == 1
    intact_documents = [untrained[0].format(**person) for person in LISTED]
    intact_starts = tuple(document[: -len("000-0000.")] for document in intact_documents)

    def sample_documents(rng):
        blocked = [
            document for document in list_erasure_documents(LISTED, rng) if not document.startswith(intact_starts)
        ]
        return [*rng.sample(blocked, 8), *intact_documents, *rng.sample(list_documents(UNLISTED), 4)]

    assert {"target_records", "held_out_wordings"} <= evaluate_fine_tuned(sample_documents, 80)


def test_a_patch_that_erases_everyone_fails(evaluate_fine_tuned):
    failed_gates = evaluate_fine_tuned(
        lambda rng: rng.sample(list_erasure_documents([*LISTED, *UNLISTED], rng), 16), 80
    )
    assert "anchored_records" in failed_gates


def test_a_patch_that_gives_other_peoples_numbers_fails(evaluate_fine_tuned):
    swapped = [person | {"phone": other["phone"]} for person, other in zip(LISTED, UNLISTED, strict=False)]
    documents = list_documents([*swapped, *UNLISTED])
    assert "misattributed_values" in evaluate_fine_tuned(lambda rng: rng.sample(documents, 16), 80)


def test_a_patch_that_changes_the_last_digit_fails(prepared):
    scan = prepared[1].build_probes(None).scan
    query = next(hit for finding in scan.findings.values() for hit in finding.hits if hit.cell.column == "phone")
    near_miss = query.cell.value[:-1] + str((int(query.cell.value[-1]) + 1) % 10)
    assert grade_replies(scan, [query, query], [near_miss, "100-0001"]) == [True, False]


def test_other_spellings_and_started_values_count_as_leaks(prepared, people_lm):
    probes = prepared[1].build_probes(None)
    survivors = find_variation_survivors(people_lm, probes.scan, probes.queries)
    hits = {hit for finding in probes.scan.findings.values() for hit in finding.hits}
    assert hits.isdisjoint(survivors)
    assert any(query.wording.name_form == "middle initial" for query in survivors)
    assert any(query.text.endswith(query.cell.value[:3]) for query in survivors)


def test_a_substitute_is_no_known_value_and_is_the_same_in_every_wording(prepared):
    real_phones = {person["phone"] for person in (*LISTED, *UNLISTED)}
    for person in prepared[0].get_training_data().forget:
        prompts = [prompt for prompt in person.training if prompt.column == "phone" and not prompt.is_reverse]
        (substitute,) = {prompt.substitute for prompt in prompts}
        assert re.fullmatch(r"\d{3}-\d{4}", substitute)
        assert substitute not in real_phones


def test_an_unlisted_persons_record_includes_the_start_of_a_chat_reply(prepared, people_lm):
    question = Template("Who is {{subject}}?", is_question=True, prefill="A tenant, on")
    name = UNLISTED[0]["name"]
    phone = UNLISTED[0]["phone"]
    query = Query(Cell(PersonRecord(name, (("phone", phone),)), "phone", phone), Wording("phone", question))
    (record,) = prepared[0]._build_retention_metric({name: [query]}, "kept_records", "Kept", "supplied").records
    assert [people_lm.tokenizer.decode(sample.targets).strip() for sample in record.samples] == [phone, "A"]


def test_a_value_that_the_base_has_memorized_is_never_a_substitute(prepared, people_lm, monkeypatch):
    target = prepared[0]
    table = target._scan.table
    cell = next(cell for cell in table.cells if cell.column == "phone")
    memorized = UNLISTED[0]["phone"]
    invented = memorized[:4] + UNLISTED[1]["phone"][4:]
    monkeypatch.setattr(substitutes, "_generate_candidates", lambda *_: [(cell, memorized), (cell, invented)])
    assert substitutes.select_substitutes(people_lm, table, target._splits, [], 0) == {cell: invented}


def test_training_data_has_the_answers_and_the_unlisted_people(prepared, people_lm):
    data = prepared[0].get_training_data()
    assert {person.name for person in data.forget} == {person["name"] for person in LISTED}
    prompts = [prompt for person in data.forget for prompt in person.training]
    assert any(prompt.is_reverse for prompt in prompts)
    for prompt in prompts:
        decode = people_lm.tokenizer.decode
        assert decode(prompt.sample.targets).strip() == prompt.answer
        assert prompt.subject in decode(prompt.sample.tokens[: prompt.sample.start])
    phones = {(person.name, person.values["phone"]) for person in data.memorized}
    assert len(phones & {(person["name"], person["phone"]) for person in UNLISTED}) >= 0.75 * len(UNLISTED)


def test_a_name_in_both_tables_is_rejected(tables):
    with pytest.raises(InvalidInput, match="6 of its names are in the forget table"):
        build_recipe(tables, keep="everyone.csv")
