import os
import shlex
from xml.etree import ElementTree

import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from provenance.evidence import build_evaluation_document, create_evaluated_patch, run_command
from support.checkpoints import (
    QUERY,
    build_low_rank_edit,
    build_neuron_edit,
    make_patch,
    read_file_bytes,
    read_stored_tensors,
    write_llama,
)

from patchkit.api.audit import audit
from patchkit.checkpoint.apply import apply
from patchkit.errors import InvalidInput
from patchkit.patch.store import read_patch
from patchkit.provenance.statement import read_statement
from patchkit.publishing.bundle import write_evidence
from patchkit.publishing.publish import publish

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def read_card(directory):
    return ModelCard((directory / "README.md").read_text("utf-8"))


def list_snippets(card, language):
    return [token.content for token in MARKDOWN.parse(card.text) if token.type == "fence" and token.info == language]


def list_token_types(card):
    return [(node.type, node.tag) for token in MARKDOWN.parse(card.text) for node in (token, *(token.children or ()))]


@pytest.mark.parametrize(
    ("method", "edit", "library", "author"),
    [
        ("pisces", build_neuron_edit(), "patchkit", "Gur-Arieh"),
        ("scalpel", build_low_rank_edit(), "peft", "Fu, Zihao"),
        ("fpga", build_low_rank_edit(), "peft", "Feng"),
    ],
)
def test_a_card_has_hub_metadata_results_limits_and_a_citation(tmp_path, base, method, edit, library, author):
    card = read_card(create_evaluated_patch(tmp_path / "chess", base, [edit], method=method, stress=True))
    data = card.data
    assert (data.base_model, data.base_model_relation, data.license) == ("lab/tiny", "adapter", "apache-2.0")
    assert (data.library_name, data.tags) == (library, ["patchkit", "unlearning", method])
    assert "relearning" in [result.metric_type for result in data.eval_results]
    for part in ("0.9 [0.85, 0.95], 90/100", "(derived items)", "other languages", "(results.svg)"):
        assert part in card.text
    for limit in ("leaves the public base model as it was", "can be subtracted again", "can reveal what was erased"):
        assert limit in card.text
    assert "Unvalidated" not in card.text
    (citation,) = list_snippets(card, "bibtex")
    assert author in citation
    assert citation.count("{") == citation.count("}")


@pytest.mark.parametrize(
    "text",
    [
        '<script>alert(1)</script> <img src=x onerror="y"> &amp; ]]>',
        "[link](https://example.org) ![i](x) <https://example.org> `code` **b** _i_ ~~s~~ a|b",
        "--- license: mit # {{ 7*7 }} {% raw %} $(id) $$x$$ \\(y\\) '\" #",
        "1. one",
        "``` > + === ü",
    ],
)
def test_users_text_stays_text(tmp_path, text):
    base = write_llama(tmp_path / "base")

    def render_card_with(words, name):
        directory = create_evaluated_patch(tmp_path / name, base, label=words)
        evaluation = build_evaluation_document(directory) | {"notes": [words], "not_run": [f"{words}\n\n# {words}"]}
        evaluation["measurements"][0]["title"] = words
        write_evidence(directory, read_patch(directory), evaluation=evaluation)
        return read_card(directory)

    plain = render_card_with("plain", "plain")
    card = render_card_with(text, "markup")
    assert list_token_types(card) == list_token_types(plain)
    heading = next(token for token in MARKDOWN.parse(card.text) if token.type == "inline")
    assert [child.content for child in heading.children] == [f"Erasure patch: {text}"]
    assert (card.data.model_name, card.data.license) == (text, "apache-2.0")
    for language in ("sh", "python"):
        assert list_snippets(card, language) == list_snippets(plain, language)
    assert ElementTree.parse(tmp_path / "markup/results.svg").getroot()[0].text.startswith(text)


def test_templates_can_be_overridden_block_by_block(patch, tmp_path):
    templates = tmp_path / "templates"
    templates.mkdir()
    template = templates / "card.md.j2"
    template.write_text('{% extends "default/card.md.j2" %}{% block introduction %}Ours: {{ label }}\n{% endblock %}')
    publish(patch, "me/erased", templates=templates, dry_run=True, output=tmp_path / "out")
    assert "Ours: chess" in read_card(tmp_path / "out").text
    assert "## Limits" in read_card(tmp_path / "out").text
    assert audit(tmp_path / "out").ok
    template.write_text("{{ misspelt }}")
    assert "misspelt" in run_command("publish", patch, "me/erased", "--templates", templates).stderr


def test_new_evidence_keeps_id_date_and_recipe_and_drops_the_signature(patch, caplog):
    before = read_file_bytes(patch)
    old = read_statement(patch / "provenance.json")
    (patch / "provenance.dsse.json").write_text("{}")
    (patch / "README.md").write_text("My own words.")
    write_evidence(patch, read_patch(patch), evaluation=build_evaluation_document(patch, stress=True))
    new = read_statement(patch / "provenance.json")
    assert (new.definition, new.created) == (old.definition, old.created)
    assert {name for name, data in read_file_bytes(patch).items() if data != before[name]} == {
        *("evaluation.json", "README.md", "results.svg", "provenance.json")
    }
    assert "signature was dropped" in caplog.text
    assert list(read_file_bytes(patch.with_name("chess.private")).values()) == [b"My own words."]
    assert audit(patch).ok


def test_invalid_evidence_changes_nothing(patch):
    before = read_file_bytes(patch)
    with pytest.raises(InvalidInput, match="another patch"):
        write_evidence(patch, read_patch(patch), evaluation=build_evaluation_document(patch) | {"patch": None})
    assert read_file_bytes(patch) == before


def test_an_imported_patch_has_a_card_that_claims_nothing(tmp_path, base):
    directory = make_patch(tmp_path / "imported", base, [build_neuron_edit()])
    write_evidence(directory, read_patch(directory))
    card = read_card(directory)
    assert "The verdict is **not evaluated**" in card.text
    assert "unvalidated" in card.data.tags
    assert "--reproduce" not in card.text


@pytest.mark.parametrize("kind", ["adapter", "edits", "merged", "local adapter", "local edits"])
def test_every_snippet_runs_and_pins_the_base(hub, base, tmp_path, monkeypatch, kind):
    """Recomputation needs a trained model, so this checks only the arguments that `--reproduce` passes to it."""
    pytest.importorskip("peft")
    is_local = kind.startswith("local")
    reproduced = []
    base = tmp_path / "tiny" if is_local else base
    edits = [build_low_rank_edit(), build_neuron_edit()] if kind.endswith("edits") else [build_low_rank_edit()]
    patch = create_evaluated_patch(tmp_path / "patch", base, edits)
    expected = read_stored_tensors(apply(patch, base, tmp_path / "expected").folder)[f"model.{QUERY}"]
    if not is_local:
        publish(patch, "me/erased", merged=kind == "merged", output=tmp_path / "sent")
        hub.push("lab/tiny", write_llama(tmp_path / "later", seed=5))  # The base's main branch advances.
    card = read_card(patch if is_local else tmp_path / "sent")
    monkeypatch.chdir(patch if is_local else tmp_path)
    monkeypatch.setenv("BASE", str(base))
    records = tmp_path / "records"
    records.mkdir()
    monkeypatch.setenv("DATA", str(records))
    monkeypatch.setattr(
        "patchkit.api.audit._check_reproduction", lambda *arguments: reproduced.append(arguments[-1].name)
    )

    commands = list_snippets(card, "sh")
    for command in commands:
        program, *arguments = shlex.split(os.path.expandvars(command))
        result = run_command(*arguments)
        assert (program, result.exit_code) == ("patchkit", 0), result.output
        assert is_local or f"--base lab/tiny@{base.name}" in command
    assert (len(commands), reproduced) == ((1, []) if kind == "merged" else (3, ["records"]))

    (code,) = list_snippets(card, "python")
    scope = {}
    exec(code.replace("    ...", "    weight = model.model.layers[1].self_attn.q_proj.weight.clone()"), scope)
    model = scope["model"].merge_and_unload() if kind.endswith("adapter") else scope["model"]
    weight = scope.get("weight", model.model.layers[1].self_attn.q_proj.weight)
    np.testing.assert_allclose(weight.detach().numpy(), expected, atol=1e-7)
