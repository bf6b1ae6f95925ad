import json
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import patchkit
from patchkit.cli.remedies import list_remedies
from patchkit.patch.schema import list_validation_errors


@pytest.fixture
def run_erase(command, toy_model_directory, data, tmp_path):
    def run(*extra, model=toy_model_directory):
        files = ("--forget", data / "zorbland.txt", "--keep", data / "meridor.txt", "--general", data / "general.txt")
        return command("erase", "concept", model, "--name", "Zorbland", *files, "-o", tmp_path / "patch", *extra)

    return run


def test_erase_apply_and_audit(run_erase, command, toy_model_directory, data, tmp_path):
    status, result, log = run_erase("--questions", data / "zorbland.csv", "--keep-questions", data / "meridor.csv")
    assert (status, result["verdict"]) == (0, "passed")
    assert "Device: " in log
    for name in ("patch", "recipe", "evaluation"):
        assert not list_validation_errors(json.loads((tmp_path / "patch" / f"{name}.json").read_text()), name)
    assert command("apply", tmp_path / "patch", "--base", toy_model_directory, "-o", tmp_path / "model")[0] == 0
    for target in ("patch", "model"):
        assert command("audit", tmp_path / target, "--base", toy_model_directory)[0] == 0


def test_a_patch_that_fails_is_written_and_exits_with_1(run_erase, data, tmp_path):
    status, result, _ = run_erase("--questions", data / "meridor.csv", "--keep-questions", data / "meridor.csv")
    assert (status, result["verdict"]) == (1, "failed")
    assert json.loads((tmp_path / "patch" / "evaluation.json").read_text())["verdict"] == "failed"
    assert "Add --forget data that covers what survived." in list_remedies(result["evaluation"])


def test_an_existing_directory_is_not_overwritten(run_erase, tmp_path):
    (tmp_path / "patch").mkdir()
    status, result, _ = run_erase()
    assert status == 2
    assert "already exists" in result["error"]


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (lambda directory: [path.unlink() for path in directory.glob("tokenizer*")], "tokenizer"),
        (
            lambda directory: (directory / "config.json").write_text('{"model_type": "bert"}'),
            "not a whole language model",
        ),
        (
            lambda directory: (directory / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1}'),
            "Cannot load",
        ),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"cut"), "not a whole safetensors"),
    ],
)
def test_an_unusable_model_exits_with_2_and_leaves_nothing(
    run_erase, toy_model_directory, tmp_path, corrupt_model, message
):
    model = shutil.copytree(toy_model_directory, tmp_path / "base")
    corrupt_model(model)
    status, result, _ = run_erase(model=model)
    assert status == 2
    assert message in result["error"]
    assert not (tmp_path / "patch").exists()


def test_a_missing_device_is_explained(run_erase):
    assert "Cannot use the device" in run_erase("--device", "cuda:99")[1]["error"]


@pytest.mark.parametrize(("method", "message"), [("piscse", "did you mean 'pisces'"), ("pisces", "[compute] extra")])
def test_without_torch_a_recipe_is_still_checked_and_the_extra_is_named(
    toy_model_directory, data, tmp_path, method, message
):
    recipe = {
        "name": "A",
        "method": method,
        "model": str(toy_model_directory),
        "data": {"forget": str(data / "zorbland.txt")},
    }
    (tmp_path / "r.json").write_text(json.dumps(recipe))
    script = "import sys; sys.modules['torch'] = None; from patchkit.cli import main; main()"
    run = subprocess.run(
        [sys.executable, "-c", script, "compute", "r.json", "-o", "p"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 2
    assert message in run.stderr


def test_a_resolved_recipe_computes_the_same_patch(concept_patch, command, toy_model_directory, data, tmp_path):
    recipe = concept_patch.folder / "recipe.json"
    _, result, _ = command(
        "compute", recipe, "--model", toy_model_directory, "--data", data, "--device", "cpu", "-o", tmp_path / "again"
    )
    assert result["id"] == concept_patch.patch.id


def test_evaluating_again_repeats_the_measurements_and_saving_keeps_the_id(
    concept_patch, command, toy_model_directory, data, tmp_path
):
    copy = shutil.copytree(concept_patch.folder, tmp_path / "copy")
    assert "--data" in command("evaluate", copy, "--base", toy_model_directory)[1]["error"]
    repeated = patchkit.evaluate(copy, base=toy_model_directory, data=data, save=True, device="cpu")
    assert all(
        measurement in repeated.evaluation["measurements"] for measurement in concept_patch.evaluation["measurements"]
    )
    assert repeated.evaluation["history"][0]["measurements"] == concept_patch.evaluation["measurements"]
    assert patchkit.load(copy).id == concept_patch.patch.id
    assert command("audit", copy, "--base", toy_model_directory)[0] == 0


def test_a_model_is_measured_like_the_patch_that_made_it(concept_patch, toy_model_directory, data, tmp_path):
    patchkit.apply([concept_patch.folder], toy_model_directory, tmp_path / "model")
    options = {"base": toy_model_directory, "questions": data / "zorbland.csv", "keep_questions": data / "meridor.csv"}
    model, patch = (patchkit.evaluate(target, **options) for target in (tmp_path / "model", concept_patch.folder))
    assert model.evaluation["measurements"] == patch.evaluation["measurements"]


def test_an_adapter_for_a_bf16_base_is_also_gated_unmerged(make_patch, toy_model_directory, tmp_path):
    base = shutil.copytree(toy_model_directory, tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(toy_model_directory, dtype=torch.bfloat16).save_pretrained(base)
    gates = make_patch("fpga", {"forget": "record-0.csv"}, model=base).evaluation["gates"]
    assert {gate["name"] for gate in gates if gate["outcome"] == "passed"} >= {
        "target_records",
        "unmerged_target_records",
    }


@pytest.mark.parametrize("name", ["concept_patch", "capability_patch", "text_patch"])
def test_every_method_s_patch_reproduces(request, toy_model_directory, data, name):
    report = patchkit.audit(request.getfixturevalue(name).folder, base=toy_model_directory, reproduce=True, data=data)
    results = {check.name: check.held for check in report.efficacy}
    assert results["figures"] is results["recomputation"] is True
    covered = [check.detail for check in report.efficacy if check.name == "coverage" and check.held]
    assert covered == (["1 of the 1 records in record-0.csv were listed for erasure"] if name == "text_patch" else [])


def test_reproduction_catches_fabricated_measurements(concept_patch, toy_model_directory, data, tmp_path):
    from patchkit.publishing.bundle import write_evidence

    copy = shutil.copytree(concept_patch.folder, tmp_path / "copy")
    evaluation = json.loads((copy / "evaluation.json").read_text())
    evaluation["measurements"][0]["score"] |= {"n": 500, "count": 0, "value": 0.0}
    write_evidence(copy, concept_patch.patch, evaluation=evaluation)
    report = patchkit.audit(copy, base=toy_model_directory, reproduce=True, data=data)
    assert [check.name for check in report.efficacy if check.held is False] == ["figures"]


@pytest.mark.parametrize(("release", "expected"), [(patchkit.__version__, False), ("0.0.1", None)])
def test_other_deltas_fail_only_under_the_release_that_made_the_patch(
    text_patch, toy_model_directory, tmp_path, release, expected
):
    from patchkit.publishing.bundle import write_evidence

    copy = shutil.copytree(text_patch.folder, tmp_path / "copy")
    shutil.copytree(text_patch.folder.with_name("patch.private"), tmp_path / "copy.private")
    statement, recipe = (json.loads((copy / name).read_text()) for name in ("provenance.json", "recipe.json"))
    statement["predicate"]["runDetails"]["builder"]["version"]["patchkit"] = release
    (copy / "provenance.json").write_text(json.dumps(statement))
    write_evidence(copy, text_patch.patch, recipe | {"settings": recipe["settings"] | {"objective": "ga", "steps": 1}})
    checks = {check.name: check for check in patchkit.audit(copy, base=toy_model_directory, reproduce=True).efficacy}
    assert (checks["figures"].held, checks["recomputation"].held) == (True, expected)
    assert expected is False or "patchkit 0.0.1" in checks["recomputation"].detail


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["concept_patch", "capability_patch", "text_patch"])
def test_cuda_reaches_the_same_verdict_as_the_cpu(request, toy_model_directory, data, name):
    outcome = request.getfixturevalue(name)
    assert (
        patchkit.evaluate(outcome.folder, base=toy_model_directory, data=data, device="cuda").verdict == outcome.verdict
    )
