"""An audit's findings, as JSON and as text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from patchkit.errors import PatchkitError
from patchkit.provenance.claims import Claims
from patchkit.provenance.independent_result import IndependentResult
from patchkit.provenance.signing import SignatureState
from patchkit.provenance.statement import Statement

_STATUS_TEXT = {True: "verified", False: "FAILED", None: "not checked"}


@dataclass(frozen=True)
class Check:
    """`held` is True if the check passed, False if it failed, and None if it did not run."""

    name: str
    held: bool | None
    detail: str

    @classmethod
    def from_problems(cls, name: str, problems: Iterable[str], success_detail: str) -> "Check":
        """Return a check that passes if `problems` is empty, and otherwise lists them."""
        messages = list(problems)
        return cls(name, not messages, "; ".join(messages) or success_detail)


@dataclass(frozen=True)
class Erasure:
    """One patch's target, date and base. `release` is the version of patchkit that made it."""

    label: str
    patch: str
    method: str | None
    created: str | None
    base: str | None
    base_identity: str
    includes: list[str]
    verdict: str
    release: str | None

    @classmethod
    def from_claims(cls, claims: Claims, statement: Statement | None) -> "Erasure":
        return cls(
            label=claims.manifest["label"],
            patch=claims.id,
            method=claims.method,
            created=statement.created if statement else None,
            base=claims.base_reference,
            base_identity=claims.manifest["base"]["identity"],
            includes=[included["label"] for included in claims.manifest["includes"]],
            verdict=claims.verdict,
            release=statement.release if statement else None,
        )


@dataclass
class Report:
    """`integrity` checks the files against their digests, and `efficacy` checks the evidence of erasure.

    `claimed` lists the author's unverified claims. `changes` describes a model that has no provenance. `revision` is
    the audited `repository@commit` of a target on the Hub, and `identity` the digest of an audited model's weights.
    `signer` is the id of the key whose signature was verified. `claims` has the documents of each of `erasures`.
    """

    target: str
    kind: str
    erasures: list[Erasure] = field(default_factory=list)
    signature: SignatureState = SignatureState.UNSIGNED
    integrity: list[Check] = field(default_factory=list)
    efficacy: list[Check] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    claimed: list[str] = field(default_factory=list)
    changes: list[dict[str, Any]] = field(default_factory=list)
    integrity_only: bool = False
    revision: str | None = None
    identity: str | None = None
    signer: str | None = None
    independent: IndependentResult | None = None
    report_file: str | None = None
    report_sha256: str | None = None
    claims: list[Claims] = field(default_factory=list, repr=False)

    @contextmanager
    def catch_errors(self, check_name: str) -> Iterator[None]:
        """Record a `PatchkitError` in the block as a failed integrity check, and continue after the block."""
        try:
            yield
        except PatchkitError as error:
            self.integrity.append(Check(check_name, False, str(error)))

    @property
    def intact(self) -> bool:
        return _is_passed(self.integrity)

    @property
    def effective(self) -> bool:
        return _is_passed(self.efficacy)

    @property
    def is_integrity_unchecked(self) -> bool:
        """Whether no integrity check ran, as for an endpoint."""
        return all(check.held is None for check in self.integrity)

    @property
    def ok(self) -> bool:
        if self.independent and self.is_integrity_unchecked:
            return self.effective
        return self.intact and (self.integrity_only or self.effective)

    def to_json(self) -> dict[str, Any]:
        document = asdict(self)
        del document["claims"]
        if self.independent:
            document["independent"]["verdict"] = self.independent.verdict
        return document | {
            "ok": self.ok,
            "integrity": {"ok": self.intact, "checks": document["integrity"]},
            "efficacy": {"ok": self.effective, "checks": document["efficacy"]},
        }

    def __str__(self) -> str:
        integrity = "not checked" if self.is_integrity_unchecked else "passed" if self.intact else "FAILED"
        exemption = " (not counted, because of --integrity-only)" if self.integrity_only else ""
        sections = {
            f"Integrity: {integrity}": _format_checks(self.integrity),
            "Changes from the base:": [f"{change['name']}: {change['summary']}" for change in self.changes],
            f"Efficacy: {'passed' if self.effective else 'FAILED'}{exemption}": _format_checks(self.efficacy),
            "The independent audit cannot conclude:": self.independent.limitations if self.independent else [],
            "Cautions:": self.cautions,
            "Claimed by the author, and not verified:": self.claimed,
        }
        lines = list(self._format_heading())
        for heading, rows in sections.items():
            if rows:
                lines += ["", heading, *(f"  {row}" for row in rows)]
        lines += ["", f"Audit {'passed' if self.ok else 'failed'}."]
        if self.report_file:
            lines.append(f"Wrote {self.report_file}, whose SHA-256 is {self.report_sha256}.")
        # A line break in a file name or in an author's note could imitate a finding.
        return "\n".join(" ".join(line.splitlines()) for line in lines)

    def _format_heading(self) -> Iterator[str]:
        if self.kind in ("report", "endpoint"):
            yield f"Audited: {self.target}"
        elif not self.erasures:
            yield f"{self.target} has no readable statement of what was erased."
        for erasure in self.erasures:
            included = f" (includes {', '.join(erasure.includes)})" if erasure.includes else ""
            yield f"Erased: {erasure.label}{included}"
            yield f"  when:  {erasure.created or 'not recorded'}"
            yield f"  from:  {erasure.base or f'a local model, {erasure.base_identity}'}"
            yield f"  patch: {erasure.patch} ({erasure.method or 'imported'})"


def _is_passed(checks: Sequence[Check]) -> bool:
    outcomes = {check.held for check in checks}
    return True in outcomes and False not in outcomes


def _format_checks(checks: Sequence[Check]) -> list[str]:
    return [f"{_STATUS_TEXT[check.held]:<12} {check.name}: {check.detail}" for check in checks]
