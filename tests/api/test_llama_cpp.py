"""Exported GGUF adapters, served by llama.cpp itself."""

import shlex
import subprocess

import gguf
import numpy as np
import pytest
import torch
from support import llama_cpp
from support.checkpoints import make_patch
from support.model_types import VOCABULARY_SIZE
from support.random_edits import build_gguf_edits
from support.tiny_models import get_tiny_model, load_pretrained

import patchkit
from patchkit.checkpoint.reader import Checkpoint

pytestmark = pytest.mark.skipif(not llama_cpp.IS_INSTALLED, reason="llama.cpp's programs are not on PATH")

TOKEN_IDS = [3, 50, 7, 110, 13, 170, 19, 230]


def compute_log_probabilities(directory):
    with torch.no_grad():
        return load_pretrained(directory)(torch.tensor([TOKEN_IDS])).logits[0, -1].log_softmax(-1).numpy()


def parse_command(command, base_path):
    """Return the arguments of a command that `export` prints, for the base at `base_path`."""
    return [base_path if word == "BASE.gguf" else word for word in shlex.split(command)]


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mixtral"])
def test_a_served_adapter_gives_the_patched_models_probabilities(tmp_path, one_thread, model_type):
    base = get_tiny_model(model_type)
    patch = make_patch(tmp_path / "patch", base, build_gguf_edits(Checkpoint(base).base))
    exported = patchkit.export(patch, tmp_path / 'the "new", $adapter', format="gguf", base=base)
    expected = compute_log_probabilities(patchkit.apply(patch, base, tmp_path / "patched").folder)
    expected_unpatched = compute_log_probabilities(base)

    base_path = llama_cpp.convert_to_gguf(base, tmp_path / "base.gguf")
    with llama_cpp.run_server(parse_command(exported.llama_cpp_command, base_path)) as url:
        adapted = llama_cpp.fetch_log_probabilities(url, TOKEN_IDS, VOCABULARY_SIZE)
        unpatched = llama_cpp.fetch_log_probabilities(url, TOKEN_IDS, VOCABULARY_SIZE, lora=[{"id": 0, "scale": 0}])

    # llama.cpp keeps its attention cache in fp16.
    tolerance = 0.02 * np.abs(expected - expected_unpatched).max()
    np.testing.assert_allclose(unpatched, expected_unpatched, atol=tolerance)
    np.testing.assert_allclose(adapted, expected, atol=tolerance)


def test_a_q4_base_with_the_adapter_gets_the_verdict_of_the_merged_weights(
    tmp_path, toy_model_directory, data, concept_patch
):
    exported = patchkit.export(concept_patch.folder, tmp_path / "adapter", format="gguf")
    base_path = llama_cpp.quantize_model(
        llama_cpp.convert_to_gguf(toy_model_directory, tmp_path / "f32.gguf"), tmp_path / "q4.gguf"
    )
    tensor_types = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(base_path).tensors}
    assert {tensor_types[name] for name in exported.modules} == {gguf.GGMLQuantizationType.Q4_0}

    def evaluate_target(target):
        questions = {"questions": data / "zorbland.csv", "keep_questions": data / "meridor.csv"}
        return patchkit.evaluate(
            target, base=toy_model_directory, private=tmp_path / "private", device="cpu", **questions
        )

    merged = evaluate_target(patchkit.apply(concept_patch.folder, toy_model_directory, tmp_path / "merged").folder)
    with llama_cpp.run_server(parse_command(exported.llama_cpp_command, base_path)) as url:
        served = evaluate_target(f"{url}/v1")
    with llama_cpp.run_server(["llama-server", "--model", base_path]) as url:
        unpatched = evaluate_target(f"{url}/v1")
    assert (merged.verdict, served.verdict, unpatched.verdict) == ("passed", "passed", "failed")
    # The model selects no letter, so this gate rests on the server's log-probabilities.
    assert {gate["name"]: gate["outcome"] for gate in unpatched.evaluation["gates"]}["multiple_choice"] == "failed"


def test_llama_export_lora_merges_the_adapter_into_a_q4_base(tmp_path, one_thread):
    base = get_tiny_model("llama", intermediate_size=64)
    edits = [edit for edit in build_gguf_edits(Checkpoint(base).base) if edit.tensor.startswith("layers.")]
    exported = patchkit.export(make_patch(tmp_path / "patch", base, edits), tmp_path / "out", format="gguf", base=base)
    base_path = llama_cpp.quantize_model(llama_cpp.convert_to_gguf(base, tmp_path / "f32.gguf"), tmp_path / "q4.gguf")
    merged_path = tmp_path / "patched.gguf"
    command = parse_command(exported.merge_command, base_path)
    subprocess.run([*command, "--threads", "1"], cwd=tmp_path, check=True, capture_output=True)

    with llama_cpp.run_server(parse_command(exported.llama_cpp_command, base_path)) as url:
        expected = llama_cpp.fetch_log_probabilities(url, TOKEN_IDS, VOCABULARY_SIZE)
        unpatched = llama_cpp.fetch_log_probabilities(url, TOKEN_IDS, VOCABULARY_SIZE, lora=[{"id": 0, "scale": 0}])
    with llama_cpp.run_server(["llama-server", "--model", merged_path]) as url:
        merged = llama_cpp.fetch_log_probabilities(url, TOKEN_IDS, VOCABULARY_SIZE)
    # A Q4 layer also rounds its input to 8 bits, and a merged layer is fp16.
    assert np.linalg.norm(merged - expected) < 0.1 * np.linalg.norm(unpatched - expected)
