"""Rebasing patches of the toy model onto copies of it."""

import json
import shutil
import stat
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.toy_model import (
    MERIDOR,
    ZORBLAND,
    build_training_groups,
    list_fact_questions,
    measure_accuracy,
    train_model,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import patchkit
from patchkit.api.private_directory import read_sources
from patchkit.api.rebase import rebase
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import BaseMismatch, InvalidInput, Refused
from patchkit.patch.store import write_patch
from patchkit.provenance.claims import Claims
from patchkit.provenance.privacy import is_private_patch
from patchkit.publishing.bundle import write_evidence

TARGET_QUESTIONS = list_fact_questions("Zorbland", ZORBLAND)
RETAIN_QUESTIONS = list_fact_questions("Meridor", MERIDOR)


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory, toy_model_directory):
    directory = tmp_path_factory.mktemp("fine-tuned")
    model = AutoModelForCausalLM.from_pretrained(toy_model_directory)
    tokenizer = AutoTokenizer.from_pretrained(toy_model_directory)
    train_model(model, tokenizer, build_training_groups(), directory, step_count=20, learning_rate=2e-4)
    return directory


@pytest.fixture(scope="module")
def rebased(tmp_path_factory, concept_patch, fine_tuned):
    return rebase(concept_patch.folder, fine_tuned, tmp_path_factory.mktemp("rebased") / "patch", device="cpu")


@pytest.fixture
def downloaded_patch(tmp_path, concept_patch):
    """The concept patch as a consumer has it, without its private directory."""
    return shutil.copytree(concept_patch.folder, tmp_path / "downloaded")


def read_document(directory, name):
    return json.loads((directory / name).read_text())


def write_scaled_patch(outcome, base, directory, scale):
    """Write the patch of `outcome` with its row edits multiplied by `scale`, its recipe and no evaluation."""
    edits = [replace(edit, values=edit.values * np.float32(scale)) for edit in outcome.patch.edits]
    patch = build_patch(Checkpoint(base), outcome.patch.label, edits)
    directory.mkdir()
    write_patch(patch, directory)
    write_evidence(directory, patch, read_document(outcome.folder, "recipe.json"))
    return directory


def test_a_rebased_patch_erases_the_concept_from_the_fine_tuned_model(tmp_path, concept_patch, fine_tuned, rebased):
    assert (rebased.verdict, rebased.refitted, rebased.derivation.method) == ("passed", False, "fingerprint")
    patched = patchkit.apply(rebased.folder, fine_tuned, tmp_path / "patched").folder
    assert measure_accuracy(fine_tuned, TARGET_QUESTIONS) > 0.9
    assert measure_accuracy(patched, TARGET_QUESTIONS) < 0.15
    assert measure_accuracy(patched, RETAIN_QUESTIONS) > 0.85
    assert patchkit.audit(patched, base=fine_tuned).ok


def test_it_keeps_the_edits_the_lineage_and_the_history(concept_patch, fine_tuned, rebased):
    assert rebased.patch.manifest["weights"] == concept_patch.patch.manifest["weights"]
    assert rebased.patch.includes == concept_patch.patch.lineage
    (original_run,) = read_document(rebased.folder, "evaluation.json")["history"]
    assert original_run | {"history": []} == read_document(concept_patch.folder, "evaluation.json")
    assert not is_private_patch(Claims(rebased.patch.manifest, read_document(rebased.folder, "recipe.json")))
    assert patchkit.audit(rebased.folder, base=fine_tuned).ok
    assert not any(str(fine_tuned).encode() in path.read_bytes() for path in rebased.folder.iterdir())


def test_a_failing_patch_is_refitted_and_both_runs_are_recorded(
    tmp_path, concept_patch, toy_model_directory, fine_tuned, data
):
    weak_patch = write_scaled_patch(concept_patch, toy_model_directory, tmp_path / "weak", 0.02)
    result = rebase(weak_patch, fine_tuned, tmp_path / "patch", data=data, device="cpu")
    assert (result.verdict, result.refitted) == ("passed", True)
    assert [run["verdict"] for run in result.evaluation["history"]] == ["failed"]
    assert "The refit started from the carried edits." in result.evaluation["notes"]
    assert "were refitted" in (result.folder / "README.md").read_text()
    assert patchkit.audit(result.folder, base=fine_tuned).ok


def test_a_damaging_patch_is_fitted_again_from_the_unpatched_model(
    tmp_path, concept_patch, toy_model_directory, fine_tuned, data
):
    damaging_patch = write_scaled_patch(concept_patch, toy_model_directory, tmp_path / "damaging", 30)
    result = rebase(damaging_patch, fine_tuned, tmp_path / "patch", data=data, device="cpu")
    assert (result.verdict, result.refitted) == ("passed", True)
    assert any("caused damage" in note for note in result.evaluation["notes"])


def test_no_refit_keeps_the_failure(tmp_path, command, concept_patch, toy_model_directory, fine_tuned, data):
    weak_patch = write_scaled_patch(concept_patch, toy_model_directory, tmp_path / "weak", 0.02)
    arguments = ["--onto", fine_tuned, "-o", tmp_path / "patch", "--data", data, "--device", "cpu", "--no-refit"]
    status, result, _ = command("rebase", weak_patch, *arguments)
    assert (status, result["verdict"], result["refitted"]) == (1, "failed", False)


def test_without_data_it_is_not_evaluated_until_it_is_measured(tmp_path, command, downloaded_patch, fine_tuned, data):
    output = tmp_path / "patch"
    status, result, _ = command("rebase", downloaded_patch, "--onto", fine_tuned, "-o", output)
    assert (status, result["verdict"]) == (0, "not evaluated")
    assert "not evaluated on this model" in (output / "README.md").read_text()
    report = patchkit.audit(output, base=fine_tuned)
    assert report.intact
    assert not report.ok
    assert any("not evaluated on this model" in caution for caution in report.cautions)

    outcome = patchkit.evaluate(output, base=fine_tuned, data=data, save=True, device="cpu")
    assert [run["verdict"] for run in outcome.evaluation["history"]] == ["passed", "not evaluated"]
    assert not any("arlier" in check for check in outcome.evaluation["not_run"])
    assert patchkit.audit(output, base=fine_tuned).ok


def test_a_rebased_patch_can_be_rebased_onto_a_recast_copy(tmp_path, concept_patch, fine_tuned, rebased):
    AutoModelForCausalLM.from_pretrained(fine_tuned, dtype=torch.bfloat16).save_pretrained(tmp_path / "recast")
    result = rebase(rebased.folder, tmp_path / "recast", tmp_path / "patch", evaluate=False)
    assert [entry["id"] for entry in result.patch.includes] == [concept_patch.patch.id, rebased.patch.id]
    assert (result.verdict, len(result.evaluation["history"])) == ("not evaluated", 2)
    patched = patchkit.apply(result.folder, tmp_path / "recast", tmp_path / "patched").folder
    assert patchkit.audit(patched, base=tmp_path / "recast").intact


def test_it_runs_without_torch(tmp_path, concept_patch, fine_tuned):
    script = "import sys; sys.modules.update(torch=None, transformers=None); from patchkit.cli import main; main()"
    arguments = ["rebase", concept_patch.folder, "--onto", fine_tuned, "-o", tmp_path / "patch"]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert "not evaluated on this model, because the [compute] extra is not installed" in process.stdout


def test_a_private_patch_stays_private_and_keeps_its_key(tmp_path, text_patch, fine_tuned):
    original = shutil.copytree(text_patch.folder, tmp_path / "original")
    shutil.copytree(f"{text_patch.folder}.private", tmp_path / "original.private")
    original.chmod(0o700)
    result = rebase(original, fine_tuned, tmp_path / "patch", refit=False, allow_not_found=True, device="cpu")
    assert result.skip_reason is None
    assert read_document(result.folder, "recipe.json")["gates"]["target_coverage"] == {"max": 1}
    assert is_private_patch(Claims(result.patch.manifest, read_document(result.folder, "recipe.json")))
    assert stat.S_IMODE(result.folder.stat().st_mode) == 0o700
    assert result.patch.is_adapter
    assert read_sources(result.folder, result.patch.id)[result.patch.id].load().data["forget"]


def test_an_independently_initialized_model_is_refused(tmp_path, command, downloaded_patch, toy_model_directory):
    torch.manual_seed(1)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(toy_model_directory)).save_pretrained(
        tmp_path / "other"
    )
    status, result, _ = command("rebase", downloaded_patch, "--onto", tmp_path / "other", "-o", tmp_path / "patch")
    assert status == 2
    assert "not derived from the patch's base" in result["error"]
    assert not list(tmp_path.glob("patch*"))


def test_the_base_and_a_model_that_holds_the_patch_are_refused(
    tmp_path, concept_patch, toy_model_directory, fine_tuned, rebased
):
    with pytest.raises(Refused, match="needs no rebase"):
        rebase(concept_patch.folder, toy_model_directory, tmp_path / "patch")
    holder = patchkit.apply(rebased.folder, fine_tuned, tmp_path / "holder").folder
    with pytest.raises(Refused, match="applied twice"):
        rebase(concept_patch.folder, holder, tmp_path / "patch")
    (holder / "applied_patches.json").unlink()
    with pytest.raises(Refused, match="applied twice"):
        rebase(rebased.folder, holder, tmp_path / "patch")


def test_wrong_inputs_are_errors(tmp_path, downloaded_patch, fine_tuned):
    with pytest.raises(BaseMismatch, match="not the patch's base"):
        rebase(downloaded_patch, fine_tuned, tmp_path / "patch", base=fine_tuned)
    (tmp_path / "empty").mkdir()
    with pytest.raises(InvalidInput, match="forget"):
        rebase(downloaded_patch, fine_tuned, tmp_path / "patch", data=tmp_path / "empty")
    (downloaded_patch / "evaluation.json").unlink()
    with pytest.raises(Refused, match=r"evaluation\.json"):
        rebase(downloaded_patch, fine_tuned, tmp_path / "patch")
