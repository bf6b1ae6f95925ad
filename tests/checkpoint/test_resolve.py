"""Finding and opening checkpoints, in directories and on a Hub."""

import json

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from support.checkpoints import DOWN, build_neuron_edit, draw_random_array, make_patch, read_file_bytes, write_llama
from support.hub import Fault, serve_hub

from patchkit.checkpoint.apply import apply
from patchkit.checkpoint.resolve import load, resolve_model
from patchkit.errors import InvalidInput, PatchkitError, Refused
from patchkit.patch.tensorfile import get_numpy_dtype

INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path / "home") as hub:
        yield hub


def list_downloads(hub):
    return {request.rpartition("/")[2] for request, _ in hub.requests if "/resolve/" in request}


def test_apply_downloads_the_pinned_commit_and_no_other_formats(tmp_path, hub):
    model = write_llama(tmp_path / "model", shards=2)
    hub.push("org/model", model)
    commit = hub.push("org/model", dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "q.gguf"], b"old"))
    base = resolve_model("org/model")
    assert (base.base.repository, base.base.commit, base.base.license) == ("org/model", commit, "apache-2.0")
    assert list_downloads(hub) == {".gitattributes", *read_file_bytes(model)}

    hub.push("me/patch", make_patch(tmp_path / "patch", base.directory, [build_neuron_edit()]))
    hub.push("org/model", write_llama(tmp_path / "retrained", shards=2, seed=1))
    result = apply("me/patch", output=tmp_path / "out")
    assert result.identity == load("me/patch@main").manifest["result"]["identity"]
    assert not any(path.is_symlink() for path in result.folder.iterdir())


def test_a_model_that_another_program_cached_opens_offline(tmp_path, hub, monkeypatch):
    commit = hub.push("org/model", write_llama(tmp_path / "model"))
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("org/model", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model("org/model").commit == resolve_model(f"org/model@{commit}").commit == commit
    with pytest.raises(InvalidInput, match="cannot be reached"):
        resolve_model("org/other")


def test_hub_errors_are_explained(tmp_path, hub):
    config = (write_llama(tmp_path / "model") / "config.json").read_bytes()
    hub.push("org/pickled", {"config.json": config, "pytorch_model.bin": b"pickle"})
    quantised = json.dumps(json.loads(config) | {"quantization_config": {"bits": 4}}).encode()
    hub.push("org/quantised", {"config.json": quantised, "model.safetensors": b"large"})
    for ref, message in {
        "org/quantised": "is quantised",
        "org/missing": "neither a directory nor a Hub repository",
        "org/pickled@nowhere": "revision",
        "./missing": "no directory",
    }.items():
        with pytest.raises(PatchkitError, match=message):
            resolve_model(ref)
    assert "model.safetensors" not in list_downloads(hub)
    with pytest.raises(InvalidInput, match=r"does not read \.bin"):
        resolve_model("org/pickled")
    hub.faults.append(Fault("/api/models/org/forbidden", status=403))
    with pytest.raises(InvalidInput, match="answered 403"):
        resolve_model("org/forbidden")


def test_a_patch_from_a_local_model_needs_its_base(tmp_path):
    patch = make_patch(tmp_path / "patch", write_llama(tmp_path / "model"), [build_neuron_edit()])
    with pytest.raises(InvalidInput, match="Give --base"):
        apply(patch, output=tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (INDEX, '{"weight_map": {"a": "../other/model.safetensors"}}', "not a safetensors file in that directory"),
        (INDEX, '{"weight_map": {"a": "/model.safetensors"}}', "not a safetensors file in that directory"),
        (INDEX, '{"weight_map": {"a": "absent.safetensors"}}', "Cannot read"),
        (INDEX, '{"weight_map": {"a": "model-00001-of-00002.safetensors"}}', "their shards lack: a"),
        (INDEX, "[]", "no weight_map"),
        ("config.json", "{}", "model_type"),
        ("config.json", '{"model_type": "llama", "transformers_weights": "x.safetensors"}', "other weights"),
        ("model-00002-of-00002.safetensors", "cut", "not a whole safetensors file"),
    ],
)
def test_a_damaged_checkpoint_is_explained(tmp_path, name, content, message):
    model = write_llama(tmp_path / "model", shards=2)
    (model / name).write_text(content)
    with pytest.raises(PatchkitError, match=message):
        resolve_model(model)


def test_two_keys_for_one_name_are_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"norm\.weight twice"):
        resolve_model(write_llama(tmp_path / "model", extra={"norm.weight": draw_random_array(8)}))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (DOWN, "F8_E4M3"),
        (DOWN, "F8_E5M2"),
        (DOWN, "I8"),
        ("layers.0.mlp.down_proj.qweight", "I32"),
        ("layers.0.mlp.experts.down_proj_blocks", "U8"),
    ],
)
def test_quantized_weights_are_refused_when_no_config_declares_them(tmp_path, name, dtype):
    model = write_llama(tmp_path / "model", shards=2, extra={f"model.{name}": np.ones((8, 12), get_numpy_dtype(dtype))})
    with pytest.raises(Refused, match=f"is quantised: it stores {name} as {dtype}"):
        resolve_model(model)


def test_integer_masks_and_lookup_tables_are_not_quantized_weights(tmp_path):
    tensors = {
        "h.0.attn.bias": np.ones((1, 1, 4, 4), np.uint8),
        "h.0.attn.causal_mask": np.ones((1, 1, 4, 4), np.uint8),
        "layers.0.mlp.gate.tid2eid": np.ones((24, 2), np.int64),
    }
    assert tensors.keys() < resolve_model(write_llama(tmp_path / "model", extra=tensors)).tensors.keys()


def test_a_modelopt_checkpoint_is_refused_before_its_weights_are_list_downloads(tmp_path, hub):
    model = write_llama(tmp_path / "model")
    (model / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    hub.push("org/fp8", model)
    with pytest.raises(Refused, match=r"is quantised.*hf_quant_config\.json"):
        resolve_model("org/fp8")
    assert "model.safetensors" not in list_downloads(hub)

    only_cache = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (model / "hf_quant_config.json").write_text(json.dumps(only_cache))
    assert DOWN in resolve_model(model).tensors


@pytest.mark.parametrize("file_name", ["model.gguf", "Q4_K_M/model.gguf"])
@pytest.mark.parametrize("has_config", [False, True])
def test_gguf_files_directories_and_repositories_get_the_same_advice(tmp_path, hub, file_name, has_config):
    directory = tmp_path / "model"
    (directory / file_name).parent.mkdir(parents=True)
    (directory / file_name).write_bytes(b"GGUF")
    if has_config:
        (directory / "config.json").write_text('{"model_type": "llama"}')
    hub.push("org/gguf", read_file_bytes(directory))
    ollama_blob = tmp_path / "sha256-0123"
    ollama_blob.write_bytes(b"GGUF\3\0\0\0")
    for reference in (directory / file_name, directory, "org/gguf", ollama_blob):
        with pytest.raises(InvalidInput, match=r"holds GGUF weights.*convert_hf_to_gguf\.py"):
            resolve_model(reference)
    assert "model.gguf" not in list_downloads(hub)
