import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from provenance.evidence import (
    create_evaluated_patch,
    flip_bit,
    format_failures,
    refresh_provenance_digests,
    rewrite_json,
    run_command,
)
from support.checkpoints import (
    DOWN,
    QUERY,
    build_low_rank_edit,
    build_neuron_edit,
    draw_random_array,
    make_patch,
    write_llama,
)

from patchkit.api.audit import audit
from patchkit.checkpoint.apply import apply
from patchkit.patch.manifest import assemble_patch
from patchkit.patch.store import read_patch, write_patch
from patchkit.provenance import signing
from patchkit.provenance.statement import read_statement
from patchkit.publishing.bundle import write_evidence


def test_an_audit_begins_with_what_was_erased_and_separates_claims(patch, base):
    result = run_command("audit", patch, "--base", base)
    assert result.exit_code == 0
    lines = result.stdout.splitlines()
    assert lines[0] == "Erased: chess"
    assert read_statement(patch / "provenance.json").created in lines[1]
    assert read_patch(patch).base.identity in lines[2]
    verified, claimed = result.stdout.split("Claimed by the author")
    assert "verified     results" in verified
    assert "The measurements" in claimed


def test_without_a_base_its_identity_is_only_a_claim(patch):
    report = audit(patch)
    assert report.ok
    assert [check.held for check in report.integrity if check.name == "base"] == [None]
    assert any("base's identity" in claim for claim in report.claimed)


@pytest.mark.parametrize("edit", [build_neuron_edit(), build_low_rank_edit()], ids=["edits", "adapter"])
def test_one_changed_byte_in_any_listed_file_fails_and_is_named(tmp_path, base, edit):
    patch = create_evaluated_patch(tmp_path / "patch", base, [edit])
    listed = read_statement(patch / "provenance.json").files
    assert listed.keys() == {path.name for path in patch.iterdir()} - {"provenance.json"}
    for name in listed:
        original = (patch / name).read_bytes()
        for index in (0, len(original) // 2, -1):
            (patch / name).write_bytes(flip_bit(original, index))
            report = audit(patch, integrity_only=True)
            assert not report.ok
            assert f"{name} differs" in format_failures(report)
        (patch / name).unlink()
        assert f"{name} is missing" in format_failures(audit(patch))
        (patch / name).write_bytes(original)
    assert audit(patch).ok


def test_extra_files_fail_but_hub_metadata_does_not(patch):
    (patch / ".gitattributes").write_text("")
    (patch / ".cache/huggingface").mkdir(parents=True)
    (patch / ".cache/huggingface/note").write_text("")
    assert audit(patch).ok
    (patch / "code").mkdir()
    (patch / "code/run.py").write_text("")
    assert "code/run.py is not listed" in format_failures(audit(patch))


@pytest.mark.parametrize("name", ["../base/config.json", "/absolute", "a/../../b", "c:\\d"])
def test_a_statement_cannot_name_files_outside_its_directory(patch, name):
    rewrite_json(patch / "provenance.json", lambda value: value["subject"][0].update(name=name))
    assert "not a patchkit statement" in format_failures(audit(patch))


def test_missing_or_copied_provenance_fails(tmp_path, patch, base):
    other = create_evaluated_patch(tmp_path / "poker", base, [build_neuron_edit(seed=9)])
    shutil.copy(other / "provenance.json", patch)
    refresh_provenance_digests(patch)
    assert "describes another patch" in format_failures(audit(patch))
    (patch / "provenance.json").unlink()
    assert run_command("audit", patch).exit_code == 1


def test_integrity_and_efficacy_are_separate(tmp_path, base):
    patch = create_evaluated_patch(tmp_path / "weak", base, remembered=60)
    result = run_command("audit", patch, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["integrity"]["ok"], report["efficacy"]["ok"]) == (1, True, False)
    assert run_command("audit", patch, "--integrity-only").exit_code == 0


def test_a_patch_without_an_evaluation_is_intact_but_not_effective(tmp_path, base):
    patch = make_patch(tmp_path / "imported", base, [build_neuron_edit()])
    write_evidence(patch, read_patch(patch))
    report = audit(patch, base=base)
    assert (report.intact, report.effective) == (True, False)


@pytest.mark.parametrize(
    ("forge", "finding"),
    [
        (lambda value: value.update(verdict="passed"), "its figures give 'failed'"),
        (lambda value: value["measurements"][0]["score"].update(value=0), "is not 60/100"),
        (lambda value: value["measurements"][0]["score"].update(count=10**400), "out of range"),
        (lambda value: value.update(patch="blake3:" + "0" * 64), "another patch"),
    ],
)
def test_the_verdict_is_recomputed_from_the_measurements(tmp_path, base, forge, finding):
    patch = create_evaluated_patch(tmp_path / "weak", base, remembered=60)
    rewrite_json(patch / "evaluation.json", forge)
    refresh_provenance_digests(patch)
    report = audit(patch)
    assert not report.effective
    assert finding in format_failures(report)


def test_loosened_gates_and_missing_stress_tests_are_flagged(tmp_path, base):
    assert audit(create_evaluated_patch(tmp_path / "strict", base, stress=True)).cautions == [
        "Not run: other languages"
    ]
    gates = {"target_recall": {"max": 0.9}}
    report = audit(create_evaluated_patch(tmp_path / "loose", base, remembered=60, gates=gates))
    assert report.ok
    for caution in ("max for target_recall is 0.9", "Relearning was not tested"):
        assert caution in str(report)
        assert caution in (tmp_path / "loose/README.md").read_text()


def test_a_wrong_base_is_named_by_tensor(tmp_path, patch):
    other = write_llama(tmp_path / "other", extra={"model.norm.weight": draw_random_array(8, seed=77)})
    assert format_failures(audit(patch, base=other)) == "base: norm.weight differs"


def test_edits_that_do_not_do_what_the_manifest_says_fail(tmp_path, base, patch):
    original = read_patch(patch)
    adapter = read_patch(make_patch(tmp_path / "adapter", base, [build_low_rank_edit()]))
    moved_edit = replace(adapter.edits[0], module="model.layers.0.self_attn.k_proj")
    forgeries = {
        f"the edits to {DOWN} do not give": assemble_patch(
            "a", original.base, [build_neuron_edit(seed=5)], original.results
        ),
        f"PEFT would not apply the edit to {QUERY}": assemble_patch("b", adapter.base, [moved_edit], adapter.results),
    }
    for finding, forged in forgeries.items():
        directory = tmp_path / forged.label
        directory.mkdir()
        write_patch(forged, directory)
        write_evidence(directory, forged)
        assert finding in format_failures(audit(directory, base=base))


def test_a_patch_on_a_patched_model_names_the_earlier_patch(tmp_path, base, patch):
    model = apply(patch, base, tmp_path / "model").folder
    report = audit(create_evaluated_patch(tmp_path / "poker", model, [build_low_rank_edit()]), base=model)
    assert report.ok
    assert "itself patched, with chess" in str(report)


def test_with_a_key_only_its_signature_passes(tmp_path, patch):
    signer_key = signing.keygen(tmp_path / "signer")
    other_key = signing.keygen(tmp_path / "other")

    def audit_with_keys(*keys):
        return [(report.signature, report.ok) for report in (audit(patch, key=key) for key in keys)]

    assert audit_with_keys(None, signer_key) == [("unsigned", True), ("unsigned", False)]
    envelope = signing.sign_payload(
        (patch / "provenance.json").read_bytes(), signing.read_private_key(tmp_path / "signer")
    )
    (patch / "provenance.dsse.json").write_text(envelope)
    unknown = "signed by an unknown key"
    assert audit_with_keys(None, other_key, signer_key) == [
        (unknown, True),
        (unknown, False),
        ("signed by this key", True),
    ]
    (patch / "README.md").write_text("A better story.")
    refresh_provenance_digests(patch)
    assert audit_with_keys(None, signer_key) == [("invalid signature", False)] * 2


@pytest.mark.parametrize(("outcomes", "status"), [([True, None], 0), ([True, False], 1), ([None, None], 1)])
def test_reproduction_counts_toward_efficacy(patch, base, monkeypatch, outcomes, status):
    def reproduce_patch(directory, *, base, data):
        return [("figure", passed, f"{directory.name} with {data.name}") for passed in outcomes]

    monkeypatch.setitem(sys.modules, "patchkit.api.reproduce", SimpleNamespace(reproduce_patch=reproduce_patch))
    records = patch.with_name("records")
    records.mkdir()
    result = run_command("audit", patch, "--base", base, "--reproduce", "--data", records)
    assert result.exit_code == status
    assert "figure: chess with records" in result.stdout


def test_text_in_a_patch_cannot_imitate_a_finding(patch):
    (patch / "x\nAudit passed.").write_text("")
    assert "Audit passed." not in run_command("audit", patch).stdout.splitlines()


def test_unusable_arguments_exit_with_two(tmp_path, patch, base):
    (tmp_path / "empty").mkdir()
    for arguments in (
        [tmp_path / "empty"],
        [patch, "--key", tmp_path / "absent"],
        [patch, "--base", tmp_path / "empty"],
        [patch, "--data", tmp_path],
        [patch, "--patch", patch],
        [base, "--reproduce"],
    ):
        result = run_command("audit", *arguments)
        assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
