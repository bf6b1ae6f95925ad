"""`model.sig`: an OpenSSF Model Signing signature, which is a Sigstore bundle over the SHA-256 of every file."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import PurePosixPath

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from patchkit.errors import InvalidInput
from patchkit.provenance.signing import PublicKey, SignatureState, decode_base64, sign_payload, verify_envelope
from patchkit.provenance.statement import (
    MODEL_SIGNATURE_FILE,
    PROVENANCE_FILE,
    SIGNATURE_FILE,
    STATEMENT_TYPE,
    Statement,
)
from patchkit.storage.json_files import parse_json

_BUNDLE_MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
_PREDICATE_TYPE = "https://model_signing/signature/v1.0"
# The Hub, git and `hf download` add all but the signature itself.
_IGNORED_PATHS = (".cache/huggingface", ".git", ".gitattributes", MODEL_SIGNATURE_FILE)


def sign_model(statement: Statement, envelope: bytes, key: ec.EllipticCurvePrivateKey) -> str:
    """Return the bundle for the files of `statement`, the statement itself and its `envelope`."""
    digests = _list_digests(statement, envelope)
    names = sorted(digests, key=PurePosixPath)
    root_digest = hashlib.sha256(b"".join(bytes.fromhex(digests[name]) for name in names)).hexdigest()
    payload = {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": statement.definition["externalParameters"]["patch"], "digest": {"sha256": root_digest}}],
        "predicateType": _PREDICATE_TYPE,
        "predicate": {
            "serialization": {
                "method": "files",
                "hash_type": "sha256",
                "allow_symlinks": False,
                "ignore_paths": _IGNORED_PATHS,
            },
            "resources": [{"name": name, "algorithm": "sha256", "digest": digests[name]} for name in names],
        },
    }
    public_pem = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    bundle = {
        "mediaType": _BUNDLE_MEDIA_TYPE,
        "verificationMaterial": {"publicKey": {"hint": hashlib.sha256(public_pem).hexdigest()}, "tlogEntries": []},
        "dsseEnvelope": json.loads(sign_payload(json.dumps(payload, indent=2).encode(), key)),
    }
    return json.dumps(bundle, indent=2) + "\n"


def verify_model_signature(
    bundle: bytes, statement: Statement, envelope: bytes | None, key: PublicKey | None
) -> SignatureState:
    """Return who signed `bundle`. It is invalid unless it lists exactly the files that `sign_model` would."""
    try:
        bundle_envelope = parse_json(bundle, MODEL_SIGNATURE_FILE)["dsseEnvelope"]
        payload = decode_base64(bundle_envelope["payload"])
        resources = parse_json(payload, MODEL_SIGNATURE_FILE)["predicate"]["resources"]
        digests = {resource["name"]: resource["digest"] for resource in resources}
    except (InvalidInput, LookupError, TypeError, AttributeError, ValueError):
        return SignatureState.INVALID
    if digests != _list_digests(statement, envelope):
        return SignatureState.INVALID
    return verify_envelope(json.dumps(bundle_envelope).encode(), payload, key)


def _list_digests(statement: Statement, envelope: bytes | None) -> Mapping[str, str]:
    contents = {PROVENANCE_FILE: statement.payload, SIGNATURE_FILE: envelope}
    return statement.files | {name: hashlib.sha256(data).hexdigest() for name, data in contents.items() if data}
