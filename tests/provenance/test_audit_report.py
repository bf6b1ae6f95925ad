"""`audit --report` writes one self-contained page, which has no private text and can be signed."""

import hashlib
import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from provenance.evidence import build_evaluation_document, create_evaluated_patch, run_command
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey
from support.checkpoints import build_low_rank_edit

from patchkit import __version__
from patchkit.api.audit import audit
from patchkit.checkpoint.apply import apply
from patchkit.patch.store import read_patch
from patchkit.provenance import signing
from patchkit.provenance.statement import format_current_time
from patchkit.publishing.bundle import write_evidence
from patchkit.publishing.publish import publish
from patchkit.recipe.verdict import append_evaluation


class Page(HTMLParser):
    """`text` is the visible text on one line, and `elements` has each tag with its attribute names."""

    def __init__(self, path):
        super().__init__()
        self.elements = []
        self._chunks = []
        self.source = path.read_text("utf-8")
        self.feed(self.source)
        self.text = " ".join(" ".join(self._chunks).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, *(name for name, _ in attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self._chunks.append(data)


@pytest.fixture
def render_page(tmp_path):
    def render(target, **options):
        path = tmp_path / f"report-{len(list(tmp_path.glob('*.html')))}.html"
        audit(target, report=path, **options)
        return Page(path)

    return render


def test_the_page_has_the_model_date_version_signer_attacks_and_risks(tmp_path, base, patch, render_page):
    public_key = signing.keygen(tmp_path / "key")
    publish(patch, "me/erased", sign=tmp_path / "key", dry_run=True, output=tmp_path / "signed")
    page = render_page(tmp_path / "signed", base=base, key=public_key)
    for expected in (
        "Erasure audit: chess The audit passed.",
        read_patch(patch).base.identity,
        f"Date of the audit {format_current_time()[:4]}-",
        f"patchkit version {__version__}",
        f"Verified, key {signing.compute_key_id(signing.read_public_key(public_key))}",
        "Tests 11 passed 0 failed 0 inconclusive",
        "Starting the model's reply for it 0 of 100 (0%) at most 25% passed",
        "By the author: other languages.",
        "Remaining risk Relearning was not tested",
    ):
        assert expected in page.text
    assert not {name for element in page.elements for name in element} & {"script", "link", "img", "src", "href"}
    assert not re.search(r"url\(|@import", page.source)


def test_an_earlier_failure_is_in_the_history_and_in_the_conclusion(patch, render_page):
    evaluation = append_evaluation(build_evaluation_document(patch, remembered=60), build_evaluation_document(patch))
    write_evidence(patch, read_patch(patch), evaluation=evaluation)
    text = render_page(patch).text
    assert "The audit did not pass." in text
    assert "1 version 3 10 of 11 failed Asked directly" in text
    assert "2 version 3 11 of 11 None" in text


def test_altered_files_and_an_unassessed_erasure_are_not_reported_as_a_pass(patch, render_page):
    assert "The erasure was not assessed." in render_page(patch, integrity_only=True).text
    (patch / "README.md").write_text("Altered.")
    text = render_page(patch).text
    assert "The audit did not pass." in text
    assert "Every file has the fingerprint that its author recorded failed" in text


def test_the_page_counts_records_and_has_no_private_label_file_name_or_path(tmp_path, base, patch, render_page):
    private_patch = create_evaluated_patch(
        tmp_path / "Kowalt", base, [build_low_rank_edit()], method="fpga", label="Ines Kowalt", remembered=7
    )
    model = apply([patch, private_patch], base, tmp_path / "model").folder
    for target in (private_patch, model):
        (target / "Kowalt.csv").write_text("")
        page = render_page(target, base=base)
        assert "Records 93 erased 7 survives 7 not found" in page.text
        assert "The highest rate was 7 of 100 (7%)" in page.text
        assert "Kowalt" not in page.source
        assert tmp_path.name not in page.source


def test_users_text_stays_text(tmp_path, base, render_page):
    def render_with(text, name):
        directory = create_evaluated_patch(tmp_path / name, base, label=text, stress=True)
        evaluation = build_evaluation_document(directory, stress=True) | {"not_run": [text]}
        evaluation["measurements"][-1] |= {"name": "custom", "title": text}
        write_evidence(directory, read_patch(directory), evaluation=evaluation)
        return render_page(directory)

    text = '</title><script>alert(1)</script><img src=x onerror="y"> &amp; {{ 7*7 }}'
    page = render_with(text, "markup")
    assert page.elements == render_with("plain", "plain").elements
    assert page.text.count(text) == 5


@pytest.mark.parametrize("algorithm", ["ed25519", "ecdsa-p256"])
def test_a_signed_page_verifies_until_it_changes(tmp_path, patch, algorithm):
    public_key = signing.keygen(tmp_path / "key", algorithm=algorithm)
    path = tmp_path / "audit.html"
    result = json.loads(run_command("audit", patch, "--report", path, "--sign", tmp_path / "key", "--json").stdout)
    assert run_command("audit", path, "--key", public_key).exit_code == 0
    assert run_command("audit", path, "--key", signing.keygen(tmp_path / "other")).exit_code == 1

    key = signing.read_public_key(public_key)
    envelope = Envelope.from_dict(json.loads((tmp_path / "audit.html.dsse.json").read_text()))
    envelope.verify([SSlibKey.from_crypto(key, keyid=signing.compute_key_id(key))], 1)
    digest = json.loads(envelope.payload)["subject"][0]["digest"]["sha256"]
    assert digest == result["report_sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()

    path.write_bytes(path.read_bytes().replace(b"chess", b"poker"))
    assert audit(path, key=public_key).signature == "invalid signature"
    (tmp_path / "audit.html.dsse.json").unlink()
    assert not audit(path, key=public_key).ok


def test_unusable_report_options_exit_with_two_and_write_nothing(tmp_path, patch):
    existing_path = tmp_path / "existing.html"
    existing_path.write_text("Existing.")
    for arguments in (
        [patch, "--report", existing_path],
        [patch, "--report", tmp_path / "report.pdf"],
        [patch, "--report", tmp_path / "absent/report.html"],
        [patch, "--report", tmp_path / "report.html", "--sign", tmp_path / "absent"],
        [patch, "--sign", tmp_path / "absent"],
        [existing_path],
    ):
        result = run_command("audit", *arguments)
        assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert [(path.name, path.read_text()) for path in tmp_path.glob("*.*")] == [("existing.html", "Existing.")]


def test_the_page_needs_no_torch(tmp_path, base, patch):
    script = "import sys; sys.modules.update(torch=None, scipy=None); from patchkit.cli import main; main()"
    arguments = ["audit", patch, "--base", base, "--report", tmp_path / "audit.html"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)
    assert "The audit passed." in Page(tmp_path / "audit.html").text
