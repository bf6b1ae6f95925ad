"""Ed25519 and ECDSA P-256 keys, and DSSE envelopes over a statement's exact bytes."""

import base64
import hashlib
import json
import os
from enum import StrEnum
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from patchkit.errors import InvalidInput
from patchkit.storage.atomic import require_new
from patchkit.storage.files import read_bytes
from patchkit.storage.json_files import parse_json

PrivateKey = Ed25519PrivateKey | ec.EllipticCurvePrivateKey
PublicKey = Ed25519PublicKey | ec.EllipticCurvePublicKey

PAYLOAD_TYPE = "application/vnd.in-toto+json"
_MAX_KEY_BYTES = 2**20


class SignatureState(StrEnum):
    """The result of verifying an envelope."""

    UNSIGNED = "unsigned"
    UNKNOWN_KEY = "signed by an unknown key"
    THIS_KEY = "signed by this key"
    INVALID = "invalid signature"


def keygen(path: str | Path, *, algorithm: str = "ed25519") -> Path:
    """Write a private key to `path` with mode 600, and return the public key's path, `path.pub`.

    `algorithm` is "ed25519" or "ecdsa-p256". OpenSSF's model-signing verifies only the latter.
    """
    if algorithm not in ("ed25519", "ecdsa-p256"):
        raise InvalidInput(f"algorithm={algorithm!r} is not supported. Give 'ed25519' or 'ecdsa-p256'.")
    private_path = Path(path)
    public_path = Path(f"{private_path}.pub")
    require_new(private_path)
    require_new(public_path)
    key = Ed25519PrivateKey.generate() if algorithm == "ed25519" else ec.generate_private_key(ec.SECP256R1())
    private_path.parent.mkdir(parents=True, exist_ok=True)
    # Exclusive creation, because an atomic rename could replace an existing key.
    with open(private_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    with public_path.open("xb") as file:
        file.write(key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
    return public_path


def read_private_key(path: str | Path) -> PrivateKey:
    try:
        key = serialization.load_pem_private_key(read_bytes(Path(path), _MAX_KEY_BYTES), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if isinstance(key, Ed25519PrivateKey) or (isinstance(key, ec.EllipticCurvePrivateKey) and _is_p256(key.curve)):
        return key
    raise InvalidInput(
        f"{path} is not an unencrypted Ed25519 or ECDSA P-256 private key in PEM. `patchkit keygen` creates one."
    )


def read_public_key(path: str | Path) -> PublicKey:
    try:
        key = serialization.load_pem_public_key(read_bytes(Path(path), _MAX_KEY_BYTES))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if isinstance(key, Ed25519PublicKey) or (isinstance(key, ec.EllipticCurvePublicKey) and _is_p256(key.curve)):
        return key
    raise InvalidInput(
        f"{path} is not an Ed25519 or ECDSA P-256 public key in PEM. Give the .pub file from `patchkit keygen`."
    )


def compute_key_id(key: PublicKey) -> str:
    """Return the SHA-256 of the key's DER encoding."""
    return hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()


def sign_payload(payload: bytes, key: PrivateKey) -> str:
    """Return the envelope. Signing is deterministic (RFC 6979 for ECDSA), so publishing again changes no file."""
    message = _encode_for_signing(payload)
    if isinstance(key, Ed25519PrivateKey):
        signature = key.sign(message)
    else:
        signature = key.sign(message, ec.ECDSA(hashes.SHA256(), deterministic_signing=True))
    envelope = {
        "payloadType": PAYLOAD_TYPE,
        "payload": base64.b64encode(payload).decode(),
        "signatures": [{"keyid": compute_key_id(key.public_key()), "sig": base64.b64encode(signature).decode()}],
    }
    return json.dumps(envelope, indent=2) + "\n"


def verify_envelope(envelope: bytes | None, payload: bytes, key: PublicKey | None) -> SignatureState:
    """Return whether `key` signed exactly `payload`. A key id is unauthenticated, so it never grants trust."""
    if envelope is None:
        return SignatureState.UNSIGNED
    try:
        document = parse_json(envelope, "The envelope")
        signatures = [(entry.get("keyid"), decode_base64(entry["sig"])) for entry in document["signatures"]]
        if not signatures or document["payloadType"] != PAYLOAD_TYPE or decode_base64(document["payload"]) != payload:
            return SignatureState.INVALID
    except (InvalidInput, LookupError, TypeError, AttributeError, ValueError):
        return SignatureState.INVALID
    if key is None:
        return SignatureState.UNKNOWN_KEY
    if any(_is_valid_signature(signature, payload, key) for _, signature in signatures):
        return SignatureState.THIS_KEY
    if any(key_id == compute_key_id(key) for key_id, _ in signatures):
        return SignatureState.INVALID
    return SignatureState.UNKNOWN_KEY


def decode_base64(text: str) -> bytes:
    """Decode either base64 alphabet, as DSSE requires."""
    return base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)


def _is_p256(curve: ec.EllipticCurve) -> bool:
    return isinstance(curve, ec.SECP256R1)


def _is_valid_signature(signature: bytes, payload: bytes, key: PublicKey) -> bool:
    try:
        if isinstance(key, Ed25519PublicKey):
            key.verify(signature, _encode_for_signing(payload))
        else:
            key.verify(signature, _encode_for_signing(payload), ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        return False
    return True


def _encode_for_signing(payload: bytes) -> bytes:
    """Return DSSE's pre-authentication encoding of `payload`."""
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)
