"""A patch from a method that is not installed has the same card and audit as a built-in method's."""

import subprocess
import sys

import pytest
from provenance.evidence import (
    build_evaluation_document,
    build_recipe_document,
    format_failures,
    rewrite_json,
    run_command,
)
from publishing.test_cards import list_snippets, list_token_types, read_card
from support.checkpoints import build_low_rank_edit, make_patch

from patchkit.api.audit import audit
from patchkit.errors import InvalidInput, Refused
from patchkit.patch.store import read_patch
from patchkit.publishing.bundle import write_evidence
from patchkit.publishing.publish import publish

METHOD_CARD = {"summary": "It trains.", "limits": ["It is slow."], "citation": "@misc{a}", "package": "example 1.0"}


@pytest.fixture
def create_patch(tmp_path, base):
    def create(name, card=METHOD_CARD, kind="concept"):
        directory = make_patch(tmp_path / name, base, [build_low_rank_edit()], "chess")
        recipe = build_recipe_document("pisces", "chess") | {
            "method": "external",
            "target": kind,
            "card": card,
            "gates": {},
        }
        evaluation = build_evaluation_document(directory, "pisces" if kind == "concept" else "fpga")
        write_evidence(directory, read_patch(directory), recipe | {"settings": {"beta": [1]}}, evaluation)
        return directory

    return create


def test_the_patch_applies_and_audits_without_importing_any_method(tmp_path, base, create_patch):
    patch = create_patch("patch")
    for expected in ("from example 1.0. It trains.", "- It is slow.", "@misc{a}", "### Attacks"):
        assert expected in read_card(patch).text
    script = """
import sys, patchkit
assert patchkit.audit(patchkit.apply(sys.argv[1], sys.argv[2], sys.argv[3]).folder, base=sys.argv[2]).ok
assert patchkit.audit(sys.argv[1], base=sys.argv[2]).ok
assert not [name for name in sys.modules if name.startswith("patchkit.methods") or name == "torch"]
"""
    subprocess.run([sys.executable, "-c", script, patch, base, tmp_path / "model"], check=True)


@pytest.mark.parametrize(
    "text",
    ["<script>alert(1)</script> [link](https://example.org) **b** {{ 7*7 }}", "a\n\n# Heading\n~~~\n| b |", "1. a"],
)
def test_the_method_s_text_stays_text(create_patch, text):
    card = read_card(create_patch("markup", {"summary": text, "limits": [text], "citation": text, "package": text}))
    assert list_token_types(card) == list_token_types(read_card(create_patch("plain")))
    assert list_snippets(card, "bibtex") == [f"{text}\n"]


def test_a_citation_cannot_close_its_code_block(create_patch):
    with pytest.raises(InvalidInput, match="citation"):
        create_patch("patch", METHOD_CARD | {"citation": "```\n# Heading"})


def test_a_records_patch_is_private_and_its_card_counts_the_records(create_patch):
    patch = create_patch("patch", kind="records")
    for expected in ("the records labelled", "| Erased | 100 |", "| Not found | 0 |", "reveal the erased records"):
        assert expected in read_card(patch).text
    with pytest.raises(Refused, match="--disclose-records"):
        publish(patch, "me/erased", public=True)


def test_a_recipe_without_a_target_kind_is_a_finding(create_patch):
    patch = create_patch("patch")
    rewrite_json(patch / "recipe.json", lambda recipe: recipe.pop("target"))
    assert "target: missing" in format_failures(audit(patch, skip_base=True))
    assert run_command("audit", patch, "--skip-base").exit_code == 1
