import json
import os
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import HfApi, get_session
from huggingface_hub.utils import hf_raise_for_status, httpx
from provenance.evidence import create_evaluated_patch, flip_bit, format_failures, run_command
from support.checkpoints import build_low_rank_edit, build_neuron_edit, read_file_bytes, write_llama
from support.hub import READ_TOKEN, Fault, compute_sha256

from patchkit.api.audit import audit
from patchkit.api.export import export
from patchkit.checkpoint.apply import apply
from patchkit.checkpoint.resolve import resolve_model
from patchkit.errors import Refused
from patchkit.patch.store import read_patch
from patchkit.provenance.signing import keygen
from patchkit.publishing.publish import publish
from patchkit.storage import hub_client

REPOSITORY = "me/erased"
COMMIT_REQUEST = r"POST .*/commit/"


@pytest.fixture
def adapter(tmp_path, base):
    return create_evaluated_patch(tmp_path / "adapter", base, [build_low_rank_edit()], method="scalpel")


def count_commits(hub):
    return len(hub.repos[REPOSITORY].list_history()) - 1


def test_publishing_is_one_private_commit_of_the_listed_files_only(hub, patch, tmp_path):
    (patch / "forget.txt").write_text("a secret")
    before = read_file_bytes(patch)
    result = run_command("publish", patch, REPOSITORY)
    assert result.exit_code == 0
    assert "forget.txt" in result.stderr
    assert (hub.repos[REPOSITORY].private, count_commits(hub)) == (True, 1)
    assert hub.get_files(REPOSITORY).keys() == before.keys() - {"forget.txt"}
    assert not any(
        os.fsencode(tmp_path) in data or b"hf_loopback" in data for data in hub.get_files(REPOSITORY).values()
    )
    assert read_file_bytes(patch) == before


def test_a_published_patch_applies_and_audits_by_id_without_torch(hub, patch, tmp_path):
    public_key = keygen(tmp_path / "key")
    publish(patch, REPOSITORY, sign=tmp_path / "key")
    script = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from patchkit.checkpoint.apply import apply
from patchkit.api.audit import audit
from patchkit.api.export import export
print(audit({REPOSITORY!r}, key={str(public_key)!r}))
print(audit(apply({REPOSITORY!r}, output="model").folder, key={str(public_key)!r}))
"""
    empty_cache = os.environ | {"HF_HUB_CACHE": str(tmp_path / "another")}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=empty_cache, capture_output=True, text=True
    )
    for line in ("Audit passed.", "signed by this key", "verified     base", "from:  lab/tiny@"):
        assert result.stdout.count(line) == 2, result.stdout + result.stderr


def test_an_audit_by_id_names_changed_missing_and_extra_files(hub, patch):
    publish(patch, REPOSITORY, tag="v1")
    for name, data in hub.get_files(REPOSITORY, "v1").items():
        hub.push(REPOSITORY, {name: flip_bit(data, 0)})
        assert name in format_failures(audit(REPOSITORY, skip_base=True))
        hub.push(REPOSITORY, {name: data})
    hub.push(REPOSITORY, {"edits.safetensors": None, "huge.bin": b"weights"})
    findings = format_failures(audit(REPOSITORY))
    assert "edits.safetensors is missing" in findings
    assert "huge.bin is not listed" in findings
    assert not any("huge.bin" in request for request, _ in hub.requests)
    assert audit(f"{REPOSITORY}@v1").ok
    assert run_command("audit", "me/absent").exit_code == 2


def test_an_audit_from_the_cache_says_so(hub, patch, monkeypatch):
    pinned = f"{REPOSITORY}@{publish(patch, REPOSITORY).commit}"
    assert "cached copy" not in str(audit(pinned))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    report = audit(pinned)
    assert report.ok
    assert "cached copy" in str(report)
    assert "HF_HUB_OFFLINE" in run_command("publish", patch, REPOSITORY).stderr


def test_publishing_again_changes_nothing_and_keeps_the_signature(hub, patch, tmp_path):
    public_key = keygen(tmp_path / "key")
    first = publish(patch, REPOSITORY, sign=tmp_path / "key", tag="v1")
    for repeated in (
        publish(patch, REPOSITORY, sign=tmp_path / "key", tag="v1"),
        publish(patch, REPOSITORY),
        publish(REPOSITORY, REPOSITORY),
    ):
        assert (repeated.commit, repeated.changed) == (first.commit, False)
    assert count_commits(hub) == 1
    assert audit(REPOSITORY, key=public_key).ok


def test_a_new_version_removes_the_old_ones_files(hub, patch, adapter, tmp_path):
    keygen(tmp_path / "key")
    publish(adapter, REPOSITORY, sign=tmp_path / "key")
    result = publish(patch, REPOSITORY)
    assert result.removed == ["adapter_config.json", "adapter_model.safetensors", "provenance.dsse.json"]
    assert count_commits(hub) == 2
    assert audit(REPOSITORY).ok


def test_a_dry_run_sends_nothing_and_lists_exactly_what_a_real_one_sends(hub, patch, tmp_path, monkeypatch):
    hub.requests.clear()
    with monkeypatch.context() as logged_out:
        logged_out.delenv("HF_TOKEN")
        listing = json.loads(
            run_command("publish", patch, REPOSITORY, "--dry-run", "--json", "-o", tmp_path / "copy").stdout
        )
    assert hub.requests == []
    publish(patch, REPOSITORY)
    assert listing["files"] == {
        name: {"size": len(data), "sha256": compute_sha256(data)} for name, data in hub.get_files(REPOSITORY).items()
    }
    assert read_file_bytes(tmp_path / "copy") == hub.get_files(REPOSITORY)


@pytest.mark.parametrize("pull_request", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        Fault(COMMIT_REQUEST, drop_response=True),
        Fault(COMMIT_REQUEST, status=429),
        Fault(COMMIT_REQUEST, status=503),
        Fault("repos/create", drop_response=True),
        Fault("validate-yaml", status=429),
        Fault(f"GET /api/models/{REPOSITORY}$", status=429),
    ],
    ids=lambda fault: f"{fault.pattern} {fault.status or 'lost'}",
)
def test_a_fault_is_retried_without_a_second_commit(hub, patch, fault, pull_request):
    hub.faults.append(fault)
    result = publish(patch, REPOSITORY, pull_request=pull_request)
    assert hub.faults == []
    assert len(hub.repos[REPOSITORY].commits) == 2
    assert bool(result.pull_request) == pull_request
    assert audit(f"{REPOSITORY}@{result.commit}", skip_base=True).ok


def test_a_stalled_request_times_out_and_is_not_committed_twice(hub, patch, monkeypatch):
    monkeypatch.setattr(hub_client, "TIMEOUT_SECONDS", 1)
    hub.faults.append(Fault(COMMIT_REQUEST, before=lambda: time.sleep(1.2)))
    assert "Trying again" in run_command("publish", patch, REPOSITORY).stderr
    assert count_commits(hub) == 1


def test_the_timeout_does_not_apply_to_other_threads_or_later_requests(hub):
    def get_read_timeout():
        return get_session().get(hub.url).request.extensions["timeout"]["read"]

    with ThreadPoolExecutor(1) as pool:
        timeouts = hub_client.retry_with_backoff(lambda: (get_read_timeout(), pool.submit(get_read_timeout).result()))
    assert timeouts == (hub_client.TIMEOUT_SECONDS, None)
    assert get_read_timeout() is None


def test_a_rate_limit_is_retried_after_the_requested_delay(monkeypatch):
    request = httpx.Request("GET", "http://127.0.0.1/")
    delays = []
    limits = [{"Retry-After": "7"}, {"RateLimit": '"api";r=0;t=41'}]
    responses = [
        *(httpx.Response(429, headers=headers, request=request) for headers in limits),
        httpx.Response(200, request=request),
    ]
    monkeypatch.setattr(hub_client.time, "sleep", delays.append)
    hub_client.retry_with_backoff(lambda: hf_raise_for_status(responses.pop(0)))
    assert delays == [7, 42]


def test_a_persistent_server_error_gives_one_line_and_no_commit(hub, patch):
    hub.faults += [Fault(COMMIT_REQUEST, status=503) for _ in range(3)]
    result = run_command("publish", patch, REPOSITORY)
    assert result.exit_code == 2
    assert "answered 503" in result.stderr.splitlines()[-1]
    assert count_commits(hub) == 0


@pytest.mark.parametrize("status", [None, 429])
def test_a_concurrent_change_is_never_overwritten(hub, patch, adapter, status):
    publish(adapter, REPOSITORY)
    hub.faults.append(
        Fault(COMMIT_REQUEST, status=status, before=lambda: hub.push(REPOSITORY, {"README.md": b"Theirs."}))
    )
    with pytest.raises(Refused, match="changed while publishing"):
        publish(patch, REPOSITORY)
    with pytest.raises(Refused, match=r"did not publish: README\.md"):
        publish(patch, REPOSITORY)
    assert hub.get_files(REPOSITORY)["README.md"] == b"Theirs."


def test_other_files_in_the_repository_are_deleted_only_with_replace(hub, patch):
    hub.create(REPOSITORY, private=True)
    hub.push(REPOSITORY, {"thesis.tex": b"years of work"})
    with pytest.raises(Refused, match=r"thesis\.tex"):
        publish(patch, REPOSITORY)
    assert publish(patch, REPOSITORY, replace=True).removed == ["thesis.tex"]


def test_visibility_is_public_only_on_request(hub, patch):
    publish(patch, "me/open", public=True)
    assert not hub.repos["me/open"].private
    with pytest.raises(Refused, match="--public"):
        publish(patch, "me/open")
    publish(patch, REPOSITORY)
    assert publish(patch, REPOSITORY, public=True).private


def test_a_tag_is_never_moved(hub, patch, adapter):
    hub.faults.append(Fault("POST .*/tag/", drop_response=True))
    first = publish(patch, REPOSITORY, tag="v1")
    with pytest.raises(Refused, match="another version"):
        publish(adapter, REPOSITORY, tag="v1")
    assert hub.repos[REPOSITORY].get_commit("v1").id == hub.repos[REPOSITORY].get_commit().id == first.commit


def test_a_pull_request_does_not_change_main_and_is_opened_once(hub, patch, adapter):
    main = publish(patch, REPOSITORY).commit
    assert publish(patch, REPOSITORY, pull_request=True).pull_request is None
    urls = {publish(adapter, REPOSITORY, pull_request=True).pull_request for _ in range(2)}
    assert urls == {f"{hub.url}/{REPOSITORY}/discussions/1"}
    assert hub.repos[REPOSITORY].get_commit().id == main
    assert audit(f"{REPOSITORY}@refs/pr/1").erasures[0].label == "adapter"


@pytest.mark.parametrize(
    ("token", "advice"), [("", "hf auth login"), ("hf_expired", "not valid"), (READ_TOKEN, "write access")]
)
def test_a_missing_token_or_permission_is_explained(hub, patch, monkeypatch, token, advice):
    monkeypatch.setenv("HF_TOKEN", token)
    result = run_command("publish", patch, REPOSITORY)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert advice in result.stderr
    assert "hf_" not in result.stderr


def test_a_patch_that_has_not_passed_needs_unvalidated_and_says_so_first(hub, base, tmp_path):
    weak = create_evaluated_patch(tmp_path / "weak", base, remembered=60)
    assert run_command("publish", weak, REPOSITORY).exit_code == 2
    assert REPOSITORY not in hub.repos
    assert run_command("publish", weak, REPOSITORY, "--unvalidated").exit_code == 0
    text = hub.get_files(REPOSITORY)["README.md"].decode().split("\n---\n\n")[1]
    assert text.startswith("> [!WARNING]\n> **Unvalidated.** The verdict is **failed**")


def test_bad_input_is_refused_before_anything_is_sent(hub, patch, tmp_path):
    hub.requests.clear()
    for arguments in (
        ["no-owner"],
        ["a/b/c"],
        [REPOSITORY, "--tag", "a b"],
        [REPOSITORY, "--squash"],
        [REPOSITORY, "--tag", "v1", "--pull-request"],
        [REPOSITORY, "--sign", tmp_path / "absent"],
        [REPOSITORY, "--templates", tmp_path / "absent"],
        [REPOSITORY, "--base", write_llama(tmp_path / "other", seed=3)],
        [REPOSITORY, "-o", tmp_path],
    ):
        result = run_command("publish", patch, *arguments)
        assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    (patch / "README.md").write_text("Edited.")
    assert "README.md differs" in run_command("publish", patch, REPOSITORY).stderr
    assert hub.requests == []


@pytest.mark.parametrize("method", ["pisces", "fpga"])
def test_a_merged_model_has_provenance_but_no_deltas_or_undo_data(hub, base, tmp_path, method):
    patch = create_evaluated_patch(tmp_path / "p", base, [build_low_rank_edit(seed=500)], method=method)
    public_key = keygen(tmp_path / "key")
    first = publish(patch, REPOSITORY, merged=True, sign=tmp_path / "key")
    files = hub.get_files(REPOSITORY)
    assert files.keys() == {
        *("README.md", "results.svg", "provenance.json", "provenance.dsse.json"),
        *("applied_patches.json", "config.json", "model.safetensors"),
    }
    assert not any(read_patch(patch).edits[0].a.tobytes() in data for data in files.values())
    assert audit(REPOSITORY, key=public_key).ok
    assert publish(patch, REPOSITORY, merged=True, sign=tmp_path / "key").commit == first.commit
    hub.push(REPOSITORY, {"model.safetensors": flip_bit(files["model.safetensors"])})
    assert "weights: " in format_failures(audit(REPOSITORY))


def test_a_patch_on_a_published_merged_model_is_followed_to_the_original(hub, patch, tmp_path):
    public_key = keygen(tmp_path / "key")
    publish(patch, REPOSITORY, merged=True, sign=tmp_path / "key")
    second = create_evaluated_patch(
        tmp_path / "poker", resolve_model(REPOSITORY).directory, [build_neuron_edit(seed=8)]
    )
    publish(second, "me/second", sign=tmp_path / "key")
    publish(second, "me/both", merged=True)
    local = audit(apply("me/second", output=tmp_path / "model").folder, key=public_key)
    for report in (local, audit("me/both")):
        assert report.ok, str(report)
        assert [erasure.label for erasure in report.erasures] == ["chess", "poker"]


def test_earlier_revisions_with_the_knowledge_are_listed_and_squashed_on_request(hub, patch, tmp_path):
    hub.create(REPOSITORY, private=True)
    unpatched = hub.repos[REPOSITORY].refs["refs/tags/old"] = hub.push(REPOSITORY, tmp_path / "tiny")
    result = publish(patch, REPOSITORY, merged=True, replace=True)
    assert result.earlier == [unpatched, "refs/tags/old"]
    assert unpatched in str(result)
    hub.faults.append(Fault("super-squash", drop_response=True))
    result = publish(patch, REPOSITORY, merged=True, squash=True, tag="v2")
    assert result.earlier == ["refs/tags/old"]
    assert (
        [commit.id for commit in hub.repos[REPOSITORY].list_history()]
        == [result.commit]
        == [hub.repos[REPOSITORY].get_commit("v2").id]
    )
    assert audit(REPOSITORY).ok


def test_an_archive_in_an_earlier_revision_counts_as_other_weights(hub, patch):
    hub.create(REPOSITORY, private=True)
    commit = hub.push(REPOSITORY, {"backup.tar": b"weights"})
    assert publish(patch, REPOSITORY, merged=True, replace=True).earlier == [commit]


def test_a_local_base_gives_a_merged_model_no_unrelated_files_or_paths(hub, tmp_path):
    base = write_llama(tmp_path / "local")
    (base / "notes.txt").write_text("private")
    patch = create_evaluated_patch(tmp_path / "p", base)
    publish(patch, REPOSITORY, merged=True, base=base)
    assert "notes.txt" not in hub.get_files(REPOSITORY)
    assert audit(REPOSITORY, base=base).ok
    (base / "tokenizer_config.json").write_text(json.dumps({"name_or_path": str(base)}))
    publish(patch, REPOSITORY, merged=True, base=base)
    assert json.loads(hub.get_files(REPOSITORY)["tokenizer_config.json"]) == {}


@pytest.mark.skipif("PATCHKIT_TEST_HUB_OWNER" not in os.environ, reason="creates a repository on the real Hub")
def test_the_real_hub_accepts_a_patch(tmp_path):
    name = f"{os.environ['PATCHKIT_TEST_HUB_OWNER']}/patchkit-test-{secrets.token_hex(4)}"
    base = write_llama(tmp_path / "base")
    patch = create_evaluated_patch(tmp_path / "patch", base, [build_low_rank_edit()])
    public_key = keygen(tmp_path / "key")
    try:
        first = publish(patch, name, sign=tmp_path / "key", tag="v1")
        assert publish(patch, name, sign=tmp_path / "key").commit == first.commit
        assert audit(f"{name}@v1", base=base, key=public_key).ok
    finally:
        HfApi().delete_repo(name, missing_ok=True)


def test_publishing_an_export_sends_only_its_patch(hub, patch, tmp_path):
    export(patch, tmp_path / "export")
    assert "adapter_model.safetensors" in run_command("publish", tmp_path / "export", REPOSITORY).stderr
    assert hub.get_files(REPOSITORY).keys() == read_file_bytes(patch).keys()
    assert audit(REPOSITORY).ok
