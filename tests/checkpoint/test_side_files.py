"""A patched model keeps the base's side files, and no copy of its weights."""

import base64
import os

import pytest
from support.checkpoints import build_neuron_edit, make_patch, read_file_bytes, write_llama
from support.weight_copies import PNG_HEADER, WEIGHT_COPIES, create_zip, write_files, write_weight_copies

from patchkit.checkpoint.apply import apply, revert
from patchkit.checkpoint.loader_files import is_loader_file
from patchkit.errors import InvalidInput

MODEL_FILES = {"README.md", "applied_patches.json", "config.json", "model.safetensors"}
SENTENCEPIECE_MODEL = b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02"


@pytest.fixture
def base(tmp_path):
    return write_llama(tmp_path / "base")


@pytest.fixture
def patch(tmp_path, base):
    return make_patch(tmp_path / "patch", base, [build_neuron_edit()])


def test_copies_of_the_weights_are_left_out_and_reported_whatever_their_name(tmp_path, base, patch):
    write_weight_copies(base, base)
    result = apply(patch, base, tmp_path / "output")
    assert read_file_bytes(result.folder).keys() == MODEL_FILES
    assert set(result.left_out) == WEIGHT_COPIES.keys()


def test_files_without_weights_are_copied(tmp_path, base, patch):
    image = PNG_HEADER + bytes(range(256)) * 20
    files = {
        "tokenizer.model": SENTENCEPIECE_MODEL,
        "custom_name.sp": SENTENCEPIECE_MODEL,
        "tokenizer.json": b'{"precompiled_charsmap": "%b"}' % base64.b64encode(image),
        "training_args.bin": create_zip({"training_args/data.pkl": b"\x80\x02", "training_args/version": b"3"}),
        "assets/logo.png": image,
        "USAGE.md": b"![logo](data:image/png;base64,%b)" % base64.b64encode(image),
        "LICENSE": "© Société\f".encode("latin-1"),
        "NOTICE": "© Société".encode("utf-16"),
        "words.txt": b"word\n" * 2000,
        "runs/events.out.tfevents.1": b"\x18" + bytes(11) + b"\t" + bytes(8) + b"\x1a\rbrain.Event:2",
        "empty": b"",
    }
    write_files(base, files)
    result = apply(patch, base, tmp_path / "output")
    assert result.left_out == []
    assert files.items() <= read_file_bytes(result.folder).items()


def test_links_special_files_and_nested_clones_are_left_out(tmp_path, base, patch):
    (base / "latest").symlink_to("model.safetensors")
    (base / "original").symlink_to(write_llama(tmp_path / "copy"))
    (base / "broken").symlink_to("absent")
    os.mkfifo(base / "pipe")
    write_files(base, {"clone/.git/HEAD": b"ref: refs/heads/main", ".git": b"gitdir: ../elsewhere"})
    result = apply(patch, base, tmp_path / "output")
    assert set(os.listdir(result.folder)) == MODEL_FILES
    assert set(result.left_out) == {"latest", "original", "broken", "pipe", "clone/.git", ".git"}


@pytest.mark.parametrize("name", ["tokenizer.json", "additional_chat_templates"])
def test_a_broken_link_that_transformers_reads_is_an_error(tmp_path, base, patch, name):
    (base / name).symlink_to("absent")
    with pytest.raises(InvalidInput, match=name):
        apply(patch, base, tmp_path / "output")


def test_in_place_moves_the_copies_out_and_revert_restores_them(tmp_path, base, patch):
    write_weight_copies(base, base)
    write_files(base, {"backup-06:00": (base / "model.safetensors").read_bytes()})
    (base / "original").symlink_to(write_llama(tmp_path / "copy"))
    (base / "backup.tar").chmod(0o640)
    before = read_file_bytes(tmp_path)

    apply(patch, base, in_place=True)
    assert read_file_bytes(base).keys() == MODEL_FILES
    assert not (base / "original").exists()

    revert(base)
    assert read_file_bytes(tmp_path) == before
    assert (base / "original").readlink() == tmp_path / "copy"
    assert (base / "backup.tar").stat().st_mode & 0o777 == 0o640


def test_the_file_names_that_transformers_declares_are_loader_files():
    from transformers import utils
    from transformers.utils import hub

    names = [
        utils.AUDIO_TOKENIZER_NAME,
        utils.CONFIG_NAME,
        utils.FEATURE_EXTRACTOR_NAME,
        utils.GENERATION_CONFIG_NAME,
        utils.IMAGE_PROCESSOR_NAME,
        utils.PROCESSOR_NAME,
        utils.VIDEO_PROCESSOR_NAME,
        hub.CHAT_TEMPLATE_FILE,
        hub.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
        f"{hub.CHAT_TEMPLATE_DIR}/default.jinja",
    ]
    assert [name for name in names if not is_loader_file(name)] == []
