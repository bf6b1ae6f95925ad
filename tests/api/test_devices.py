"""Computing on accelerators, against the CPU. The simulated ones run everywhere."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import subject_model
from support.devices import requires_cuda
from support.model_cache import get_cached_model
from support.passing import build_passing_recipe
from support.people_model import write_table
from support.reproducibility import build_default_recipe, compute_cosine_similarity
from support.spread import halved
from support.toy_model import GENERAL, list_sound_pairs
from transformers import AutoModelForCausalLM

import patchkit
from patchkit.checkpoint.resolve import resolve_model
from patchkit.runtime import loading
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import encode_passages, encode_text

PATCHES = ["concept_patch", "capability_patch", "text_patch"]
# Every operation of a simulated device passes through Python, so training is short.
SHORT_SETTINGS = {"concept_patch": {}, "capability_patch": {"steps": 3}, "text_patch": {"steps": 4, "lookalikes": 8}}

# Enough for loss terms and finiteness checks, and not for parameters or activations.
MAX_STEP_WAITS = 16
MAX_STEP_BYTES = 1024

requires_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@pytest.fixture(scope="module")
def simulated_runs(request, tmp_path_factory, toy_model_directory, concept_patch, capability_patch, text_patch):
    """A directory of recipes and their patches from two simulated devices, and the transfer counts of each job."""
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot take a backend written in Python")
    directory = tmp_path_factory.mktemp("simulated")
    commands = {}
    for name, outcome in zip(PATCHES, (concept_patch, capability_patch, text_patch), strict=True):
        (directory / f"{name}.json").write_text(
            json.dumps(build_default_recipe(outcome, toy_model_directory) | {"settings": SHORT_SETTINGS[name]})
        )
        commands[name] = ["compute", f"{name}.json", "-o", name]
    commands["bf16"] = ["float64", "compute", "text_patch.json", "-o", "bf16", "--dtype", "bfloat16"]
    people_model = get_cached_model(request.config, subject_model.train_subject_model)
    write_table(directory / "people.csv", subject_model.LISTED)
    recipe = {"name": "People", "method": "subject", "data": {"forget": "people.csv", "general": "general.txt"}}
    (directory / "general.txt").write_text("\n".join(GENERAL))
    (directory / "people.json").write_text(json.dumps(recipe | {"settings": {"steps": 3}}))
    commands["people"] = ["float64", "compute", "people.json", "--model", str(people_model), "-o", "people"]
    for count in (40, 400):
        questions = [{"question": prompt, "answer": right} for prompt, right, _ in list_sound_pairs()[:count]]
        (directory / f"{count}.json").write_text(json.dumps(questions))
        commands[count] = [
            "evaluate",
            str(toy_model_directory),
            "--base",
            str(toy_model_directory),
            "--questions",
            f"{count}.json",
        ]
        commands[count] += ["--private", f"{count}.private"]
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    run = subprocess.run(
        [sys.executable, "-m", "support.spread", *map(json.dumps, commands.values())],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    return directory, dict(zip(commands, map(json.loads, run.stdout.splitlines()[1::2]), strict=True))


@pytest.mark.parametrize("name", PATCHES)
def test_a_model_sharded_over_two_strict_devices_gives_the_cpu_s_patch(simulated_runs, concept_patch, tmp_path, name):
    directory, _ = simulated_runs
    cpu = (
        patchkit.compute(directory / f"{name}.json", tmp_path / "patch", device="cpu")
        if SHORT_SETTINGS[name]
        else concept_patch
    )
    assert compute_cosine_similarity(cpu.patch, patchkit.load(directory / name)) > 0.99


def test_half_precision_trains_in_the_same_direction(simulated_runs):
    assert (
        compute_cosine_similarity(*(patchkit.load(simulated_runs[0] / name) for name in ("text_patch", "bf16"))) > 0.7
    )


def test_the_host_does_not_synchronize_for_each_item(simulated_runs):
    _, counts = simulated_runs
    assert 0 < counts[400]["waits"] < 2 * counts[40]["waits"]


@pytest.mark.parametrize("name", ["concept_patch", "capability_patch", "bf16", "people"])
def test_a_training_step_reads_only_a_few_scalars_from_the_device(simulated_runs, name):
    counts = simulated_runs[1][name]
    # Some intervals also hold a validation, which saves the parameters.
    assert 0 < min(counts["step_waits"]) <= MAX_STEP_WAITS
    assert min(counts["step_bytes"]) <= MAX_STEP_BYTES


@requires_cuda
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.5)])
def test_cuda_scores_and_generates_as_the_cpu_does(toy_model_directory, toy_lm, dtype, tolerance):
    models = toy_lm, loading.load_language_model(resolve_model(toy_model_directory), device="cuda", dtype=dtype)
    samples, prompts = (
        encode_passages(toy_lm, GENERAL),
        [encode_text(toy_lm, prompt) for prompt, *_ in list_sound_pairs()],
    )
    scores = (torch.cat([prediction.log_probs for prediction in predict_targets(lm, samples)]) for lm in models)
    torch.testing.assert_close(*scores, atol=tolerance, rtol=0)
    assert generate_tokens(models[0], prompts, 2) == generate_tokens(models[1], prompts, 2)


@requires_cuda
@pytest.mark.parametrize("name", PATCHES)
def test_cuda_holds_the_same_patched_bytes_as_the_cpu(request, toy_model_directory, toy_lm, name):
    patch, gpu = (
        request.getfixturevalue(name).patch,
        loading.load_language_model(resolve_model(toy_model_directory), device="cuda"),
    )
    with apply_edits_temporarily(toy_lm.model, patch.edits, patch.base), patchkit.applied(gpu.model, patch):
        assert all(map(torch.equal, toy_lm.model.parameters(), (weight.cpu() for weight in gpu.model.parameters())))


@requires_cuda
@pytest.mark.parametrize("name", PATCHES)
def test_cuda_computes_the_cpu_s_patch(request, toy_model_directory, tmp_path, name):
    cpu = request.getfixturevalue(name)
    gpu = patchkit.compute(
        build_default_recipe(cpu, toy_model_directory), tmp_path / "patch", device="cuda", dtype="float32"
    )
    assert compute_cosine_similarity(cpu.patch, gpu.patch) > 0.9


@pytest.mark.parametrize("method", ["pisces", "scalpel", "fpga"])
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", "float32"),
        pytest.param("cuda", "float32", marks=requires_cuda),
        pytest.param("cuda", "bfloat16", marks=requires_cuda),
    ],
)
def test_a_patch_passes_on_each_device(toy_model_directory, data, tmp_path, method, device, dtype):
    recipe = build_passing_recipe(method, data, tmp_path)
    outcome = patchkit.compute(recipe, tmp_path / "patch", model=toy_model_directory, device=device, dtype=dtype)
    assert outcome.passed, [gate for gate in outcome.evaluation["gates"] if gate["outcome"] != "passed"]


@requires_cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cuda_stress_tests_agree_with_the_cpu(toy_model_directory, text_patch, tmp_path, dtype):
    def run_stress_tests(device, dtype):
        options = {"private": tmp_path / device, "device": device, "dtype": dtype}
        evaluation = patchkit.evaluate(text_patch.folder, base=toy_model_directory, stress=True, **options).evaluation
        return {item["name"]: item["score"] for item in evaluation["measurements"] if item["role"] == "stress"}

    expected = run_stress_tests("cpu", "float32")
    assert {"relearning", "stress_4_bit", "stress_sampled"} <= expected.keys()
    assert run_stress_tests("cuda", dtype) == expected


@requires_two_gpus
@pytest.mark.parametrize("name", PATCHES)
def test_a_model_sharded_over_two_gpus_gives_the_cpu_s_patch(
    request, toy_model_directory, toy_lm, tmp_path, monkeypatch, name
):
    # By default, accelerate would put so small a model on one GPU.
    cpu, load = request.getfixturevalue(name), AutoModelForCausalLM.from_pretrained
    placement = {"device_map": halved(toy_lm.model, 0, 1)}
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: load(*a, **k | placement))
    gpu = patchkit.compute(build_default_recipe(cpu, toy_model_directory), tmp_path / "patch", device="auto")
    assert gpu.verdict == cpu.verdict
    assert compute_cosine_similarity(cpu.patch, gpu.patch) > 0.9
