"""Collects exactly the files that publishing uploads. It never writes to the patch's directory."""

from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from patchkit.errors import InvalidInput, Refused, format_truncated_list
from patchkit.patch.manifest import Patch
from patchkit.patch.store import EVALUATION_FILE, RECIPE_FILE, read_patch
from patchkit.progress import log
from patchkit.provenance import checks
from patchkit.provenance.claims import Claims
from patchkit.provenance.hidden_weights import describe_weight_files, find_weights_in_patch
from patchkit.provenance.model_signature import sign_model, verify_model_signature
from patchkit.provenance.signing import PrivateKey, SignatureState, sign_payload, verify_envelope
from patchkit.provenance.statement import (
    CARD_FILE,
    FIGURE_FILE,
    MODEL_SIGNATURE_FILE,
    PROVENANCE_FILE,
    SIGNATURE_FILE,
    Statement,
    read_statement,
    write_statement,
)
from patchkit.provenance.target import AuditTarget, fetch_audit_target
from patchkit.publishing.bundle import list_patch_files, write_texts
from patchkit.reporting.card import render_card
from patchkit.reporting.licenses import License


@dataclass(frozen=True)
class PublicationSource:
    """A patch whose files match its provenance."""

    target: AuditTarget
    patch: Patch
    claims: Claims
    statement: Statement

    @property
    def files(self) -> dict[str, Path]:
        """The listed files, except the card and its figure, which are regenerated for the destination."""
        return {name: self.target.directory / name for name in self.statement.files.keys() - {CARD_FILE, FIGURE_FILE}}


def read_publication_source(reference: str | Path) -> PublicationSource:
    target = fetch_audit_target(reference)
    patch = read_patch(target.directory)
    if not target.has_file(PROVENANCE_FILE):
        raise InvalidInput(f"{reference} has no {PROVENANCE_FILE}. `patchkit evaluate --save` writes one.")
    statement = read_statement(target.directory / PROVENANCE_FILE)
    claims = Claims.read(target.read_document)
    unlisted_files = checks.list_unlisted_files(target, statement)
    required_files = {*list_patch_files(patch), RECIPE_FILE, EVALUATION_FILE}
    other_weights = statement.files.keys() & find_weights_in_patch(target, patch.manifest["weights"]["file"])
    problems = [
        *describe_weight_files(other_weights),
        *checks.list_altered_files(target, statement),
        *(f"{name} is not listed in {PROVENANCE_FILE}" for name in unlisted_files if name in required_files),
        *checks.list_misstatements(statement, claims, merged=False),
        *(f"{EVALUATION_FILE}: {contradiction}" for contradiction in claims.find_contradictions()),
    ]
    if problems:
        advice = " To change the card, use --templates." if any(CARD_FILE in problem for problem in problems) else ""
        raise Refused(f"{reference} has been altered: {'; '.join(problems)}.{advice}")
    if unlisted_files:
        log.warning("Leaving out files that the provenance does not list: %s.", format_truncated_list(unlisted_files))
    return PublicationSource(target, patch, claims, statement)


def add_generated_files(
    files: dict[str, Path],
    staging_directory: Path,
    source: PublicationSource,
    *,
    repository: str,
    merged: bool,
    base_license: License,
    templates: Path | None,
    key: PrivateKey | None,
) -> dict[str, Path]:
    """Add a card that names `repository`, a statement over all files, and its signatures. This is deterministic."""
    created = source.statement.created
    card = render_card(
        source.claims,
        created=created,
        repository=repository,
        merged=merged,
        base_license=base_license,
        templates=templates,
    )
    files = files | write_texts(staging_directory, card)
    statement_path = staging_directory / PROVENANCE_FILE
    write_statement(
        statement_path, files, source.claims, created=created, merged=merged, release=source.statement.release
    )
    files[PROVENANCE_FILE] = statement_path
    statement = read_statement(statement_path)
    if key:
        files |= write_texts(staging_directory, _sign_statement(statement, key))
    else:
        files |= _select_valid_signatures(source.target, statement)
    return dict(sorted(files.items()))


def _sign_statement(statement: Statement, key: PrivateKey) -> dict[str, str]:
    """Return the signature files. OpenSSF's model-signing does not accept an Ed25519 key."""
    envelope = sign_payload(statement.payload, key)
    signatures = {SIGNATURE_FILE: envelope}
    if isinstance(key, EllipticCurvePrivateKey):
        signatures[MODEL_SIGNATURE_FILE] = sign_model(statement, envelope.encode(), key)
    return signatures


def _select_valid_signatures(target: AuditTarget, statement: Statement) -> dict[str, Path]:
    """Return the patch's existing signature files that also sign the new `statement`."""
    envelope = target.read_file(SIGNATURE_FILE)
    if not envelope:
        return {}
    if verify_envelope(envelope, statement.payload, None) == SignatureState.INVALID:
        log.warning("The card is new, so the patch's signature was dropped. Sign again with --sign.")
        return {}
    names = [SIGNATURE_FILE]
    bundle = target.read_file(MODEL_SIGNATURE_FILE)
    if bundle and verify_model_signature(bundle, statement, envelope, None) != SignatureState.INVALID:
        names.append(MODEL_SIGNATURE_FILE)
    return {name: target.directory / name for name in names}
