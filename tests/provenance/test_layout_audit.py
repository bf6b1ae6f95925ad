"""An audit covers the stored tensor keys and every file that transformers reads, with or without the base."""

import numpy as np
import pytest
from provenance.evidence import create_evaluated_patch, format_failures, rewrite_json
from safetensors.numpy import save_file
from support.checkpoints import (
    DOWN,
    HEAD,
    WIDTH,
    build_neuron_edit,
    draw_random_array,
    read_stored_tensors,
    write_llama,
)
from support.weight_copies import write_files

from patchkit.api.audit import audit
from patchkit.checkpoint.apply import apply
from patchkit.patch.edits import AddRows

TEMPLATE_FILES = [
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer_config.json",
    "processor_config.json",
    "additional_chat_templates/default.jinja",
    "decoder_tokenizer/chat_template.jinja",
]


@pytest.fixture
def create_model(tmp_path, base):
    def create():
        edits = [build_neuron_edit(), AddRows(HEAD, 0, np.array([3]), draw_random_array(1, WIDTH))]
        model = apply(create_evaluated_patch(tmp_path / "patch", base, edits), base, tmp_path / "model").folder
        assert audit(model).ok
        assert audit(model, base=base).ok
        return model

    return create


def assert_audits_fail(model, base, finding):
    assert finding in format_failures(audit(model))
    assert finding in format_failures(audit(model, base=base))


def remove_layout(model):
    rewrite_json(model / "applied_patches.json", lambda record: record["steps"][0].pop("layout"))


@pytest.mark.parametrize(
    ("key", "new_key"),
    [(f"model.{DOWN}", f"transformer.{DOWN}"), ("model.norm.weight", "norm.weight"), (HEAD, f"model.{HEAD}")],
)
def test_a_renamed_tensor_fails(create_model, base, key, new_key):
    model = create_model()
    tensors = read_stored_tensors(model)
    tensors[new_key] = tensors.pop(key)
    save_file(tensors, model / "model.safetensors")
    assert_audits_fail(model, base, f"is stored as {new_key} instead of {key}")
    remove_layout(model)
    assert new_key in format_failures(audit(model, base=base))


def test_an_unpatched_tensor_under_a_buffer_name_fails(create_model, base):
    model = create_model()
    hidden_tensor = {"backup.position_ids": read_stored_tensors(base)[f"model.{DOWN}"]}
    save_file(read_stored_tensors(model) | hidden_tensor, model / "model.safetensors")
    assert_audits_fail(model, base, "backup.position_ids is extra")


@pytest.mark.parametrize("name", TEMPLATE_FILES)
def test_an_added_chat_template_fails(create_model, base, name):
    model = create_model()
    write_files(model, {name: b"{}"})
    assert_audits_fail(model, base, f"{name} is extra")


@pytest.mark.parametrize("name", TEMPLATE_FILES)
def test_a_replaced_or_deleted_chat_template_fails(create_model, base, name):
    write_files(base, {name: b'{"chat_template": "original"}'})
    model = create_model()
    write_files(model, {name: b'{"chat_template": "replaced"}'})
    assert_audits_fail(model, base, f"{name} differs")
    (model / name).unlink()
    assert_audits_fail(model, base, f"{name} is missing")


def test_a_record_without_a_layout_passes_and_states_what_was_not_checked(create_model, base):
    write_files(base, {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"})
    model = create_model()
    remove_layout(model)
    assert audit(model, base=base).ok
    report = audit(model)
    assert report.ok
    assert "not checked  tensor keys" in str(report)


def test_the_layout_cannot_override_the_manifest(tmp_path, base, patch):
    altered_base = write_llama(tmp_path / "altered")
    write_files(altered_base, {"chat_template.jinja": b"added"})
    model = apply(patch, altered_base, tmp_path / "model").folder
    rewrite_json(
        model / "applied_patches.json",
        lambda record: record["steps"][0]["layout"].update(redacted=["chat_template.jinja"]),
    )
    assert "chat_template.jinja is extra" in format_failures(audit(model))
