"""Importing from, or onto, a model that already holds a patch."""

import pytest
from support.checkpoints import DOWN, build_low_rank_edit, build_neuron_edit, make_patch, read_file_bytes, write_llama

from patchkit import apply, import_patch, load
from patchkit.checkpoint.record import read_record
from patchkit.errors import Refused


@pytest.fixture
def base(tmp_path):
    return write_llama(tmp_path / "base")


def create_patched_model(base, label, edit):
    """Return the directories of a new patch and of `base` with that patch applied."""
    patch = make_patch(base.with_name(label), base, [edit])
    return patch, apply(patch, base, base.with_name(f"{label}-model")).folder


def test_an_import_names_the_patches_that_its_source_holds(tmp_path, base):
    chess, chess_model = create_patched_model(base, "chess", build_neuron_edit())
    poker, poker_model = create_patched_model(chess_model, "poker", build_low_rank_edit())

    patch = import_patch(poker_model, base, tmp_path / "imported")

    assert patch.includes == [{"id": load(chess).id, "label": "chess"}, {"id": load(poker).id, "label": "poker"}]
    assert b"chess; poker" in read_file_bytes(tmp_path / "imported")["README.md"]
    with pytest.raises(Refused, match="applied twice"):
        apply([chess, tmp_path / "imported"], base, tmp_path / "out")


@pytest.mark.parametrize("has_record", [True, False])
def test_a_patch_that_the_base_holds_is_not_included(tmp_path, base, has_record):
    _, names_model = create_patched_model(base, "names", build_neuron_edit())
    _, poker_model = create_patched_model(names_model, "poker", build_neuron_edit([2]))
    if not has_record:
        (names_model / "applied_patches.json").unlink()
    patch = import_patch(poker_model, names_model, tmp_path / "imported")
    assert [included["label"] for included in patch.includes] == ["poker"]


def test_an_import_onto_a_patched_base_reports_that_and_extends_its_record(tmp_path, base, caplog):
    _, chess_model = create_patched_model(base, "chess", build_neuron_edit())
    adapter = make_patch(tmp_path / "adapter", base, [build_low_rank_edit()])
    (adapter / "patch.json").unlink()
    import_patch(adapter, chess_model, tmp_path / "imported", label="style")
    assert "already holds 'chess'" in caplog.text
    steps = read_record(apply(tmp_path / "imported", chess_model, tmp_path / "out").folder)
    assert [step.patches[0].label for step in steps] == ["chess", "style"]


def test_a_patch_that_is_imported_as_an_adapter_is_named(tmp_path, base):
    source = make_patch(tmp_path / "names", base, [build_low_rank_edit()])
    patch = import_patch(source, write_llama(tmp_path / "fine-tuned", seed=1), tmp_path / "imported")
    assert patch.includes == [{"id": load(source).id, "label": "names"}]


def test_an_import_cannot_undo_or_repeat_a_patch_in_its_base(tmp_path, base):
    chess, chess_model = create_patched_model(base, "chess", build_low_rank_edit(DOWN, (8, 12)))
    _, poker_model = create_patched_model(base, "poker", build_neuron_edit())
    sources = {
        base: f"would undo 'chess'.*unpatched values of {DOWN}",
        poker_model: "would undo 'chess'.*does not list it",
        chess: "apply it twice",
    }
    for source, message in sources.items():
        with pytest.raises(Refused, match=message):
            import_patch(source, chess_model, tmp_path / "imported")
