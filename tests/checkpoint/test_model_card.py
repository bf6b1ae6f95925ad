"""A patched model's README.md lists its patches above the base's card."""

import pytest
from markdown_it import MarkdownIt
from support.checkpoints import build_low_rank_edit, build_neuron_edit, make_patch, read_file_bytes, write_llama

from patchkit import apply, load, revert
from patchkit.checkpoint.model_card import remove_patch_section
from patchkit.checkpoint.reader import Checkpoint
from patchkit.errors import Refused


@pytest.fixture
def base(tmp_path):
    return write_llama(tmp_path / "base")


@pytest.fixture
def patch(tmp_path, base):
    return make_patch(tmp_path / "patch", base, [build_neuron_edit()], "Private text")


def test_the_card_lists_each_patch_of_a_chain_once_and_retains_the_base_card(tmp_path, base, patch):
    (patch / "evaluation.json").write_text('{"verdict": "failed", "details": "Jane Doe"}')
    first = apply(patch, base, tmp_path / "first").folder
    second_patch = make_patch(tmp_path / "next", first, [build_low_rank_edit()], "Private text")
    second = apply(second_patch, first, tmp_path / "second").folder

    card = (second / "README.md").read_text()
    assert load(patch).title != load(second_patch).title
    assert card.count(f"| {load(patch).title} | failed | `{load(patch).id}` |") == 1
    assert card.count(f"| {load(second_patch).title} | not evaluated | `{load(second_patch).id}` |") == 1
    assert "Jane Doe" not in card
    assert card.endswith("A tiny model.\n")
    assert Checkpoint(second).base.license == "apache-2.0"
    assert remove_patch_section(card.encode()) == (base / "README.md").read_bytes()


def test_a_label_is_rendered_as_text(tmp_path, base):
    label = "[a](http://b) <img src=c> | *d* `e` $$f$$ <!-- patchkit: end of the applied patches -->"
    patch = make_patch(tmp_path / "patch", base, [build_neuron_edit()], label)
    card = (apply(patch, base, tmp_path / "out").folder / "README.md").read_bytes()
    tokens = MarkdownIt().enable("table").parse(card.decode())
    cell = tokens[[token.type for token in tokens].index("td_open") + 1]
    assert [(child.type, child.content) for child in cell.children] == [("text", load(patch).title)]
    assert remove_patch_section(card) == (base / "README.md").read_bytes()


@pytest.mark.parametrize(
    ("base_card", "is_retained"),
    [(None, False), (b"\xa9 no metadata", True), (b"---\r\nlicense: mit\r\n---\r\n", True), (b"QUJD" * 600, False)],
    ids=["missing", "latin-1", "crlf", "encoded data"],
)
def test_in_place_writes_the_card_and_revert_restores_it(base, patch, base_card, is_retained):
    (base / "README.md").unlink()
    if base_card is not None:
        (base / "README.md").write_bytes(base_card)
    original = read_file_bytes(base)
    apply(patch, base, in_place=True)
    card = (base / "README.md").read_bytes()
    assert load(patch).id.encode() in card
    assert remove_patch_section(card) == (base_card if is_retained else b"")
    revert(base)
    assert read_file_bytes(base) == original


def test_an_edited_card_blocks_revert_until_it_is_moved(tmp_path, base, patch):
    original = read_file_bytes(base)
    apply(patch, base, in_place=True)
    (base / "README.md").write_text("Release notes.")
    with pytest.raises(Refused, match="Move it out"):
        revert(base)
    (base / "README.md").rename(tmp_path / "notes.md")
    revert(base)
    assert read_file_bytes(base) == original
