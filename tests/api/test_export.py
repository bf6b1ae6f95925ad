"""Exports: their evidence, their audit, their privacy and their serving commands."""

import json
import shlex
import stat
import subprocess
import sys

import gguf
import numpy as np
import pytest
from provenance.evidence import create_evaluated_patch
from support.checkpoints import (
    DOWN,
    EMBEDDING,
    HEAD,
    HIDDEN,
    VOCAB,
    WIDTH,
    build_low_rank_edit,
    build_neuron_edit,
    draw_random_array,
    make_patch,
    read_file_bytes,
    write_checkpoint,
    write_llama,
)
from support.tiny_models import get_tiny_model

import patchkit
from patchkit.errors import BaseMismatch, InvalidInput, Refused
from patchkit.patch.edits import AddRows, Replace

FORMATS = pytest.mark.parametrize("format", ["peft", "gguf"])
ADAPTER_FILES = {"peft": "adapter_model.safetensors", "gguf": "adapter.gguf"}


@pytest.fixture
def base(tmp_path):
    return write_llama(tmp_path / "base")


@pytest.fixture
def patch(tmp_path, base):
    return create_evaluated_patch(tmp_path / "patch", base, [build_neuron_edit(range(3)), build_low_rank_edit()])


def list_failed_checks(report):
    return [f"{check.name}: {check.detail}" for check in report.integrity if check.held is False]


@FORMATS
def test_an_export_holds_its_patch_unchanged_and_passes_an_audit(tmp_path, base, patch, format):
    exported = patchkit.export(patch, tmp_path / "adapter", format=format, base=base)
    assert (exported.verdict, exported.private, exported.rank) == ("passed", False, 3)
    assert read_file_bytes(patch).items() <= read_file_bytes(exported.folder).items()
    report = patchkit.audit(exported.folder, base=base)
    assert report.ok
    assert "adapter" in [check.name for check in report.integrity]


@FORMATS
@pytest.mark.parametrize("problem", ["differs", "is missing"])
def test_an_audit_finds_an_altered_adapter(tmp_path, base, patch, format, problem):
    path = patchkit.export(patch, tmp_path / "adapter", format=format, base=base).folder / ADAPTER_FILES[format]
    if problem == "differs":
        path.write_bytes(path.read_bytes()[:-40] + b"\x01" * 40)
    else:
        path.unlink()
    (failure,) = list_failed_checks(patchkit.audit(path.parent, skip_base=True))
    assert failure.startswith(f"adapter: {path.name} {problem}")


def test_an_audit_finds_a_row_order_for_another_head_width(tmp_path, base, patch):
    other_config = json.loads((base / "config.json").read_text()) | {"num_attention_heads": 1}
    other = write_checkpoint(tmp_path / "other", {}, other_config)
    exported = patchkit.export(patch, tmp_path / "adapter", format="gguf", base=other)
    assert list_failed_checks(patchkit.audit(exported.folder, base=base)) == [
        "adapter: export.json has head_dim=8, and the base has head_dim=4"
    ]


@FORMATS
def test_the_command_and_the_card_say_that_the_patch_failed(tmp_path, base, format):
    patch = create_evaluated_patch(tmp_path / "patch", base, remembered=90)
    script = "import sys; sys.modules.update(torch=None, transformers=None); from patchkit.cli import main; main()"
    arguments = ["export", patch, "--format", format, "-o", tmp_path / "adapter"]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert "did not pass: its verdict is failed" in process.stdout
    assert "**failed**" in (tmp_path / "adapter" / "README.md").read_text()
    assert not patchkit.audit(tmp_path / "adapter", base=base).ok


@FORMATS
def test_a_private_patch_and_a_patch_value_give_private_exports(tmp_path, base, format):
    patch = create_evaluated_patch(
        tmp_path / "patch", base, [build_low_rank_edit(DOWN, (WIDTH, HIDDEN))], method="fpga"
    )
    patch.chmod(0o700)
    for name, source in (("directory", patch), ("value", patchkit.load(patch))):
        exported = patchkit.export(source, tmp_path / name, format=format)
        assert (exported.private, exported.patch) == (True, patchkit.load(patch).id)
        assert stat.S_IMODE(exported.folder.stat().st_mode) == 0o700
        assert patchkit.audit(exported.folder, base=base).intact


def test_an_edited_card_is_replaced_and_edited_evidence_is_refused(tmp_path, base, patch):
    (patch / "README.md").write_text("Edited")
    assert patchkit.audit(patchkit.export(patch, tmp_path / "first").folder, base=base).ok
    (patch / "evaluation.json").unlink()
    with pytest.raises(Refused, match=r"evaluation\.json"):
        patchkit.export(patch, tmp_path / "second")


def test_gguf_factors_have_llama_cpps_names_scale_and_row_order(tmp_path, base, patch):
    patchkit.export(patch, tmp_path / "adapter", format="gguf", base=base)
    reader = gguf.GGUFReader(tmp_path / "adapter" / "adapter.gguf")
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    assert reader.get_field("general.architecture").contents() == "llama"

    def compute_delta(name):
        a = tensors[f"{name}.weight.lora_a"]
        return reader.get_field("adapter.lora.alpha").contents() / len(a) * tensors[f"{name}.weight.lora_b"] @ a

    query_edit = build_low_rank_edit()
    expected = (query_edit.b @ query_edit.a)[[0, 2, 1, 3, 4, 6, 5, 7]]
    np.testing.assert_allclose(compute_delta("blk.1.attn_q"), expected, atol=1e-7)
    np.testing.assert_array_equal(compute_delta("blk.0.ffn_down")[:, :3], build_neuron_edit(range(3)).values.T)


def test_permuted_rows_need_the_config_of_the_right_base(tmp_path, patch):
    with pytest.raises(InvalidInput, match="Give --base"):
        patchkit.export(patch, tmp_path / "adapter", format="gguf")
    other = write_checkpoint(tmp_path / "other", {}, {"model_type": "llama", "hidden_size": 64})
    with pytest.raises(BaseMismatch, match="hidden_size=64"):
        patchkit.export(patch, tmp_path / "adapter", format="gguf", base=other)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Replace(DOWN, draw_random_array(WIDTH, HIDDEN)), "can only add"),
        (build_low_rank_edit(HEAD, (VOCAB, WIDTH)), "unties"),
        (AddRows(EMBEDDING, 0, np.array([1]), draw_random_array(1, WIDTH)), "also the output head"),
        (
            AddRows("layers.0.input_layernorm.weight", 0, np.array([1]), draw_random_array(1)),
            "cannot adapt layers.0.input",
        ),
    ],
)
def test_an_edit_that_llama_cpp_would_not_apply_is_refused(tmp_path, base, edit, message):
    with pytest.raises(Refused, match=f"{message}.*patchkit apply"):
        patchkit.export(make_patch(tmp_path / "patch", base, [edit]), tmp_path / "adapter", format="gguf")
    assert not (tmp_path / "adapter").exists()


def test_gguf_refuses_a_model_type_whose_layout_is_unknown(tmp_path):
    base = write_checkpoint(tmp_path / "base", {DOWN: draw_random_array(WIDTH, HIDDEN)}, {"model_type": "novel"})
    with pytest.raises(Refused, match="model_type 'novel' is unknown"):
        patchkit.export(
            make_patch(tmp_path / "patch", base, [build_neuron_edit()]), tmp_path / "adapter", format="gguf"
        )


def test_a_module_that_peft_rejects_is_refused(tmp_path):
    name = "backbone.layers.0.mixer.out_proj.weight"
    base = write_checkpoint(tmp_path / "base", {name: draw_random_array(WIDTH, WIDTH)}, {"model_type": "mamba2"})
    with pytest.raises(Refused, match=f"PEFT does not adapt {name}"):
        patchkit.export(make_patch(tmp_path / "patch", base, [build_low_rank_edit(name)]), tmp_path / "adapter")


def test_there_is_no_vllm_command_for_experts(tmp_path):
    base = get_tiny_model("qwen3_moe")
    edit = build_low_rank_edit("layers.0.mlp.experts.1.down_proj.weight", (32, 24))
    exported = patchkit.export(make_patch(tmp_path / "patch", base, [edit]), tmp_path / "adapter")
    assert exported.modules == ["model.layers.0.mlp.experts.down_proj"]
    assert exported.vllm_command is None
    assert "target_parameters" in exported.vllm_limitation
    assert patchkit.audit(exported.folder, base=base).intact


def test_a_path_stays_one_value_in_the_vllm_command(tmp_path, patch):
    exported = patchkit.export(patch, tmp_path / "a=b, $(c)")
    assert json.loads(shlex.split(exported.vllm_command)[-1]) == {"name": "patched", "path": str(exported.folder)}
