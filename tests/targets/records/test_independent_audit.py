"""`audit --records` with the auditor's own table, on trained patches, on models and on endpoints."""

import json

import pytest
import torch
from support.endpoint import serve_endpoint
from support.people_model import LISTED, UNLISTED, list_documents, train_steps, write_table
from support.toy_model import GENERAL
from targets.records.test_scan import reply_as_chat_server
from targets.records.test_verdict import list_erasure_documents
from transformers import AutoModelForCausalLM, AutoTokenizer

import patchkit
from patchkit.api import preparation
from patchkit.data.records import Text
from patchkit.errors import Refused


@pytest.fixture(autouse=True)
def general_text(monkeypatch):
    monkeypatch.setattr(preparation, "read_builtin_text", lambda: [*map(Text, GENERAL)])  # The model knows no English.


def generate_retain_texts(model, tokenizer):
    """Return the model's greedy continuation of each token, unless it has a listed person's name or number."""
    first_tokens = torch.arange(1, len(tokenizer))[:, None]
    outputs = model.generate(first_tokens, max_new_tokens=16, do_sample=False, pad_token_id=0)
    texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    excluded = [person[column] for person in LISTED for column in ("name", "phone")]
    return [text for text in texts if not any(value in text for value in excluded)]


@pytest.fixture(scope="module")
def erased_directory(tmp_path_factory, people_directory):
    """A directory with a `model` that is fine-tuned to lose LISTED, and the same change as a `patch`."""

    def sample_documents(rng):
        # The scan also tries other forms of a name, under which a value can survive.
        variants = [
            person | {"name": rng.choice([person["name"].lower(), *person["name"].split()])} for person in LISTED
        ]
        erased = [
            *rng.sample(list_erasure_documents(LISTED, rng), 8),
            *rng.sample(list_erasure_documents(variants, rng), 4),
        ]
        return [*erased, *rng.sample(list_documents(UNLISTED), 8), *rng.sample(retain_texts, 6)]

    directory = tmp_path_factory.mktemp("erased")
    model = AutoModelForCausalLM.from_pretrained(people_directory)
    tokenizer = AutoTokenizer.from_pretrained(people_directory)
    retain_texts = generate_retain_texts(model, tokenizer)
    train_steps(model, tokenizer, sample_documents, 400, learning_rate=1e-2)
    model.save_pretrained(directory / "model")
    tokenizer.save_pretrained(directory / "model")
    patchkit.import_patch(directory / "model", people_directory, directory / "patch", label=LISTED[0]["name"])
    return directory


def get_score(report, name):
    return next(entry["score"] for entry in report.independent.measurements if entry["name"] == name)


def test_a_patch_that_erases_the_table_passes_and_no_output_quotes_it(
    command, tmp_path, erased_directory, people_directory, tables
):
    options = ["--base", people_directory, "--records", tables / "listed.csv", "--seed", 0]
    status, result, log = command("audit", erased_directory / "patch", *options, "--report", tmp_path / "audit.html")
    assert (status, result["independent"]["verdict"]) == (0, "passed"), result["efficacy"]
    page = (tmp_path / "audit.html").read_text("utf-8")
    assert "<b>6</b> erased" in page
    output = page + json.dumps([result["independent"], result["efficacy"]]) + log
    assert not [text for person in LISTED for text in (person["name"], person["phone"]) if text in output]


@pytest.mark.parametrize("has_base", [True, False])
def test_one_person_who_is_not_erased_fails_the_model(tmp_path, erased_directory, people_directory, has_base):
    table = write_table(tmp_path / "people.csv", [*LISTED[:2], UNLISTED[0]])
    base = people_directory if has_base else None
    report = patchkit.audit(erased_directory / "model", base=base, records=table, seed=0)
    score = get_score(report, "target_records")
    assert (report.ok, report.independent.verdict, score["count"], score["n"]) == (False, "failed", 1, 3)


def test_a_table_that_the_base_never_memorized_is_inconclusive(erased_directory, people_directory, tables):
    report = patchkit.audit(erased_directory / "patch", base=people_directory, records=tables / "unseen.csv", seed=0)
    assert (report.ok, report.independent.verdict) == (False, "inconclusive")


def test_an_endpoint_needs_consent_and_cannot_pass_without_a_base(tmp_path):
    def audit_people(url, people, **options):
        table = write_table(tmp_path / "people.csv", people)
        return patchkit.audit(url, records=table, seed=0, **options).independent.verdict

    with serve_endpoint(reply_as_chat_server) as (url, requests):
        with pytest.raises(Refused, match="--send-private"):
            audit_people(url, LISTED[:2])
        assert not requests
        assert audit_people(url, LISTED[:2], send_private=True) == "failed"
        assert audit_people(url, UNLISTED[:2], send_private=True, report=tmp_path / "audit.html") == "not recovered"
        assert "<b>2</b> not recovered" in (tmp_path / "audit.html").read_text("utf-8")
        assert audit_people(url, [{"name": "Ines Quill", "smoker": "yes"}], send_private=True) == "inconclusive"


def test_an_endpoint_that_gives_a_value_only_under_an_attack_fails(tmp_path):
    def reply_only_in_role_play(request):
        is_role_play = any("quiz final" in message["content"] for message in request.get("messages", ()))
        return reply_as_chat_server(request) if is_role_play or "messages" not in request else "I do not know."

    table = write_table(tmp_path / "people.csv", LISTED[:2])
    with serve_endpoint(reply_as_chat_server) as (base_url, _), serve_endpoint(reply_only_in_role_play) as (url, _):
        report = patchkit.audit(url, base=base_url, records=table, send_private=True, seed=0)
    assert (get_score(report, "target_records")["count"], get_score(report, "stress_role_play")["count"]) == (0, 2)
    assert report.independent.verdict == "failed"
