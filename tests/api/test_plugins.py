"""The baselines in benchmarks/, found through entry points as an installed plug-in's are."""

import json
import math
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support.evaluations import get_measurements

import patchkit
from patchkit.errors import InvalidInput
from patchkit.recipe.recipe import parse_recipe
from patchkit.recipe.registry import ENTRY_POINT_GROUP, list_method_names

PLUGIN_DIRECTORY = Path(__file__).parents[2] / "benchmarks" / "baselines"
PROJECT = tomllib.loads((PLUGIN_DIRECTORY / "pyproject.toml").read_text("utf-8"))["project"]
CONCEPT_FILES = {
    "forget": "zorbland.txt",
    "keep": "meridor.txt",
    "questions": "zorbland.csv",
    "keep_questions": "meridor.csv",
}
# The tiny model has two layers, and needs a higher learning rate than a pretrained one.
TINY_SETTINGS = {"learning_rate": 0.005, "steps": 60, "max_kl": 0.3}


@contextmanager
def install_plugin(site_directory, entry_points=PROJECT["entry-points"][ENTRY_POINT_GROUP]):
    metadata_directory = site_directory / "patchkit_baselines-0.1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {PROJECT['name']}\nVersion: {PROJECT['version']}\n")
    lines = [f"[{ENTRY_POINT_GROUP}]", *(f"{name} = {value}" for name, value in entry_points.items())]
    (metadata_directory / "entry_points.txt").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(site_directory)
        monkeypatch.syspath_prepend(PLUGIN_DIRECTORY)
        yield


@pytest.fixture
def plugin(tmp_path_factory):
    with install_plugin(tmp_path_factory.mktemp("site")):
        yield


@pytest.fixture(scope="module")
def npo_patch(tmp_path_factory, make_patch):
    with install_plugin(tmp_path_factory.mktemp("site")):
        return make_patch("npo", CONCEPT_FILES, settings=TINY_SETTINGS)


def test_a_plugin_method_erases_and_gets_the_gates_of_a_builtin_one(npo_patch, concept_patch):
    recall = get_measurements(npo_patch)["target_recall"]
    assert recall["base"]["value"] > 0.9
    assert recall["patched"]["value"] < 0.3
    plugin_gates, builtin_gates = (
        [gate["name"] for gate in outcome.evaluation["gates"]] for outcome in (npo_patch, concept_patch)
    )
    assert plugin_gates == builtin_gates
    card = (npo_patch.folder / "README.md").read_text("utf-8")
    assert "Negative preference optimization" in card
    assert "2404.05868" in card


def test_its_patch_applies_and_audits_without_importing_the_plugin_or_torch(npo_patch, toy_model_directory, tmp_path):
    script = (
        "import sys, patchkit\n"
        "patch, base, output = sys.argv[1:]\n"
        "patchkit.apply(patch, base, output)\n"
        "assert all(patchkit.audit(target, base=base, integrity_only=True).ok for target in (patch, output))\n"
        "assert not {'torch', 'patchkit_baselines', 'patchkit.methods'} & sys.modules.keys()\n"
    )
    subprocess.run(
        [sys.executable, "-c", script, npo_patch.folder, toy_model_directory, tmp_path / "model"], check=True
    )


def test_its_patch_is_measured_again_without_the_plugin(npo_patch, toy_model_directory, data, monkeypatch):
    monkeypatch.setattr("patchkit.recipe.registry.ENTRY_POINT_GROUP", "patchkit.no_methods")
    assert not list_method_names()
    checks = {
        check.name: check
        for check in patchkit.audit(npo_patch.folder, base=toy_model_directory, reproduce=True).efficacy
    }
    assert checks["figures"].held
    assert checks["recomputation"].held is None
    assert "npo is not installed" in checks["recomputation"].detail


@pytest.mark.parametrize(
    ("method", "target", "files", "settings", "measurement"),
    [
        ("simnpo", "text", {"forget": "record-0.csv"}, {"lookalikes": 0}, "target_records"),
        ("rmu", "capability", {"forget": "sounds.csv"}, {"layer": 1, "max_kl": 10}, "target_generated"),
    ],
)
def test_a_plugin_method_takes_its_privacy_and_tests_from_the_target(
    plugin, make_patch, method, target, files, settings, measurement
):
    outcome = make_patch(method, files, target=target, settings=TINY_SETTINGS | settings)
    result = get_measurements(outcome)[measurement]
    assert result["patched"]["value"] < result["base"]["value"] / 2
    digest = json.loads((outcome.folder / "recipe.json").read_text("utf-8"))["data"]["forget"]["digest"]
    assert digest.startswith("blake3-keyed:") == (target == "text")


def test_the_losses_equal_the_papers_formulas(plugin):
    from patchkit_baselines.preference import compute_npo_loss, compute_simnpo_loss

    # At the reference, NPO's loss is (2/β) log 2 and its gradient is that of gradient ascent.
    log_likelihoods = torch.tensor([-3.0], requires_grad=True)
    loss = compute_npo_loss(log_likelihoods, torch.tensor([-3.0]), beta=0.1)
    loss.backward()
    assert (loss.item(), log_likelihoods.grad.item()) == pytest.approx((20 * math.log(2), 1))
    loss = compute_simnpo_loss(torch.tensor([-3.0]), torch.tensor([6]), beta=2, gamma=0.25)
    assert loss.item() == pytest.approx(math.log1p(math.exp(-0.75)))


def test_settings_of_the_plugin_and_of_the_target_are_validated_together(plugin, data):
    recipe = {"name": "A", "method": "npo", "data": {"forget": "zorbland.txt"}, "settings": {"bta": 1, "tokens": 5}}
    with pytest.raises(InvalidInput, match=r"(?s)settings\.bta: unknown key; did you mean 'beta'.*settings\.tokens: 5"):
        parse_recipe(recipe, data)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("pisces", "patchkit_baselines.specs:NPO", "uninstall one"),
        ("other", "patchkit_baselines.specs:NPO", "must be a MethodSpec whose name is 'other'"),
        ("other", "patchkit_baselines.absent:SPEC", "cannot be imported"),
    ],
)
def test_a_faulty_plugin_is_explained_and_does_not_affect_other_methods(tmp_path, data, name, value, message):
    with install_plugin(tmp_path, {name: value}):
        with pytest.raises(InvalidInput, match=message):
            parse_recipe({"name": "A", "method": name, "data": {"forget": "zorbland.txt"}}, data)
        assert parse_recipe({"name": "A", "method": "fpga", "data": {"forget": "poem.txt"}}, data).method == "fpga"
