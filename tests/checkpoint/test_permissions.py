"""An output is never more readable than its inputs."""

import os

import numpy as np
import pytest
from provenance.evidence import create_evaluated_patch
from support.checkpoints import HEAD, WIDTH, draw_random_array, write_llama
from support.weight_copies import write_files

from patchkit.checkpoint import writer
from patchkit.checkpoint.apply import apply
from patchkit.patch.edits import AddRows
from patchkit.publishing.publish import publish
from patchkit.storage.permissions import get_mode


def set_modes(directory, directory_mode):
    for path in (directory, *directory.rglob("*")):
        path.chmod(directory_mode if path.is_dir() else directory_mode & 0o666)


def get_modes(directory):
    return {get_mode(path) for path in (directory, *directory.rglob("*"))}


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture
def base(tmp_path):
    base = write_llama(tmp_path / "models" / "base")
    write_files(base, {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"})
    set_modes(base, 0o755)
    return base


@pytest.fixture
def patch(tmp_path, base):
    """Unties the head, so that the config and the weights file are rewritten."""
    return create_evaluated_patch(
        tmp_path / "patch", base, [AddRows(HEAD, 0, np.array([2]), draw_random_array(1, WIDTH))]
    )


@pytest.mark.parametrize("mode", [0o700, 0o750, 0o755])
@pytest.mark.parametrize("restricted_input", ["base", "patch"])
def test_outputs_have_the_modes_of_the_most_restricted_input(tmp_path, base, patch, restricted_input, mode):
    set_modes({"base": base, "patch": patch}[restricted_input], mode)
    apply(patch, base, tmp_path / "applied")
    publish(patch, "me/model", merged=True, base=base, dry_run=True, output=tmp_path / "published")
    assert get_modes(tmp_path / "applied") == get_modes(tmp_path / "published") == {mode, mode & 0o666}


def test_a_published_copy_of_an_owner_only_patch_is_owner_only(tmp_path, patch):
    patch.chmod(0o700)
    publish(patch, "me/patch", dry_run=True, output=tmp_path / "output")
    assert get_modes(tmp_path / "output") == {0o700, 0o600}


def test_an_owner_only_file_stays_owner_only(tmp_path, base, patch):
    (base / "model.safetensors").chmod(0o600)
    output = apply(patch, base, tmp_path / "output").folder
    assert get_mode(output / "model.safetensors") == 0o600
    assert get_mode(output / "config.json") == 0o644


def test_an_owner_only_ancestor_restricts_an_output_outside_it(tmp_path, base, patch):
    base.parent.chmod(0o700)
    assert get_mode(apply(patch, base, tmp_path / "outside").folder) == 0o700
    assert get_mode(apply(patch, base, base.parent / "inside").folder) == 0o755


def test_group_access_is_not_passed_to_another_group(tmp_path, base, patch):
    base.chmod(0o750)
    try:
        os.chown(base, -1, base.stat().st_gid + 1)
    except PermissionError:
        pytest.skip("needs permission to change a directory's group")
    assert get_mode(apply(patch, base, tmp_path / "output").folder) == 0o700


def test_the_temporary_directory_is_owner_only(tmp_path, base, patch, monkeypatch):
    modes = []
    monkeypatch.setattr(writer, "require_space", lambda directory, _: modes.append(get_mode(directory)))
    apply(patch, base, tmp_path / "output")
    assert modes == [0o700]


@pytest.mark.parametrize("mode", [0o700, 0o755])
@pytest.mark.parametrize("undo_exists", [False, True])
def test_undo_data_is_owner_only_and_the_model_keeps_its_modes(base, patch, mode, undo_exists):
    set_modes(base, mode)
    if undo_exists:
        base.with_suffix(".undo").mkdir()
    undo_directory = apply(patch, base, in_place=True).undo
    assert {get_mode(undo_directory / name) for name in (".", "1", "1/old")} == {0o700}
    assert {get_mode(undo_directory / name) for name in ("1/applied.json", "1/saved.bin")} == {0o600}
    assert get_modes(base) == {mode, mode & 0o666}
