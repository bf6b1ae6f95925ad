"""`--dry-run`, and the same check before training."""

import json

import pytest
from click.testing import CliRunner
from support.toy_model import PRIVATE, ZORBLAND, list_fact_questions, write_rows

from patchkit.api import fitting, time_estimate
from patchkit.cli import main


@pytest.fixture
def arguments(toy_model_directory, data, tmp_path):
    """The arguments of each kind of erasure, and of a concept with only four questions."""
    write_rows(tmp_path / "four.csv", ["question", "answer"], list_fact_questions("Zorbland", ZORBLAND)[:4])
    common = (toy_model_directory, "--general", data / "general.txt")
    concept = ("concept", *common, "--name", "Zorbland", "--forget", data / "zorbland.txt")
    concept += ("--keep", data / "meridor.txt", "--keep-questions", data / "meridor.csv", "--questions")
    return {
        "concept": ("erase", *concept, data / "zorbland.csv"),
        "capability": ("erase", "capability", *common, "--forget", data / "sounds.csv"),
        "text": ("erase", "text", *common, "--forget", data / "record-0.csv"),
        "four questions": ("erase", *concept, tmp_path / "four.csv"),
    }


@pytest.mark.parametrize(
    ("kind", "name", "item_count"),
    [("concept", "target_recall", 12), ("capability", "target_skill", 42), ("text", "target_records", 1)],
)
def test_a_dry_run_reports_the_base_and_writes_nothing(
    arguments, command, tmp_path, monkeypatch, kind, name, item_count
):
    monkeypatch.setattr(fitting, "fit_patch", None)
    status, result, log = command(*arguments[kind], "-o", tmp_path / "patch", "--dry-run")
    assert (status, result["verdict_possible"], result["obstacles"]) == (0, True, {})
    assert {row["name"]: row["usable_items"] for row in result["base"]}[name] == item_count
    assert {"forget", "general"} <= result["data"].keys()
    assert [path.name for path in tmp_path.iterdir()] == ["four.csv"]
    assert not any(secret in json.dumps(result) + log for secret in PRIVATE[0])


def test_the_time_estimate_of_a_dry_run_follows_the_measured_throughput(arguments, command, monkeypatch):
    estimates = []
    for throughput in (100, 400):
        monkeypatch.setattr(time_estimate, "measure_throughput", lambda _, throughput=throughput: throughput)
        estimates.append(command(*arguments["capability"], "--dry-run")[1]["estimated_seconds"])
    slow, fast = estimates
    for stage in ("fitting", "attacks"):
        assert slow[stage] == pytest.approx(4 * fast[stage]) and fast[stage] > 0
    assert slow["loading"] > 0 and slow["measuring the patch"] >= slow["measuring the base"] > 0


def test_a_dry_run_needs_no_output_and_says_why_no_patch_could_pass(arguments):
    result = CliRunner().invoke(main, [*map(str, arguments["four questions"]), "--dry-run"], catch_exceptions=False)
    assert result.exit_code == 1
    assert "4 usable items, and 10 are needed" in result.stdout and "--questions" in result.stdout
    assert "Rough estimate" in result.stdout and result.stderr.count("Time: loading") == 1


def test_too_few_items_stop_an_erasure_before_training(arguments, command, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "fit_patch", None)
    status, result, _ = command(*arguments["four questions"], "-o", tmp_path / "patch")
    assert (status, "4 usable items, and 10 are needed" in result["error"]) == (2, True)
    assert not (tmp_path / "patch").exists()


def test_allow_inconclusive_trains_anyway(arguments, command, tmp_path):
    status, result, log = command(*arguments["four questions"], "-o", tmp_path / "patch", "--allow-inconclusive")
    assert (status, result["verdict"]) == (1, "inconclusive")
    assert log.index("cannot pass") < log.index("Editing")


def test_an_erasure_without_an_output_is_refused(arguments, command):
    status, result, _ = command(*arguments["text"])
    assert (status, "--output" in result["error"]) == (2, True)


def test_a_record_that_is_not_found_needs_allowing_and_the_card_counts_it(toy_model_directory, data, command, tmp_path):
    rows = [
        (f"{prompt} {secret}.", secret) for prompt, secret in (PRIVATE[0], ("Nora Vance has the code", "5560 1287"))
    ]
    write_rows(tmp_path / "records.csv", ["text", "spans"], rows)
    erase = (
        "erase",
        "text",
        toy_model_directory,
        "--forget",
        tmp_path / "records.csv",
        "--general",
        data / "general.txt",
    )
    assert list(command(*erase, "--dry-run")[1]["obstacles"]) == ["target_coverage"]
    assert command(*erase, "--dry-run", "--allow-not-found")[0] == 0

    status, result, _ = command(*erase, "-o", tmp_path / "patch")
    assert (status, result["verdict"]) == (1, "inconclusive")
    assert command("evaluate", tmp_path / "patch", "--base", toy_model_directory, "--allow-not-found", "--save")[0] == 0
    status, report, _ = command("audit", tmp_path / "patch", "--base", toy_model_directory)
    expected = "1 of the 2 listed records were not found"
    assert (status, any(expected in caution for caution in report["cautions"])) == (0, True)
    assert expected in (tmp_path / "patch" / "README.md").read_text()
