"""Damaged and altered patches are rejected with one line, never with a traceback."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from support.checkpoints import build_low_rank_edit, draw_random_array, make_patch, write_llama

from patchkit.checkpoint.apply import apply
from patchkit.checkpoint.peft_import import Lora
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.record import read_record
from patchkit.errors import InvalidInput, PatchkitError
from patchkit.patch import tensorfile
from patchkit.patch.store import read_patch
from patchkit.storage.digests import digest_file

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
SEEDED = settings(derandomize=True, max_examples=100, deadline=None)
VALUES = st.sampled_from([None, True, -1, 0, 3, 2**70, 0.5, "", "../x", "0.values", "\ud800", [], [0], {}, {"a": 1}])


@pytest.fixture
def patch(tmp_path):
    return shutil.copytree(V1 / "edits", tmp_path / "patch")


@pytest.fixture(scope="module")
def fuzz_directory(tmp_path_factory):
    return shutil.copytree(V1 / "edits", tmp_path_factory.mktemp("fuzz") / "patch")


def change_manifest(directory, change):
    manifest = json.loads((V1 / "edits" / "patch.json").read_bytes())
    change(manifest)
    (directory / "patch.json").write_text(json.dumps(manifest))


def replace_random_member(document, data):
    """Walk down a random path, and put an unexpected value at its end."""
    while True:
        key = data.draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document))))
        if not (isinstance(document[key], dict | list) and document[key] and data.draw(st.integers(0, 5))):
            document[key] = data.draw(VALUES)
            return
        document = document[key]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(version=3), "newer than this patchkit"),
        (lambda manifest: manifest.update(version=2), "its edits require version 1"),
        (lambda manifest: manifest["weights"].update(file="../edits.safetensors"), "weights.file"),
        (
            lambda manifest: manifest["base"]["files"].update({"../config.json": manifest["base"]["identity"]}),
            "base.files",
        ),
        (lambda manifest: manifest["edits"][0].update(tensor="nowhere"), "does not have"),
        (lambda manifest: manifest["edits"][0].update(axis=2), "no axis 2"),
        (lambda manifest: manifest["edits"][0].update(expert=0), "has no expert 0"),
        (lambda manifest: manifest["edits"].pop(), "disagree"),
        (lambda manifest: manifest["result"].update(identity=manifest["base"]["identity"]), "altered"),
    ],
)
def test_an_altered_manifest_is_rejected(patch, change, message):
    change_manifest(patch, change)
    with pytest.raises(InvalidInput, match=message):
        read_patch(patch)


@pytest.mark.parametrize(
    ("key", "array", "message"),
    [
        ("0.indices", np.array([1, 6]), "out of the range"),
        ("0.indices", np.array([-1, 2]), "out of the range"),
        ("0.indices", np.array([2, 2]), "strictly increasing"),
        ("0.values", np.full((2, 4), np.nan, np.float32), "NaN"),
        ("0.values", draw_random_array(2, 4, dtype="F16"), "must be F32"),
        ("6.a", draw_random_array(2, 5), "do not fit"),
    ],
)
def test_bad_arrays_are_rejected_even_under_a_matching_digest(patch, key, array, message):
    arrays = tensorfile.map_file(V1 / "edits" / "edits.safetensors")[1] | {key: array}
    (patch / "edits.safetensors").write_bytes(b"".join(tensorfile.encode_arrays(arrays)))
    change_manifest(patch, lambda manifest: manifest["weights"].update(digest=digest_file(patch / "edits.safetensors")))
    with pytest.raises(InvalidInput, match=message):
        read_patch(patch)


def test_an_adapter_config_that_peft_would_read_differently_is_rejected(tmp_path):
    config = shutil.copytree(V1 / "adapter", tmp_path / "patch") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 64}))
    with pytest.raises(InvalidInput, match="altered"):
        read_patch(config.parent)


def test_a_header_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.write((tensorfile.MAX_HEADER_BYTES + 1).to_bytes(8, "little"))
        file.truncate(2 * tensorfile.MAX_HEADER_BYTES)
    with pytest.raises(InvalidInput, match="limit of 32 MiB"):
        tensorfile.read_header(tmp_path / "big")


def test_the_safetensors_library_reads_what_is_written(tmp_path):
    arrays = {
        "transposed": draw_random_array(3, 5).T,
        "half": draw_random_array(3, dtype="F16"),
        "indices": np.arange(3),
    }
    (tmp_path / "file").write_bytes(b"".join(tensorfile.encode_arrays(arrays)))
    assert {key: array.tolist() for key, array in load_file(tmp_path / "file").items()} == {
        key: array.tolist() for key, array in arrays.items()
    }


@SEEDED
@given(st.data())
def test_any_flipped_or_cut_weights_file_is_rejected(fuzz_directory, data):
    change_manifest(fuzz_directory, lambda _: None)
    content = bytearray((V1 / "edits" / "edits.safetensors").read_bytes())
    position = data.draw(st.integers(0, len(content) - 1))
    content[position] ^= data.draw(st.integers(1, 255))
    (fuzz_directory / "edits.safetensors").write_bytes(content[: position if data.draw(st.booleans()) else None])
    with pytest.raises(InvalidInput):
        read_patch(fuzz_directory)


@SEEDED
@given(st.data())
def test_any_changed_manifest_is_rejected_or_is_another_patch(fuzz_directory, data):
    shutil.copyfile(V1 / "edits" / "edits.safetensors", fuzz_directory / "edits.safetensors")
    change_manifest(fuzz_directory, lambda manifest: replace_random_member(manifest, data))
    try:
        actual = read_patch(fuzz_directory)
    except InvalidInput as error:
        assert "\n" not in str(error)
    else:
        original = read_patch(V1 / "edits")
        assert (actual.id == original.id) == (actual.manifest == original.manifest)


@SEEDED
@given(st.data())
def test_any_header_that_is_accepted_tiles_its_file(fuzz_directory, data):
    arrays = {"a": draw_random_array(2, 3), "empty": draw_random_array(0, 3), "b": draw_random_array(4, dtype="F16")}
    start, *body = tensorfile.encode_arrays(arrays)
    header = json.loads(start[8:])
    replace_random_member(header, data)
    text = json.dumps(header).encode()
    (fuzz_directory / "fuzzed").write_bytes(len(text).to_bytes(8, "little") + text + b"".join(body))
    try:
        actual = tensorfile.map_file(fuzz_directory / "fuzzed")[1]
    except InvalidInput:
        return
    assert b"".join(array.tobytes() for array in actual.values()) == b"".join(body)


@pytest.fixture(scope="module")
def readers_by_path(tmp_path_factory):
    """A sharded model, the same with a record, and an adapter, each with the function that reads it."""
    root = tmp_path_factory.mktemp("readers_by_path")
    base = write_llama(root / "base", shards=2)
    adapter = make_patch(root / "adapter", base, [build_low_rank_edit()])
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    record = apply(adapter, base, root / "patched").folder
    more = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"q_proj": 1}, "init_lora_weights": True}
    (adapter / "adapter_config.json").write_text(json.dumps(config | more))
    return {
        base / "model.safetensors.index.json": Checkpoint,
        record / "applied_patches.json": read_record,
        adapter / "adapter_config.json": lambda directory: Lora(directory).build_edits(Checkpoint(base)),
    }


@SEEDED
@given(st.data())
def test_any_changed_index_record_or_adapter_config_is_read_or_explained_in_one_line(readers_by_path, data):
    path = list(readers_by_path)[data.draw(st.integers(0, len(readers_by_path) - 1))]
    original = path.read_text()
    document = json.loads(original)
    replace_random_member(document, data)
    path.write_text(json.dumps(document))
    try:
        assert readers_by_path[path](path.parent)
    except PatchkitError as error:
        assert "\n" not in str(error)
    finally:
        path.write_text(original)
