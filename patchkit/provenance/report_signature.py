"""Signs and verifies an audit report: a DSSE envelope over an in-toto Statement whose subject is the report."""

import hashlib
import json
from pathlib import Path

from patchkit.provenance.checks import check_signature
from patchkit.provenance.report import Report
from patchkit.provenance.signing import PrivateKey, PublicKey, sign_payload, verify_envelope
from patchkit.provenance.statement import STATEMENT_TYPE
from patchkit.storage.files import read_bytes
from patchkit.storage.json_files import MAX_JSON_BYTES

PREDICATE_TYPE = "urn:patchkit:audit-report:v1"


def get_envelope_path(report_path: Path) -> Path:
    return report_path.with_name(f"{report_path.name}.dsse.json")


def sign_report(content: bytes, key: PrivateKey) -> str:
    return sign_payload(_build_payload(content), key)


def verify_report(report_path: Path, key: PublicKey) -> Report:
    """Return an audit whose only check is that `key` signed the current content of `report_path`."""
    envelope_path = get_envelope_path(report_path)
    envelope = read_bytes(envelope_path, MAX_JSON_BYTES) if envelope_path.exists() else None
    payload = _build_payload(read_bytes(report_path, MAX_JSON_BYTES))
    report = Report(str(report_path), "report", integrity_only=True)
    check_signature(report, verify_envelope(envelope, payload, key), key)
    return report


def _build_payload(content: bytes) -> bytes:
    """The subject's name is constant, so renaming the report and its envelope does not invalidate the signature."""
    subject = {"name": "audit-report", "digest": {"sha256": hashlib.sha256(content).hexdigest()}}
    statement = {"_type": STATEMENT_TYPE, "subject": [subject], "predicateType": PREDICATE_TYPE, "predicate": {}}
    return json.dumps(statement).encode()
