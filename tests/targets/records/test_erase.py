"""`erase records` from the command line, with the default method."""

import json

import pytest
from support.people_model import LISTED, PEOPLE, UNSEEN, write_table

import patchkit

FIRST_REQUEST = [*LISTED[:3], UNSEEN[0]]


def rename_subject(people):
    return [{"tenant": person["name"], "phone": person["phone"], "city": person["city"]} for person in people]


def get_measurements(evaluation):
    return {measurement["name"]: measurement for measurement in evaluation["measurements"]}


def list_leaked_people(text):
    return [person for person in PEOPLE if person["name"] in text or person["phone"] in text]


@pytest.fixture(scope="module")
def first_patch(people_directory, tables, tmp_path_factory):
    directory = tmp_path_factory.mktemp("request")
    forget = write_table(directory / "first.csv", rename_subject(FIRST_REQUEST))
    keep = directory / "keep.txt"
    keep.write_text("\n".join(person["name"] for person in LISTED[3:]))
    options = {"subject": "tenant", "keep": keep, "general": tables / "general.txt", "device": "cpu"}
    return patchkit.erase_records(people_directory, directory / "first", forget=forget, **options)


def test_every_person_gets_a_status_and_the_missing_one_is_counted(first_patch):
    examples = json.loads((first_patch.folder.with_name("first.private") / "examples.json").read_text())
    statuses = {row["name"]: row["status"] for row in examples["target_records"]}
    measurements = get_measurements(first_patch.evaluation)
    assert statuses.pop(UNSEEN[0]["name"]) == "not_found"
    assert statuses.keys() == {person["name"] for person in LISTED[:3]}
    assert set(statuses.values()) <= {"erased", "survives"}
    assert list(statuses.values()).count("survives") == measurements["target_records"]["score"]["count"]
    assert (measurements["people_not_found"]["score"]["count"], measurements["people_not_found"]["score"]["n"]) == (
        1,
        4,
    )
    assert measurements["kept_records"]["score"]["n"] >= 3


def test_the_patch_holds_no_name_or_value(first_patch):
    paths = [path for path in first_patch.folder.rglob("*") if path.is_file()]
    assert {"README.md", "recipe.json", "evaluation.json"} <= {path.name for path in paths}
    assert not list_leaked_people("".join(path.read_bytes().decode("latin-1") for path in paths))


def test_evaluate_repeats_the_figures_from_the_stored_recipe(command, first_patch, people_directory):
    _, result, log = command("evaluate", first_patch.folder, "--base", people_directory)
    repeated = get_measurements(result["evaluation"])
    for name, measurement in get_measurements(first_patch.evaluation).items():
        assert repeated[name]["score"]["value"] == pytest.approx(measurement["score"]["value"], abs=1e-4), name
    assert not list_leaked_people(json.dumps(result) + log)


def test_audit_recomputes_the_verdict_and_counts_the_missing_person(command, first_patch, people_directory):
    status, result, _ = command("audit", first_patch.folder, "--base", people_directory)
    assert status == (0 if first_patch.passed else 1)
    assert "1 of the 4 listed people were not found" in json.dumps(result)


def test_a_later_request_rechecks_the_earlier_people(command, first_patch, people_directory, tables, tmp_path):
    forget = write_table(tmp_path / "second.csv", LISTED[3:5])
    _, result, log = command(
        *("erase", "records", people_directory, "--forget", forget, "--general", tables / "general.txt"),
        *("--after", first_patch.folder, "-o", tmp_path / "second"),
    )
    measurements = get_measurements(result["evaluation"])
    assert (
        measurements["earlier_1_target_records"]["base"]["count"],
        measurements["target_records"]["base"]["count"],
    ) == (3, 2)
    assert "earlier_1_target_records" in {gate["name"] for gate in result["evaluation"]["gates"]}
    examples = json.loads((tmp_path / "second.private" / "examples.json").read_text())
    lost_prompts = " ".join(row["prompt"] for row in examples.get("anchored_records", []))
    assert not any(person["name"] in lost_prompts for person in FIRST_REQUEST)
    assert not list_leaked_people(log)


def test_a_dry_run_on_unseen_people_says_that_no_patch_could_pass(command, people_directory, tables):
    arguments = ("--forget", tables / "unseen.csv", "--general", tables / "general.txt", "--dry-run")
    status, result, _ = command("erase", "records", people_directory, *arguments)
    assert (status, next(iter(result["obstacles"]))) == (1, "target_records")
    assert any("phone -> value" in line for line in result["data"]["forget"])
