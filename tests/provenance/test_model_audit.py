import json

import numpy as np
import pytest
from provenance.evidence import create_evaluated_patch, flip_bit, format_failures, rewrite_json, run_command
from support.checkpoints import (
    DOWN,
    EMBEDDING,
    HEAD,
    QUERY,
    WIDTH,
    build_llama_tensors,
    build_low_rank_edit,
    build_neuron_edit,
    draw_random_array,
    write_checkpoint,
    write_llama,
)

from patchkit.api.audit import audit
from patchkit.checkpoint.apply import apply
from patchkit.checkpoint.reader import Checkpoint
from patchkit.patch.edits import AddRows
from patchkit.provenance import signing

RECORD = "applied_patches.json"


@pytest.fixture
def model(tmp_path, base, patch):
    return apply(patch, base, tmp_path / "model").folder


def change_weight(model, name):
    location = Checkpoint(model).tensors[name]
    location.path.write_bytes(flip_bit(location.path.read_bytes(), location.start))


def forge_record(model, name):
    """Make the record agree with a changed tensor."""
    actual = Checkpoint(model).base

    def update_digests(record):
        record["steps"][-1]["tensors"][name] = actual.tensors[name].digest
        record["steps"][-1]["result"] = actual.identity

    rewrite_json(model / RECORD, update_digests)


def test_a_model_patched_by_copy_or_in_place_passes(model, base, patch):
    assert run_command("audit", model, "--base", base, "--patch", patch).exit_code == 0
    apply(patch, base, in_place=True)
    report = audit(base)
    assert report.ok
    assert [erasure.label for erasure in report.erasures] == ["chess"]


def test_one_changed_weight_in_any_tensor_fails_and_is_named(model, base):
    for name in Checkpoint(model).tensors:
        change_weight(model, name)
        assert format_failures(audit(model, base=base)) == f"weights: {name} differs"
        change_weight(model, name)
    change_weight(model, QUERY)
    assert format_failures(audit(model)) == f"weights: {QUERY} differs"


def test_a_stored_copy_of_a_tied_head_and_a_buffer_are_checked(tmp_path):
    buffer = "layers.0.self_attn.rotary_emb.inv_freq"
    extra = {HEAD: build_llama_tensors()[f"model.{EMBEDDING}"], f"model.{buffer}": draw_random_array(2)}
    base = write_llama(tmp_path / "copied", extra=extra, shards=2)
    model = apply(create_evaluated_patch(tmp_path / "p", base), base, tmp_path / "m").folder
    assert audit(model, base=base).ok
    change_weight(model, HEAD)
    change_weight(model, buffer)
    assert format_failures(audit(model, base=base)) == f"weights: {HEAD} is extra; {buffer} differs"


@pytest.mark.parametrize("name", [DOWN, QUERY])
def test_rewriting_the_record_does_not_hide_a_changed_tensor(model, base, name):
    change_weight(model, name)
    forge_record(model, name)
    assert RECORD in format_failures(audit(model, base=base))


def test_config_tokenizer_and_other_files_are_compared(tmp_path, base):
    for name in ("tokenizer.json", "vocab.json", "generation_config.json"):
        (base / name).write_text("{}")
    model = apply(create_evaluated_patch(tmp_path / "p", base), base, tmp_path / "m").folder
    rewrite_json(model / "config.json", lambda config: config.update(rms_norm_eps=1))
    (model / "vocab.json").unlink()
    for name in ("tokenizer.json", "generation_config.json", "modeling.py", "pytorch_model.bin", "adapter_config.json"):
        (model / name).write_text("[]")
    without_base = format_failures(audit(model))
    with_base = format_failures(audit(model, base=base))
    for finding in (
        "config.json differs",
        "tokenizer.json differs",
        "vocab.json is missing",
        "bin may hold",
        "adapter_",
    ):
        assert finding in without_base
        assert finding in with_base
    assert "generation_config.json differs" in with_base
    assert "modeling.py is extra" in with_base


def test_untying_may_change_only_its_own_setting(tmp_path, base):
    head = create_evaluated_patch(
        tmp_path / "head", base, [AddRows(HEAD, 0, np.array([3]), draw_random_array(1, WIDTH))]
    )
    embedding = create_evaluated_patch(
        tmp_path / "rows", base, [AddRows(EMBEDDING, 0, np.array([4]), draw_random_array(1, WIDTH))]
    )
    model = apply([head, embedding], base, tmp_path / "m").folder
    assert audit(model, base=base, patches=[head, embedding]).ok
    assert audit(model).ok
    rewrite_json(model / "config.json", lambda config: config.update(hidden_act="relu"))
    assert "in more than untying" in format_failures(audit(model, base=base))


def test_a_chain_is_verified_from_any_model_in_it(tmp_path, base, model):
    second = create_evaluated_patch(tmp_path / "poker", model, [build_neuron_edit(seed=4)], remembered=60)
    last = apply(second, model, tmp_path / "last").folder
    for start in (base, model, None):
        report = audit(last, base=start)
        assert (report.intact, report.effective) == (True, False)
        assert [erasure.label for erasure in report.erasures] == ["chess", "poker"]
    rewrite_json(last / RECORD, lambda record: record["steps"].reverse())
    assert "not its base" in format_failures(audit(last, base=base))


def test_edits_that_share_a_tensor_are_verified_only_with_the_patches(tmp_path, base, patch):
    patches = [patch, create_evaluated_patch(tmp_path / "poker", base, [build_low_rank_edit(DOWN, (8, 12))])]
    public_key = signing.keygen(tmp_path / "key")
    for directory in patches:
        envelope = signing.sign_payload(
            (directory / "provenance.json").read_bytes(), signing.read_private_key(tmp_path / "key")
        )
        (directory / "provenance.dsse.json").write_text(envelope)
    model = apply(patches, base, tmp_path / "both").folder
    assert "not checked  combined edits" in str(audit(model, base=base))
    assert "give --patch" in format_failures(audit(model, base=base, key=public_key))
    assert audit(model, base=base, key=public_key, patches=patches).ok
    change_weight(model, DOWN)
    forge_record(model, DOWN)
    assert f"{DOWN} is not what they give" in format_failures(audit(model, base=base, patches=patches))


def test_an_evaluation_changed_inside_the_record_is_named(model):
    def alter_evaluation(record):
        record["steps"][0]["patches"][0]["files"]["evaluation.json"] += " "

    rewrite_json(model / RECORD, alter_evaluation)
    assert f"evaluation.json in {RECORD} differs" in format_failures(audit(model))


def test_truncated_weights_are_a_finding(model):
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-1])
    result = run_command("audit", model)
    assert result.exit_code == 1
    assert "model.safetensors is not a whole" in result.stdout


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
def test_a_model_without_provenance_is_described(tmp_path, dtype):
    before = {
        name: draw_random_array(200, 160, seed=seed, dtype=dtype)
        for seed, name in enumerate(["rows", "lora", "tuned", "same"])
    }
    deltas = {name: np.zeros((200, 160), np.float32) for name in before}
    deltas["rows"][[3, 17]] = draw_random_array(2, 160)
    deltas["lora"] = draw_random_array(200, 4, seed=7) @ draw_random_array(4, 160, seed=8)
    deltas["tuned"] = draw_random_array(200, 160, seed=9) / 5
    after = {name: (weight.astype(np.float32) + deltas[name]).astype(weight.dtype) for name, weight in before.items()}
    after["rows"] = np.where(deltas["rows"] != 0, after["rows"], before["rows"])
    after["same"] = before["same"]
    base = write_checkpoint(tmp_path / "before", before, {"model_type": "llama"})
    model = write_checkpoint(
        tmp_path / "after", after | {"new": draw_random_array(2)}, {"model_type": "llama", "changed": True}
    )

    result = run_command("audit", model, "--base", base, "--json")
    changes = {change["name"]: change for change in json.loads(result.stdout)["changes"]}
    assert result.exit_code == 1
    assert changes.keys() == {"rows", "lora", "tuned", "new", "config.json"}
    assert (changes["rows"]["rows"], changes["rows"]["sparse"]) == ([3, 17], True)
    assert (changes["lora"]["rank"], changes["lora"]["sparse"]) == (4, False)
    assert (changes["tuned"]["rank"], changes["tuned"]["sparse"]) == (None, False)
    assert "give --base" in run_command("audit", model).stdout
