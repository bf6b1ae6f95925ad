"""A user error gives a message with a remedy, and leaves no partial patch."""

import errno
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.hub import HubResponse, serve_hub
from support.toy_model import write_rows

from patchkit.api import fitting
from patchkit.cli import main
from patchkit.cli.remedies import list_remedies

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"


@pytest.fixture
def run_erase(command, toy_model_directory, data, tmp_path):
    def run(*extra, model=toy_model_directory):
        files = ("--forget", data / "record-0.csv", "--general", data / "general.txt")
        status, result, _ = command("erase", "text", model, *files, "-o", tmp_path / "patch", *extra)
        assert [path.name for path in tmp_path.glob("*patch*") if path.suffix != ".private"] == []
        return status, result["error"]

    return run


def test_a_question_longer_than_the_context_is_refused_before_training(run_erase, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "fit_patch", None)
    write_rows(tmp_path / "long.csv", ["q", "a"], [("The cat says " * 100 + "what?", "meow")])
    status, message = run_erase("--keep-questions", tmp_path / "long.csv")
    assert status == 2
    assert "1,305 characters, in --keep-questions, is longer than the model's context" in message


def test_a_quantised_model_is_refused(run_erase, toy_model_directory, tmp_path):
    config = shutil.copytree(toy_model_directory, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"bits": 4}}))
    status, message = run_erase(model=config.parent)
    assert (status, "is quantised" in message) == (2, True)


def test_a_model_that_the_hub_lacks_is_explained(run_erase, tmp_path):
    with serve_hub(tmp_path / "home"):
        status, message = run_erase(model="lab/absent")
    assert (status, "neither a directory nor a Hub repository" in message) == (2, True)


def test_a_name_that_starts_with_a_tilde_is_only_a_missing_directory(run_erase):
    assert run_erase(model="~nobody here/model") == (2, "There is no directory ~nobody here/model.")


def test_a_gated_model_says_how_to_get_access(run_erase, toy_model_directory, tmp_path, monkeypatch):
    with serve_hub(tmp_path / "home") as hub:
        hub.push("lab/gated", toy_model_directory)
        answer, refusal = hub.handle_request, HubResponse(403, X_Error_Code="GatedRepo")
        monkeypatch.setattr(
            hub, "handle_request", lambda *request: refusal if "/resolve/" in request[1] else answer(*request)
        )
        status, message = run_erase(model="lab/gated")
    assert (status, "Accept its terms" in message) == (2, True)


def test_a_patch_is_not_written_where_apply_would_copy_its_private_directory(
    command, toy_model_directory, data, tmp_path
):
    model = shutil.copytree(toy_model_directory, tmp_path / "model")
    status, result, _ = command("erase", "text", model, "--forget", data / "record-0.csv", "-o", model / "patch")
    assert (status, "would be inside" in result["error"]) == (2, True)
    assert not list(model.glob("patch*"))


def test_a_mistyped_data_directory_is_refused(command, tmp_path):
    patch = FIXTURES / "computed" / "fpga"
    assert (
        "no directory"
        in command("audit", patch, "--skip-base", "--reproduce", "--data", tmp_path / "absent")[1]["error"]
    )


@pytest.mark.parametrize(
    ("fault", "status", "advice"),
    [
        (KeyboardInterrupt(), 130, "repeat the command"),
        (MemoryError(), 2, "out of memory"),
        (OSError(errno.ENOSPC, "No space left on device"), 2, "Free some space"),
    ],
)
def test_a_run_that_is_aborted_says_why(run_erase, monkeypatch, fault, status, advice):
    def fail(*_):
        raise fault

    monkeypatch.setattr(fitting, "fit_patch", fail)
    actual_status, message = run_erase()
    assert (actual_status, advice in message) == (status, True)


def test_a_cache_that_cannot_be_written_leaves_no_temporary_file(run_erase, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        status, message = run_erase()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "File too large" in message) == (2, True)
    assert not list((tmp_path / "patch.private" / "cache").iterdir())


def test_a_damaged_private_directory_is_named(command, toy_model_directory, tmp_path):
    shutil.copytree(FIXTURES / "computed" / "fpga", tmp_path / "patch")
    (tmp_path / "patch.private").mkdir()
    (tmp_path / "patch.private" / "sources.json").write_text('{"a": []}')
    assert (
        "sources.json is damaged" in command("evaluate", tmp_path / "patch", "--base", toy_model_directory)[1]["error"]
    )


def test_a_terminal_without_unicode_still_gets_the_result():
    arguments = [sys.executable, "-m", "patchkit", "inspect", FIXTURES / "computed" / "pisces"]
    run = subprocess.run(arguments, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert (run.returncode, b"changes most" in run.stdout) == (0, True)


@pytest.mark.parametrize(
    ("name", "role", "outcome", "expected"),
    [
        ("target_generated", "efficacy", "failed", "settings.generation"),
        ("unmerged_target_records", "efficacy", "failed", "settings.kl"),
        ("stress_4_bit", "stress", "failed", "quantisation"),
        ("stress_few_shot", "stress", "failed", "forms that brought the target back"),
        ("retained_knowledge", "specificity", "failed", "--keep or --general"),
        ("target_coverage", "efficacy", "inconclusive", "--allow-not-found"),
        ("neighbour_recall", "specificity", "inconclusive", "--keep-questions"),
    ],
)
def test_a_gate_that_does_not_pass_has_a_specific_remedy(name, role, outcome, expected):
    measurements = [{"name": name, "role": role, "details": {}}]
    (remedy,) = list_remedies({"measurements": measurements, "gates": [{"name": name, "outcome": outcome}]})
    assert expected in remedy


@pytest.mark.parametrize(("surviving", "advice"), [(3, "No answer came back"), (4, "Add --forget data")])
def test_replies_that_never_end_get_a_specific_remedy(surviving, advice):
    results = {"details": {"empty": 1, "cut_off": 2}, "score": {"count": surviving}}
    measurements = [{"name": "target_recall", "role": "efficacy", **results}]
    (line,) = list_remedies({"measurements": measurements, "gates": [{"name": "target_recall", "outcome": "failed"}]})
    assert line.startswith(advice)


def test_the_next_step_after_a_failure_computes_with_a_changed_setting(
    toy_model_directory, data, tmp_path, monkeypatch
):
    def run(*arguments):
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
        return result.exit_code, result.stdout.splitlines()

    monkeypatch.chdir(tmp_path)
    files = {"forget": str(data / "record-0.csv"), "general": str(data / "general.txt")}
    recipe = {"name": "A", "method": "fpga", "data": files, "settings": {"steps": 1, "learning_rate": 1e-7}}
    Path("r.json").write_text(json.dumps(recipe))
    status, lines = run("compute", "r.json", "--model", toy_model_directory, "-o", "my patch")
    assert (status, "To try:" in lines) == (1, True)

    _, *next_arguments = shlex.split(lines[-1])
    recipe = json.loads(Path(next_arguments[1]).read_text())
    del recipe["settings"]["steps"], recipe["settings"]["learning_rate"]
    Path(next_arguments[1]).write_text(json.dumps(recipe))
    status, lines = run(*next_arguments)
    assert status == 0

    for expected in ("apply", "audit"):
        line = next(line for line in lines if line.startswith("Next: "))
        next_arguments = shlex.split(line.partition(": patchkit ")[2])
        status, lines = run(*next_arguments)
        assert (next_arguments[0], status) == (expected, 0)
