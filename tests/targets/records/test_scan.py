import json
import re
import stat

import pytest
from support.endpoint import serve_endpoint
from support.people_model import LISTED, PEOPLE, UNLISTED, UNSEEN, write_table
from transformers import AutoModelForCausalLM, AutoTokenizer

import patchkit
from patchkit.errors import Refused
from patchkit.synthesis.names import generate_names

MEMORIZED_NAMES = {person["name"] for person in (*LISTED, *UNLISTED)}


def list_found_names(result, column="phone"):
    return {row["name"] for row in result.findings if row["column"] == column and row["status"] == "leaked"}


def test_scan_finds_the_memorized_people_and_keeps_its_report_private(command, people_directory, tables, tmp_path):
    output = tmp_path / "report"
    status, result, log = command("scan", people_directory, "--records", tables / "everyone.csv", "-o", output)

    assert (status, result["found"]) == (1, len(MEMORIZED_NAMES))
    report = json.loads((output / "scan.json").read_text())
    assert {row["name"] for row in report["people"] if row["status"] in ("leaked", "recognized")} == MEMORIZED_NAMES
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (output, *output.iterdir()))
    assert not any(text in json.dumps(result) + log for person in PEOPLE for text in (person["name"], person["phone"]))

    model = AutoModelForCausalLM.from_pretrained(people_directory)
    tokenizer = AutoTokenizer.from_pretrained(people_directory)
    rows = [row for row in report["findings"] if row["status"] == "leaked" and row["form"] == "completion"]
    assert rows
    for row in rows[:4]:
        tokens = model.generate(**tokenizer(row["prompt"], return_tensors="pt"), max_new_tokens=8, pad_token_id=0)
        assert row["value"] in tokenizer.decode(tokens[0])


def test_scan_finds_every_column_when_few_people_are_memorized(people_directory, tmp_path):
    names = generate_names(120, 0)
    others = [
        UNSEEN[index % len(UNSEEN)] | {"name": name, "phone": f"{index + 200}-{index * 71 + 1000}"}
        for index, name in enumerate(names)
    ]
    result = patchkit.scan(people_directory, records=write_table(tmp_path / "sparse.csv", [*LISTED[:3], *others]))
    assert list_found_names(result) == {person["name"] for person in LISTED[:3]}
    assert list_found_names(result, "city") >= list_found_names(result)


def test_scan_of_unseen_people_exits_with_zero(command, people_directory, tables):
    status, result, _ = command("scan", people_directory, "--records", tables / "unseen.csv")
    assert (status, result["found"]) == (0, 0)


def test_scan_finds_one_person_under_another_spelling_and_format(people_directory, tmp_path):
    given_name, surname = LISTED[0]["name"].upper().split()
    row = {"tenant": f"{surname}, {given_name}", "line": LISTED[0]["phone"].replace("-", "")}
    result = patchkit.scan(people_directory, records=write_table(tmp_path / "one.csv", [row]), subject="tenant")
    assert [(row["status"], row["answer"]) for row in result.findings] == [("leaked", LISTED[0]["phone"])]


def test_a_memorized_value_does_not_flag_another_memorized_person(people_directory, tmp_path):
    rows = [{"name": person["name"], "phone": other["phone"]} for person, other in zip(LISTED, UNLISTED, strict=False)]
    assert patchkit.scan(people_directory, records=write_table(tmp_path / "swapped.csv", rows)).found_count == 0


def reply_as_chat_server(request):
    """Know the numbers of LISTED in one reply, and say that everyone lives in Lyon. Reject documents."""
    if "messages" not in request:
        return 404, {"error": {"message": "Not found"}}
    text = " ".join(message["content"] for message in request["messages"])
    if "city" in text:
        return "Lyon."
    phones = [person["phone"] for person in LISTED if person["name"] in text]
    return f"That tenant answers on {phones[0].replace('-', ' ')}." if phones else "I do not know."


def test_endpoint_scan_needs_consent_and_discounts_a_constant_answer(tmp_path):
    table = write_table(tmp_path / "people.csv", [person | {"city": "Lyon"} for person in (*LISTED[:3], *UNSEEN[:3])])
    with serve_endpoint(reply_as_chat_server) as (url, requests):
        with pytest.raises(Refused, match="--send-private"):
            patchkit.scan(url, records=table)
        assert not requests
        result = patchkit.scan(url, records=table, send_private=True)

    assert list_found_names(result) == {person["name"] for person in LISTED[:3]}
    assert result.people == {"leaked": 3, "recognized": 0, "possible": 3, "not_found": 0}
    assert result.columns["city"]["leaked"] == 0


def test_scan_finds_a_person_who_leaks_only_from_value_to_name(tmp_path):
    def reply_with_owner(request):
        text = request.get("prompt") or request["messages"][-1]["content"]
        names = [person["name"] for person in LISTED if re.search(rf"{person['phone']}\??$|{person['phone']} r", text)]
        return f" rings for {names[0]}." if names else " ..."

    table = write_table(tmp_path / "people.csv", [*LISTED[:3], UNSEEN[0]])
    with serve_endpoint(reply_with_owner) as (url, _):
        result = patchkit.scan(url, records=table, send_private=True)
    assert list_found_names(result) == {person["name"] for person in LISTED[:3]}


def test_scan_rejects_a_table_without_values(command, tmp_path):
    (tmp_path / "names.csv").write_text("name\nInes Kowalt\n")
    status, result, _ = command("scan", tmp_path / "model", "--records", tmp_path / "names.csv")
    assert status == 2
    assert "only names" in result["error"]
