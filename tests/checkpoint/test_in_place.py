"""In-place patches survive being stopped at any point, and revert exactly."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import (
    HEAD,
    WIDTH,
    build_low_rank_edit,
    build_neuron_edit,
    draw_random_array,
    make_patch,
    read_file_bytes,
    write_llama,
)

from patchkit.checkpoint import disk, in_place, journal, undo
from patchkit.checkpoint.apply import apply, revert
from patchkit.checkpoint.file_layout import get_undo_directory
from patchkit.checkpoint.in_place import lock_model_directory
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import BaseMismatch, InvalidInput, PatchkitError, Refused
from patchkit.patch.edits import AddRows

STALE = ("pytorch_model.bin", "onnx/model.onnx")


def prepare_model(directory, *, shards=1, untie=False):
    """Return a model with stale copies, a patch for it, and the files that applying it to a new directory gives."""
    model = write_llama(directory / "model", "BF16", shards=shards)
    for name in STALE:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text("the old weights")
    edits = [build_neuron_edit(), build_low_rank_edit()]
    if untie:
        edits.append(AddRows(HEAD, 0, np.array([2]), draw_random_array(1, WIDTH)))
    patch = make_patch(directory / "patch", model, edits)
    return model, patch, read_file_bytes(apply(patch, model, directory / "expected").folder)


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    monkeypatch.setattr(disk.os, "fsync", lambda _: None)


def capture_states(action, model, monkeypatch):
    """Run `action`, and copy the model and its undo directory as a kill before each rename would leave them."""
    states = {}

    def take_snapshot():
        directories = (model, get_undo_directory(model))
        key = tuple(tuple(sorted(read_file_bytes(directory).items())) for directory in directories)
        if key not in states:
            copy = model.parent / f"{action.__name__}-{len(states)}"
            for directory in filter(Path.exists, directories):
                shutil.copytree(directory, copy / directory.name)
            states[key] = copy / model.name

    def wrap_with_snapshot(function):
        return lambda *args, **kwargs: (take_snapshot(), function(*args, **kwargs))[1]

    def map_serially(function, items, _):
        return [wrap_with_snapshot(function)(item) for item in items]

    with monkeypatch.context() as context:
        context.setattr(Path, "rename", wrap_with_snapshot(Path.rename))
        context.setattr(shutil, "rmtree", wrap_with_snapshot(shutil.rmtree))
        for module in (in_place, journal):
            context.setattr(module, "map_in_parallel", map_serially)
        action()
    return list(states.values())


@pytest.mark.parametrize(("shards", "untie"), [(1, False), (1, True), (3, True)])
def test_from_every_intermediate_state_the_model_can_be_finished_or_reverted(tmp_path, monkeypatch, shards, untie):
    model, patch, expected = prepare_model(tmp_path, shards=shards, untie=untie)
    original = read_file_bytes(model)

    def apply_in_place():
        apply(patch, model, in_place=True)
        assert read_file_bytes(model) == expected

    def revert_in_place():
        revert(model)
        assert read_file_bytes(model) == original
        assert not get_undo_directory(model).exists()

    states = capture_states(apply_in_place, model, monkeypatch) + capture_states(revert_in_place, model, monkeypatch)
    assert len(states) > 15
    for state in states:
        files = read_file_bytes(state)
        unpatched = all(files.get(name) == content for name, content in original.items() if name not in STALE)
        if not (unpatched or files == expected):
            assert "config.json" not in files
            assert not files.keys() & set(STALE)
            with pytest.raises(PatchkitError, match="interrupted"):
                Checkpoint(state)

        other = shutil.copytree(state.parent, state.parent.with_suffix(".other")) / state.name
        revert(other)
        assert read_file_bytes(other) == original
        if not list(get_undo_directory(state).glob("1/applied.json")):
            apply(patch, state, in_place=True)
        assert read_file_bytes(state) == expected


def test_a_full_disk_at_any_point_leaves_the_original(tmp_path, monkeypatch):
    model, patch, expected = prepare_model(tmp_path, shards=2, untie=True)
    original = read_file_bytes(model)
    for failing_call in itertools.count():
        calls = itertools.count()

        def fsync(_, calls=calls, failing_call=failing_call):
            if next(calls) == failing_call:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(disk.os, "fsync", fsync)
        try:
            apply(patch, model, in_place=True)
            break
        except OSError:
            assert read_file_bytes(model) == original
    assert failing_call > 10
    assert read_file_bytes(model) == expected


def test_a_torn_write_is_reverted(tmp_path):
    model, patch, _ = prepare_model(tmp_path)
    original = read_file_bytes(model)
    location = Checkpoint(model).tensors[build_low_rank_edit().tensor]
    apply(patch, model, in_place=True)
    (get_undo_directory(model) / "1" / "applied.json").rename(get_undo_directory(model) / "1" / "pending.json")
    with location.path.open("r+b") as file:
        file.seek(location.start + 5)
        file.write(b"\xff" * 20)
    revert(model)
    assert read_file_bytes(model) == original


def test_undo_data_holds_only_the_overwritten_values_and_the_file_is_not_copied(tmp_path):
    model = write_llama(tmp_path / "model")
    inode = (model / "model.safetensors").stat().st_ino
    apply(make_patch(tmp_path / "patch", model, [build_neuron_edit([1, 5])]), model, in_place=True)
    assert (get_undo_directory(model) / "1" / "saved.bin").stat().st_size == 2 * WIDTH * 4
    assert (model / "model.safetensors").stat().st_ino == inode


@pytest.mark.parametrize(
    ("axes", "max_indices", "saved_count"), [((0, 0), 2, 2 * 5), ((1, 1), 2, 3 * 4), ((0, 1), 2, 60), ((0, 0), 1, 60)]
)
def test_edits_to_stacked_experts_apply_in_place_and_revert(tmp_path, monkeypatch, axes, max_indices, saved_count):
    monkeypatch.setattr(undo, "MAX_REGION_INDICES", max_indices)
    model = write_llama(tmp_path / "model", extra={"experts": draw_random_array(3, 4, 5)})
    edits = [
        AddRows("experts", axis, np.array([1]), draw_random_array(1, 5 - axis), 2 * index)
        for index, axis in enumerate(axes)
    ]
    patch = make_patch(tmp_path / "patch", model, edits)
    original = read_file_bytes(model)
    expected = read_file_bytes(apply(patch, model, tmp_path / "expected").folder)
    apply(patch, model, in_place=True)
    assert read_file_bytes(model) == expected
    assert (get_undo_directory(model) / "1" / "saved.bin").stat().st_size == 4 * saved_count
    revert(model)
    assert read_file_bytes(model) == original


def test_chained_patches_revert_one_at_a_time(tmp_path):
    model, patch, first = prepare_model(tmp_path)
    original = read_file_bytes(model)
    apply(patch, model, in_place=True)
    with pytest.raises(Refused, match="already holds"):
        apply(patch, model, in_place=True)
    apply(make_patch(tmp_path / "second", model, [build_neuron_edit(seed=4)]), model, in_place=True)
    for label, expected in (("second", first), ("patch", original)):
        assert revert(model).patches[0]["label"] == label
        assert read_file_bytes(model) == expected
    with pytest.raises(InvalidInput, match="nothing to revert"):
        revert(model)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model/model.safetensors", "has changed since"),
        ("model/applied_patches.json", "has changed since"),
        ("model.undo/1/saved.bin", "damaged"),
        ("model.undo/1/applied.json", "damaged"),
    ],
)
def test_revert_touches_nothing_after_later_changes_or_damage(tmp_path, name, message):
    model, patch, _ = prepare_model(tmp_path)
    apply(patch, model, in_place=True)
    content = bytearray((tmp_path / name).read_bytes())
    inside_digest = content.rfind(b"blake3:") + 9 if name.endswith(".json") else 0
    content[
        Checkpoint(model).tensors[build_low_rank_edit().tensor].start if "safetensors" in name else inside_digest
    ] ^= 1
    (tmp_path / name).write_bytes(content)
    before = read_file_bytes(tmp_path)
    with pytest.raises(PatchkitError, match=message):
        revert(model)
    assert read_file_bytes(tmp_path) == before


def test_a_wrong_base_is_not_modified(tmp_path):
    _, patch, _ = prepare_model(tmp_path)
    wrong = write_llama(tmp_path / "wrong", "BF16", extra={"model.norm.weight": draw_random_array(WIDTH, dtype="BF16")})
    before = read_file_bytes(wrong)
    with pytest.raises(BaseMismatch, match=r"norm\.weight"):
        apply(patch, wrong, in_place=True)
    assert read_file_bytes(wrong) == before
    assert not get_undo_directory(wrong).exists()


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_linked_files_are_refused(tmp_path, link):
    model, patch, _ = prepare_model(tmp_path)
    blob = (model / "model.safetensors").rename(tmp_path / "blob")
    link(blob, model / "model.safetensors")
    before = read_file_bytes(tmp_path)
    with pytest.raises(Refused, match="linked files"):
        apply(patch, model, in_place=True)
    assert read_file_bytes(tmp_path) == before


def test_a_cache_snapshot_is_refused_even_without_links(tmp_path):
    model, patch, _ = prepare_model(tmp_path)
    snapshot = shutil.copytree(model, tmp_path / "models--org--name" / "snapshots" / ("a" * 40))
    with pytest.raises(Refused, match="Hugging Face cache"):
        apply(patch, snapshot, in_place=True)


def test_only_one_process_changes_a_directory_at_a_time(tmp_path):
    model, patch, _ = prepare_model(tmp_path)
    with lock_model_directory(model), pytest.raises(Refused, match="Another patchkit"):
        apply(patch, model, in_place=True)
