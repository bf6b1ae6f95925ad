"""A repository that is signed with an ECDSA key verifies with OpenSSF's model-signing."""

import json

import pytest
from huggingface_hub import snapshot_download
from provenance.evidence import (
    build_evaluation_document,
    create_evaluated_patch,
    flip_bit,
    format_failures,
    run_command,
)
from support.checkpoints import build_low_rank_edit, write_llama
from support.weight_copies import write_files

from patchkit.api.audit import audit
from patchkit.checkpoint.resolve import load, resolve_model
from patchkit.provenance.signing import keygen
from patchkit.publishing.bundle import write_evidence
from patchkit.publishing.publish import publish

REPOSITORY = "me/erased"


@pytest.fixture
def private_key(tmp_path):
    assert run_command("keygen", tmp_path / "key", "--algorithm", "ecdsa-p256").exit_code == 0
    return tmp_path / "key"


@pytest.fixture
def public_key(private_key):
    return private_key.with_name("key.pub")


@pytest.mark.parametrize("merged", [False, True])
def test_model_signing_verifies_a_download_and_rejects_any_change(hub, tmp_path, private_key, public_key, merged):
    verifying = pytest.importorskip("model_signing.verifying")
    hub.push("lab/tiny", write_llama(tmp_path / "tiny"))
    hub.push("lab/tiny", {"additional_chat_templates/tools.jinja": b"{{ tools }}"})
    patch = create_evaluated_patch(tmp_path / "patch", resolve_model("lab/tiny").directory)
    publish(patch, REPOSITORY, sign=private_key, merged=merged)
    directory = tmp_path / "download"
    snapshot_download(REPOSITORY, local_dir=directory)

    def verify_directory(key=public_key):
        verifying.Config().use_elliptic_key_verifier(public_key=key).verify(directory, directory / "model.sig")

    verify_directory()
    assert format_failures(audit(directory, key=public_key)) == ""
    with pytest.raises(ValueError, match="Key mismatch"):
        verify_directory(keygen(tmp_path / "other", algorithm="ecdsa-p256"))
    for name, content in hub.get_files(REPOSITORY).items():
        if name != "model.sig":
            write_files(directory, {name: flip_bit(content)})
            with pytest.raises(ValueError, match=f"Hash mismatch for .{{1,2}}{name}"):
                verify_directory()
            write_files(directory, {name: content})
    write_files(directory, {"extra.py": b""})
    with pytest.raises(ValueError, match="Extra files"):
        verify_directory()


def test_publishing_again_changes_nothing_and_retains_both_signatures(hub, patch, private_key, public_key):
    commit = publish(patch, REPOSITORY, sign=private_key).commit
    assert publish(patch, REPOSITORY, sign=private_key).commit == commit
    assert publish(patch, REPOSITORY).commit == publish(REPOSITORY, REPOSITORY).commit == commit
    assert "verified     model.sig" in str(audit(REPOSITORY, key=public_key))


def test_a_stale_model_signature_is_removed(hub, tmp_path, base, patch, private_key):
    keygen(tmp_path / "ed25519")
    publish(patch, REPOSITORY, sign=private_key, output=tmp_path / "copy")
    assert publish(patch, REPOSITORY, sign=tmp_path / "ed25519").removed == ["model.sig"]
    publish(patch, REPOSITORY, sign=private_key)
    assert (
        "model.sig"
        in publish(create_evaluated_patch(tmp_path / "new", base, [build_low_rank_edit()]), REPOSITORY).removed
    )
    write_evidence(tmp_path / "copy", load(patch), evaluation=build_evaluation_document(patch, stress=True))
    assert not (tmp_path / "copy/model.sig").exists()


def test_an_audit_rejects_a_model_signature_that_is_damaged_or_signs_other_files(
    hub, tmp_path, patch, private_key, public_key
):
    publish(patch, "me/other", sign=private_key)
    publish(patch, REPOSITORY, sign=private_key)
    damaged = json.loads(hub.get_files(REPOSITORY)["model.sig"])
    damaged["dsseEnvelope"]["signatures"][0]["sig"] = "AAAA"
    for bundle in (hub.get_files("me/other")["model.sig"], json.dumps(damaged).encode(), b"[]"):
        hub.push(REPOSITORY, {"model.sig": bundle})
        assert format_failures(audit(REPOSITORY, key=public_key)) == "model.sig: invalid signature"
