"""Importing and exporting, and the four commands."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file
from support.checkpoints import (
    DOWN,
    EMBEDDING,
    HEAD,
    HIDDEN,
    QUERY,
    VOCAB,
    WIDTH,
    build_llama_tensors,
    build_low_rank_edit,
    build_neuron_edit,
    draw_random_array,
    make_patch,
    read_file_bytes,
    write_checkpoint,
    write_llama,
)

from patchkit.api.export import export
from patchkit.api.importing import import_patch
from patchkit.checkpoint.apply import apply
from patchkit.checkpoint.reader import Checkpoint
from patchkit.cli.apply import COMMANDS
from patchkit.cli.common import Commands
from patchkit.errors import PatchkitError, Refused
from patchkit.patch.edits import AddRows, Replace

Q = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture
def base(tmp_path):
    return write_llama(tmp_path / "base")


def write_adapter(directory, config=(), tensors=()):
    directory.mkdir()
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": "/home/someone/model"}
    (directory / "adapter_config.json").write_text(json.dumps(settings | dict(config)))
    factors = {f"{Q}.lora_A.weight": draw_random_array(2, WIDTH), f"{Q}.lora_B.weight": draw_random_array(WIDTH, 2)}
    save_file(factors | dict(tensors), directory / "adapter_model.safetensors")
    return directory


def run(*arguments):
    return CliRunner().invoke(Commands(commands=COMMANDS), [str(each) for each in arguments])


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
def test_an_edited_checkpoint_round_trips_and_is_sparse_where_its_changes_are(tmp_path, dtype):
    tensors = build_llama_tensors(dtype)
    tensors["model.norm.weight"][1] = 0.0
    base = write_llama(tmp_path / "base", dtype, extra=tensors)
    tensors["model.norm.weight"][1] = -0.0
    tensors[f"model.{DOWN}"][:, [2, 7]] = 1e-3
    tensors[f"model.{EMBEDDING}"][5] *= 3
    tensors[f"model.{QUERY}"] *= 2
    edited = write_llama(tmp_path / "edited", dtype, shards=2, extra=tensors)

    patch = import_patch(edited, base, tmp_path / "patch")

    apply(tmp_path / "patch", base, tmp_path / "out")
    assert Checkpoint(tmp_path / "out").infos == Checkpoint(edited).infos
    stored = {edit.tensor: None if edit.indices is None else (edit.axis, list(edit.indices)) for edit in patch.edits}
    assert stored == {DOWN: (1, [2, 7]), EMBEDDING: (0, [5]), QUERY: None, "norm.weight": (0, [1])}
    assert {"README.md", "provenance.json"} <= read_file_bytes(tmp_path / "patch").keys()


@pytest.mark.parametrize("change", ["head", "embedding", "tied again"])
def test_a_checkpoint_that_is_tied_differently_round_trips(tmp_path, change):
    same, other = build_llama_tensors()[f"model.{EMBEDDING}"], draw_random_array(VOCAB, WIDTH, seed=99)
    extra = {HEAD: same, f"model.{EMBEDDING}": other} if change == "embedding" else {HEAD: other}
    models = [write_llama(tmp_path / "tied"), write_llama(tmp_path / "untied", tied=False, extra=extra)]
    base, edited = reversed(models) if change == "tied again" else models
    import_patch(edited, base, tmp_path / "patch")
    apply(tmp_path / "patch", base, tmp_path / "out")
    assert Checkpoint(tmp_path / "out").base.identity == Checkpoint(edited).base.identity
    assert not Checkpoint(tmp_path / "out").config["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "same weights"),
        ({f"model.{EMBEDDING}": draw_random_array(VOCAB + 1, WIDTH)}, f"other shapes for {EMBEDDING}"),
        ({f"model.{DOWN}": draw_random_array(WIDTH, HIDDEN, dtype="F16")}, "other dtypes"),
        ({"model.more": draw_random_array(1)}, "also has more"),
        ({"model.norm.weight": np.full(WIDTH, np.nan, np.float32)}, "NaN"),
    ],
)
def test_a_checkpoint_that_no_patch_can_give_is_refused(tmp_path, base, extra, message):
    with pytest.raises(PatchkitError, match=message):
        import_patch(write_llama(tmp_path / "edited", extra=extra), base, tmp_path / "patch")
    assert not (tmp_path / "patch").exists()


def test_an_imported_adapter_is_portable_and_loses_its_local_path(tmp_path, base):
    patch = import_patch(write_adapter(tmp_path / "adapter"), base, tmp_path / "patch")
    assert patch.is_adapter
    assert np.array_equal(patch.edits[0].b, 2 * draw_random_array(WIDTH, 2))
    files = b"".join(read_file_bytes(tmp_path / "patch").values())
    assert b"someone" not in files
    assert str(tmp_path).encode() not in files


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"init_lora_weights": "pissa"}, {}, "altered base weights"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"use_something_new": True}, {}, "use_something_new"),
        ({"r": 4}, {}, "rank 4"),
        ({"lora_alpha": "big"}, {}, "not a number"),
        ({"rank_pattern": {"(": 2}}, {}, "regular expression"),
        ({}, {"base_model.model.model.nowhere.weight": draw_random_array(2)}, "does not have"),
        ({}, {f"{Q.replace('q_', 'k_')}.lora_A.weight": draw_random_array(2, WIDTH)}, "pair of factors"),
        ({}, {f"{Q}.lora_B.weight": draw_random_array(WIDTH + 1, 2)}, "do not fit"),
        ({}, {"base_model.model.lm_head.weight": draw_random_array(VOCAB + 1, WIDTH)}, "resizes"),
    ],
)
def test_an_adapter_that_no_patch_can_express_is_refused_with_the_cause(tmp_path, base, config, tensors, message):
    with pytest.raises(PatchkitError, match=message):
        import_patch(write_adapter(tmp_path / "adapter", config, tensors), base, tmp_path / "patch")


def test_a_pickled_adapter_is_refused(tmp_path, base):
    adapter = write_adapter(tmp_path / "adapter")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(Refused, match="pickle"):
        import_patch(adapter, base, tmp_path / "patch")


def test_an_exported_patch_imports_to_the_same_model(tmp_path, base):
    rows = AddRows(QUERY.replace("q_", "k_"), 0, np.array([3]), draw_random_array(1, WIDTH))
    patch = make_patch(tmp_path / "patch", base, [build_neuron_edit(range(9)), rows, build_low_rank_edit()])
    exported = export(patch, tmp_path / "adapter")
    assert exported.rank == 9
    assert "--max-lora-rank 16 " in exported.vllm_command
    again = import_patch(exported.folder, base, tmp_path / "again")
    assert again.manifest["result"] == json.loads((patch / "patch.json").read_text())["result"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Replace(DOWN, draw_random_array(WIDTH, HIDDEN)), "can only add"),
        (build_low_rank_edit(HEAD, (VOCAB, WIDTH)), "unties"),
        (AddRows(EMBEDDING, 1, np.array([1]), draw_random_array(1, VOCAB)), "not the weight of a linear layer"),
        (
            AddRows("layers.0.input_layernorm.weight", 0, np.array([1]), draw_random_array(1)),
            "not the weight of a linear layer",
        ),
    ],
)
def test_what_lora_cannot_express_is_sent_to_apply(tmp_path, base, edit, message):
    with pytest.raises(Refused, match=f"{message}.*patchkit apply"):
        export(make_patch(tmp_path / "patch", base, [edit]), tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(
    ("model_type", "module", "rank", "limitation"),
    [
        ("gpt2", "h.0.mlp.c_proj", 2, "no LoRA support for model_type 'gpt2'"),
        ("gpt_neox", "layers.0.mlp.dense_4h_to_h", 2, "no LoRA support for model_type 'gpt_neox'"),
        ("novel", "layers.0.mlp.down_proj", 2, "no LoRA support for model_type 'novel'"),
        ("llama", "layers.0.mlp.down_proj", 513, "rank 513 exceeds"),
        ("qwen3_vl", "visual.blocks.0.attn.proj", 2, "also changes visual.blocks.0.attn.proj"),
    ],
)
def test_export_says_why_vllm_cannot_serve_an_adapter(tmp_path, model_type, module, rank, limitation):
    base = write_checkpoint(
        tmp_path / "base", {f"{module}.weight": draw_random_array(WIDTH, WIDTH)}, {"model_type": model_type}
    )
    edit = replace(build_low_rank_edit(f"{module}.weight", rank=rank), module=module)
    output = run("export", make_patch(tmp_path / "patch", base, [edit]), "-o", tmp_path / "adapter").stdout
    assert limitation in output
    assert "patchkit apply" in output
    assert "vllm serve" not in output


def test_the_commands_work_together(tmp_path, base):
    original, rows = (
        read_file_bytes(base),
        make_patch(tmp_path / "rows", base, [build_neuron_edit(), build_low_rank_edit(seed=3)]),
    )
    imported = run("import", write_adapter(tmp_path / "adapter"), "--base", base, "-o", tmp_path / "lora", "--json")
    assert json.loads(imported.stdout)["tensors"] == [QUERY]
    assert "vllm serve" in run("export", rows, "-o", tmp_path / "exported").stdout

    together = run("apply", rows, tmp_path / "lora", "--base", base, "-o", tmp_path / "out").stdout
    assert f"the same values of {QUERY}" in together
    assert "unevaluated" in together
    in_place = json.loads(run("apply", rows, tmp_path / "lora", "--base", base, "--in-place", "--json").stdout)
    assert in_place["overlaps"][0]["tensor"] == QUERY
    assert read_file_bytes(base) == read_file_bytes(tmp_path / "out")
    assert run("revert", base).exit_code == 0
    assert read_file_bytes(base) == original


def test_a_mistake_is_one_line_and_status_2(tmp_path, base):
    patch = make_patch(tmp_path / "patch", base, [build_neuron_edit()])
    result = run("apply", patch, "--base", write_llama(tmp_path / "wrong", seed=1), "-o", tmp_path / "out")
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert EMBEDDING in result.stderr
