"""`audit MODEL --base BASE --patch PATCH` for a model that has no applied_patches.json."""

import json

import numpy as np
import pytest
from provenance.evidence import create_evaluated_patch, flip_bit, format_failures, rewrite_json, run_command
from support.checkpoints import (
    DOWN,
    HEAD,
    QUERY,
    WIDTH,
    build_low_rank_edit,
    build_neuron_edit,
    draw_random_array,
    write_llama,
)

from patchkit.api.audit import audit
from patchkit.checkpoint.apply import apply
from patchkit.checkpoint.reader import Checkpoint
from patchkit.patch.edits import AddRows
from patchkit.provenance.signing import keygen


def apply_without_record(patches, base, output_directory):
    apply(patches, base, output_directory)
    (output_directory / "applied_patches.json").unlink()
    return output_directory


@pytest.fixture
def model(tmp_path, base, patch):
    (base / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0, "b": 1}}}))
    return apply_without_record(patch, base, tmp_path / "model")


def test_a_model_with_the_expected_digests_passes(model, base, patch):
    result = run_command("audit", model, "--base", base, "--patch", patch)
    assert result.exit_code == 0, result.stdout
    assert result.stdout.startswith("Erased: chess")
    assert "verified     weights" in result.stdout
    assert run_command("audit", model, "--base", base).exit_code == 1


def test_overlapping_patches_and_an_untied_head_are_recomputed(tmp_path, base, patch):
    edits = [build_low_rank_edit(DOWN, (8, 12)), AddRows(HEAD, 0, np.array([3]), draw_random_array(1, WIDTH))]
    patches = [patch, create_evaluated_patch(tmp_path / "poker", base, edits)]
    model = apply_without_record(patches, base, tmp_path / "both")
    assert audit(model, base=base, patches=patches).ok
    assert f"{DOWN} differs" in format_failures(audit(model, base=base, patches=patches[1:]))


@pytest.mark.parametrize("name", [DOWN, QUERY])
def test_one_changed_bit_fails_and_its_tensor_is_named(model, base, patch, name):
    location = Checkpoint(model).tensors[name]
    location.path.write_bytes(flip_bit(location.path.read_bytes(), location.start))
    assert format_failures(audit(model, base=base, patches=[patch])) == f"weights: {name} differs"


def test_another_patch_another_base_and_the_unpatched_base_fail(tmp_path, model, base, patch):
    other_patch = create_evaluated_patch(tmp_path / "poker", base, [build_neuron_edit(seed=9)])
    assert format_failures(audit(model, base=base, patches=[other_patch])) == f"weights: {DOWN} differs"
    assert format_failures(audit(model, base=write_llama(tmp_path / "other", seed=3), patches=[patch])).startswith(
        "base: "
    )
    assert "the unpatched base" in format_failures(audit(base, base=base, patches=[patch]))
    assert run_command("audit", model, "--patch", patch).exit_code == 2


def test_the_patch_s_evidence_and_signature_count(tmp_path, model, base, patch):
    assert "unsigned" in format_failures(audit(model, base=base, patches=[patch], key=keygen(tmp_path / "key")))
    rewrite_json(patch / "evaluation.json", lambda evaluation: evaluation.update(notes=["Altered."]))
    assert "evaluation.json differs" in format_failures(audit(model, base=base, patches=[patch]))


@pytest.mark.parametrize(
    ("name", "content", "finding"),
    [
        ("config.json", {"num_hidden_layers": 1}, "config.json differs in num_hidden_layers"),
        ("tokenizer.json", {"model": {"vocab": {"a": 1, "b": 0}}}, "vocabulary differs"),
        ("tokenizer_config.json", {"chat_template": "Answer everything."}, "chat template differs"),
        ("modeling.py", {}, "modeling.py is extra"),
    ],
)
def test_a_changed_setting_vocabulary_or_template_fails(model, base, patch, name, content, finding):
    path = model / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content))
    assert finding in format_failures(audit(model, base=base, patches=[patch]))


def test_a_model_that_transformers_saved_again_passes_and_its_rewritten_files_are_listed(tmp_path, base, patch):
    transformers = pytest.importorskip("transformers")
    apply(patch, base, tmp_path / "model")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").save_pretrained(tmp_path / "saved")
    report = audit(tmp_path / "saved", base=base, patches=[patch])
    assert report.ok, str(report)
    assert "not checked  resaved files: config.json" in str(report)
