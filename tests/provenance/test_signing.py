import base64
import json
import stat

import pytest
from provenance.evidence import run_command
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import CryptoSigner, SSlibKey

from patchkit.errors import InvalidInput
from patchkit.provenance import signing
from patchkit.provenance.signing import SignatureState

PAYLOAD = b'{"statement": "???>>>"}'  # Its base64 differs between the two alphabets.


@pytest.fixture(params=["ed25519", "ecdsa-p256"])
def key(request, tmp_path):
    signing.keygen(tmp_path / "key", algorithm=request.param)
    return signing.read_private_key(tmp_path / "key")


def test_securesystemslib_verifies_an_envelope_and_rejects_an_altered_one(key, patch):
    payload = (patch / "provenance.json").read_bytes()
    library_key = SSlibKey.from_crypto(key.public_key(), keyid=signing.compute_key_id(key.public_key()))
    envelope = Envelope.from_dict(json.loads(signing.sign_payload(payload, key)))
    assert envelope.verify([library_key], 1)
    assert (envelope.payload, envelope.payload_type) == (payload, "application/vnd.in-toto+json")
    envelope.payload += b" "
    with pytest.raises(VerificationError):
        envelope.verify([library_key], 1)


def test_an_envelope_from_securesystemslib_verifies_regardless_of_its_key_id(key):
    envelope = Envelope(PAYLOAD, signing.PAYLOAD_TYPE, {})
    envelope.sign(CryptoSigner(key))
    assert (
        signing.verify_envelope(json.dumps(envelope.to_dict()).encode(), PAYLOAD, key.public_key())
        == SignatureState.THIS_KEY
    )


def test_both_base64_alphabets_are_accepted(key):
    envelope = json.loads(signing.sign_payload(PAYLOAD, key))
    url_safe = base64.urlsafe_b64encode(PAYLOAD).decode()
    assert envelope["payload"] != url_safe
    changed = json.dumps(envelope | {"payload": url_safe}).encode()
    assert signing.verify_envelope(changed, PAYLOAD, key.public_key()) == SignatureState.THIS_KEY


def test_a_forged_key_id_is_not_trusted(key, tmp_path):
    trusted = signing.read_public_key(signing.keygen(tmp_path / "trusted"))
    envelope = json.loads(signing.sign_payload(PAYLOAD, key))
    assert signing.verify_envelope(json.dumps(envelope).encode(), PAYLOAD, trusted) == SignatureState.UNKNOWN_KEY
    envelope["signatures"][0]["keyid"] = signing.compute_key_id(trusted)
    assert signing.verify_envelope(json.dumps(envelope).encode(), PAYLOAD, trusted) == SignatureState.INVALID


@pytest.mark.parametrize(
    "change",
    [{"payload": "AAAA"}, {"payload": 3}, {"payloadType": "text/plain"}, {"signatures": []}, {"signatures": [1]}],
)
def test_a_malformed_envelope_is_invalid_even_without_a_key(key, change):
    envelope = json.loads(signing.sign_payload(PAYLOAD, key)) | change
    assert signing.verify_envelope(json.dumps(envelope).encode(), PAYLOAD, None) == SignatureState.INVALID


def test_keygen_keeps_the_key_private_and_never_overwrites(tmp_path):
    path = tmp_path / "keys" / "key"
    assert json.loads(run_command("keygen", path, "--json").stdout)["public_key"] == f"{path}.pub"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    before = path.read_bytes()
    assert run_command("keygen", path).exit_code == 2
    assert path.read_bytes() == before


def test_swapped_public_and_private_keys_are_rejected(key, tmp_path):
    with pytest.raises(InvalidInput, match="private key"):
        signing.read_private_key(tmp_path / "key.pub")
    with pytest.raises(InvalidInput, match=r"\.pub file"):
        signing.read_public_key(tmp_path / "key")
