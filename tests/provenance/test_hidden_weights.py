"""An audit finds unpatched weights anywhere in a model or patch directory."""

import os
import shutil
import subprocess

import pytest
from provenance.evidence import format_failures, rewrite_json
from support.weight_copies import WEIGHT_COPIES, write_files, write_weight_copies

from patchkit.api.audit import audit
from patchkit.checkpoint.apply import apply
from patchkit.errors import Refused
from patchkit.provenance.statement import compute_sha256
from patchkit.publishing.publish import publish

needs_git = pytest.mark.skipif(shutil.which("git") is None, reason="needs git")


@pytest.fixture(params=["patch", "model"])
def target(request, tmp_path, base, patch):
    return patch if request.param == "patch" else apply(patch, base, tmp_path / "model").folder


def run_git(directory, *arguments):
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *arguments], cwd=directory, env=environment, check=True, capture_output=True)


def commit_all(directory):
    run_git(directory, "init")
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "-m", "Update")


def test_every_copy_of_the_weights_is_named(target, base):
    write_weight_copies(target, base)
    for report in (audit(target), audit(target, base=base)):
        assert [name for name in WEIGHT_COPIES if f"{name} may hold other weights" not in format_failures(report)] == []


@pytest.mark.parametrize(
    "name",
    [
        ".git/lfs/objects/ab/cd/abcd",
        ".git/index",
        ".git/objects/pack/pack-1.pack",
        f".git/objects/ab/{'c' * 38}",
        ".cache/huggingface/download/model.safetensors.incomplete",
    ],
)
def test_weights_in_metadata_directories_fail(target, base, name):
    write_files(target, {name: (base / "model.safetensors").read_bytes()})
    assert "may hold other weights" in format_failures(audit(target, base=base))


@needs_git
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_clone_passes_unless_its_history_has_other_weights(target, base, is_packed):
    def audit_clone():
        commit_all(target)
        if is_packed:
            run_git(target, "gc")
        return audit(target, base=base)

    write_files(target, {".git/lfs/objects/ab/cd/abcd": next(target.glob("*.safetensors")).read_bytes()})
    assert format_failures(audit_clone()) == ""
    shutil.copy(base / "model.safetensors", target / "old")
    commit_all(target)
    (target / "old").unlink()
    assert ".git/objects may hold other weights" in format_failures(audit_clone())


@needs_git
def test_a_pack_that_git_cannot_read_fails(target, base):
    commit_all(target)
    weights = (base / "model.safetensors").read_bytes()
    write_files(target, {".git/objects/pack/pack-1.pack": weights, ".git/objects/pack/pack-1.idx": b""})
    assert ".git/objects may hold other weights" in format_failures(audit(target, base=base))


def test_weights_that_the_provenance_lists_fail_and_are_not_published(patch, base):
    shutil.copy(base / "model.safetensors", patch / "LICENSE")
    subject = {"name": "LICENSE", "digest": {"sha256": compute_sha256(patch / "LICENSE")}}
    rewrite_json(patch / "provenance.json", lambda statement: statement["subject"].append(subject))
    assert format_failures(audit(patch)) == "other weights: LICENSE may hold other weights"
    with pytest.raises(Refused, match="LICENSE may hold other weights"):
        publish(patch, "me/patch", dry_run=True)
