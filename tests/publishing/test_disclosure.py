"""A private patch, or a model that holds one, reaches a public repository only with --disclose-records."""

import pytest
from provenance.evidence import build_evaluation_document, build_recipe_document, create_evaluated_patch, run_command
from support.checkpoints import build_low_rank_edit, build_neuron_edit
from support.hub import Fault

from patchkit.api.export import export
from patchkit.api.importing import import_patch
from patchkit.checkpoint.apply import apply
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.reader import Checkpoint
from patchkit.checkpoint.resolve import load, resolve_model
from patchkit.errors import InvalidInput, Refused
from patchkit.patch.store import write_patch
from patchkit.provenance.privacy import holds_private_patch
from patchkit.publishing.bundle import write_evidence
from patchkit.publishing.publish import publish
from patchkit.storage.atomic import create_directory_atomically

REPOSITORY = "me/erased"


@pytest.fixture
def private_patch(tmp_path, base):
    return create_evaluated_patch(tmp_path / "records", base, [build_low_rank_edit()], method="fpga")


def assert_refused(hub, patch, **options):
    hub.requests.clear()
    with pytest.raises(Refused, match=r"Base plus patch reveals the erased records.*--disclose-records"):
        publish(patch, REPOSITORY, **options)
    assert [request for request, _ in hub.requests if not request.startswith(("GET", "HEAD"))] == []


@pytest.mark.parametrize("options", [{}, {"merged": True}, {"pull_request": True}, {"dry_run": True}], ids=str)
@pytest.mark.parametrize(("exists", "public"), [(False, True), (True, True), (True, False)])
def test_a_public_destination_is_refused_before_any_write(hub, tmp_path, private_patch, options, exists, public):
    if exists:
        hub.create(REPOSITORY)
    assert_refused(hub, private_patch, public=public, output=tmp_path / "output", **options)
    assert not (tmp_path / "output").exists()


def test_an_offline_dry_run_is_refused_only_with_public(hub, private_patch, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert publish(private_patch, REPOSITORY, dry_run=True).private
    assert_refused(hub, private_patch, public=True, dry_run=True)


def test_an_exported_and_imported_patch_stays_private(hub, tmp_path, base, private_patch):
    export(private_patch, tmp_path / "adapter")
    imported = import_patch(tmp_path / "adapter", base, tmp_path / "imported")
    assert [entry["id"] for entry in imported.includes] == [load(private_patch).id]
    assert_refused(hub, tmp_path / "imported", public=True, unvalidated=True)


@pytest.mark.parametrize("content", ["{}", "[1]", '[{"id": 1, "label": "a"}]', '[{"id": "a", "label": "a"}]'])
def test_an_export_with_an_invalid_lineage_is_not_imported(tmp_path, base, private_patch, content):
    export(private_patch, tmp_path / "adapter")
    (tmp_path / "adapter" / "patch.json").unlink(missing_ok=True)  # Importing prefers the manifest.
    (tmp_path / "adapter" / "exported_patches.json").write_text(content)
    with pytest.raises(InvalidInput):
        import_patch(tmp_path / "adapter", base, tmp_path / "imported")
    assert not (tmp_path / "imported").exists()


def test_a_private_repository_needs_no_option(hub, private_patch):
    assert publish(private_patch, REPOSITORY).private
    assert publish(private_patch, REPOSITORY, public=True).private


def test_the_option_allows_a_public_repository(hub, private_patch):
    assert run_command("publish", private_patch, REPOSITORY, "--public").exit_code == 2
    assert run_command("publish", private_patch, REPOSITORY, "--public", "--disclose-records").exit_code == 0
    assert not hub.repos[REPOSITORY].private


def test_a_repository_that_becomes_public_during_staging_is_refused(hub, private_patch):
    repository = hub.create(REPOSITORY, private=True)
    request = f"GET /api/models/{REPOSITORY}$"
    hub.faults += [Fault(request), Fault(request, before=lambda: setattr(repository, "private", False))]
    with pytest.raises(Refused, match="--disclose-records"):
        publish(private_patch, REPOSITORY, public=True)
    assert hub.get_files(REPOSITORY) == {}


@pytest.mark.parametrize("merged", [False, True])
def test_a_base_that_contains_a_private_patch_is_refused(hub, tmp_path, private_patch, merged):
    publish(private_patch, "me/base", merged=True)
    patch = create_evaluated_patch(tmp_path / "concept", resolve_model("me/base").directory)
    assert_refused(hub, patch, public=True, merged=merged)


@pytest.mark.parametrize("includes_private", [None, True, False])
def test_a_cumulative_patch_is_private_unless_its_recipe_says_otherwise(hub, tmp_path, base, patch, includes_private):
    earlier_patch = load(patch)
    cumulative_patch = build_patch(
        Checkpoint(base), "both", [*earlier_patch.edits, build_low_rank_edit()], [earlier_patch]
    )
    recipe = build_recipe_document("pisces", "both")
    if includes_private is not None:
        recipe["includes_private"] = includes_private
    with create_directory_atomically(tmp_path / "both") as directory:
        write_patch(cumulative_patch, directory)
        write_evidence(directory, cumulative_patch, recipe, build_evaluation_document(directory))
    if includes_private is False:
        assert not publish(tmp_path / "both", REPOSITORY, public=True).private
    else:
        assert_refused(hub, tmp_path / "both", public=True)


def test_a_private_patch_is_found_at_any_step_of_a_record(tmp_path, base, patch, private_patch):
    assert not holds_private_patch(base)
    assert not holds_private_patch(apply(patch, base, tmp_path / "public").folder)
    first_model = apply([patch, private_patch], base, tmp_path / "first").folder
    later_patch = create_evaluated_patch(tmp_path / "later", first_model, [build_neuron_edit(seed=9)])
    assert holds_private_patch(apply(later_patch, first_model, tmp_path / "second").folder)
