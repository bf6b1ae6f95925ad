"""`evaluate --save` appends to a patch's evidence, so that publishing and audits still see an earlier failure."""

import json
import shutil
from pathlib import Path

import pytest
from support.hub import serve_hub
from support.toy_model import GENERAL, ZORBLAND, list_fact_questions, write_rows

import patchkit
from patchkit.api import preparation
from patchkit.data.records import Text
from patchkit.publishing.bundle import write_evidence

RELEASED_FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1" / "computed"


@pytest.fixture
def patch(concept_patch, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "read_builtin_text", lambda: [*map(Text, GENERAL)])  # The model knows no English.
    return shutil.copytree(concept_patch.folder, tmp_path / "patch")


def test_a_passing_evaluation_does_not_replace_a_failed_one(patch, toy_model_directory, data, command, tmp_path):
    write_rows(tmp_path / "lost.csv", ["question", "answer"], list_fact_questions("Zorbland", ZORBLAND))
    options = {"base": toy_model_directory, "questions": data / "zorbland.csv"}
    assert patchkit.evaluate(patch, **options, keep_questions=tmp_path / "lost.csv", save=True).verdict == "failed"
    options["keep_questions"] = data / "meridor.csv"
    assert patchkit.evaluate(patch, **options).verdict == "passed"

    saved = patchkit.evaluate(patch, **options, save=True)
    assert (saved.verdict, [run["verdict"] for run in saved.evaluation["history"]]) == ("failed", ["passed", "failed"])
    assert saved.evaluation == json.loads((patch / "evaluation.json").read_text())
    report = patchkit.audit(patch, base=toy_model_directory)
    assert (report.intact, report.ok) == (True, False)
    card = (patch / "README.md").read_text()
    assert "Unvalidated" in card and "In evaluation 2" in card and "### History" in card
    with serve_hub(tmp_path / "home"):
        status, result, _ = command("publish", patch, "me/patch")
    assert (status, "its verdict is failed" in result["error"]) == (2, True)


@pytest.mark.parametrize("replacement", [None, "{}"])
def test_evidence_that_was_removed_or_edited_is_not_saved_over(patch, toy_model_directory, data, replacement):
    (patch / "evaluation.json").unlink()
    if replacement:
        (patch / "evaluation.json").write_text(replacement)
    with pytest.raises(patchkit.PatchkitError, match="restore it"):
        patchkit.evaluate(patch, base=toy_model_directory, data=data, save=True)


@pytest.mark.parametrize("method", ["pisces", "scalpel", "fpga"])
def test_a_released_patch_keeps_its_verdict_and_its_audit_names_the_policy(method):
    stored = json.loads((RELEASED_FIXTURES / method / "evaluation.json").read_text())
    report = patchkit.audit(RELEASED_FIXTURES / method, skip_base=True)
    assert (report.erasures[0].verdict, report.ok) == (stored["verdict"], stored["verdict"] == "passed")
    assert any("gate policy 1" in caution for caution in report.cautions)


def test_evidence_of_the_first_policy_is_reproduced_without_the_current_gates(
    patch, concept_patch, toy_model_directory, data
):
    evaluation = concept_patch.evaluation
    names = ("target_recall", "neighbour_recall", "perplexity")
    stored = {name: evaluation[name] for name in ("patch", "verdict", "not_run", "notes")} | {"version": 1}
    for member in ("gates", "measurements"):
        stored[member] = [entry for entry in evaluation[member] if entry["name"] in names]
    recipe = json.loads((patch / "recipe.json").read_text())
    recipe["gates"]["stress"] = {"max": -1}  # Every attack fails, and the first policy ran none.
    write_evidence(patch, concept_patch.patch, recipe, stored)
    report = patchkit.audit(patch, base=toy_model_directory, reproduce=True, data=data)
    details = {check.name: check.detail for check in report.efficacy}
    assert (report.ok, details["figures"]) == (True, "all 3 repeated measurements agree")
    assert details["current policy"].endswith("failed")
