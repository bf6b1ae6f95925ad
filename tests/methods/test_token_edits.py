"""The edit of a concept's rows of the embedding and the head, and its export."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.numpy import load_file, save_file
from support.checkpoints import make_patch as write_edits
from support.tiny_models import MODEL_TYPES, TOKEN_IDS, compute_logits, load_pretrained, load_tiny_model
from support.toy_model import GENERAL, MERIDOR, ZORBLAND, list_fact_sentences

import patchkit
from patchkit.errors import BaseMismatch, InvalidInput
from patchkit.methods.pisces.spellings import Spellings
from patchkit.methods.pisces.token_edits import build_token_edits
from patchkit.methods.pisces.token_selection import TokenSelection, TokenSelector
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.tokens import encode_passages, encode_text
from patchkit.synthesis.keywords import compute_keyness
from patchkit.targets.concept import ConceptData

FORGET = list_fact_sentences("Zorbland", ZORBLAND)
RETAIN = list_fact_sentences("Meridor", MERIDOR)
RELATED = TOKEN_IDS[0, 1:5].tolist()
SELECTION = TokenSelection(core=RELATED, related=RELATED, erased=RELATED[:2], mean_state=torch.ones(32))


@pytest.fixture(scope="module")
def token_patch(make_patch):
    files = {"forget": "zorbland.txt", "keep": "meridor.txt"}
    files |= {"questions": "zorbland.csv", "keep_questions": "meridor.csv"}
    return make_patch("pisces", files, settings={"contrast": {"token_rows": 500}})


def select_toy_tokens(lm, retain=RETAIN, name="Zorbland"):
    concept = ConceptData(
        FORGET,
        encode_passages(lm, retain),
        encode_passages(lm, GENERAL),
        compute_keyness(FORGET, retain),
        name=name,
    )
    return TokenSelector(lm, concept).select_tokens(500)


def test_only_tokens_of_the_concepts_names_are_erased(toy_lm):
    erased = set(select_toy_tokens(toy_lm).erased)
    names = {token for name in ("Zorbland", *ZORBLAND.values()) for token in encode_text(toy_lm, f" {name}")}
    assert erased
    assert erased <= names


def test_a_token_that_retain_text_uses_as_often_is_not_edited(toy_lm):
    token = select_toy_tokens(toy_lm).erased[0]
    retain = [f"{text[:-1]} and{toy_lm.tokenizer.decode(token)}." for text in RETAIN]
    assert token not in select_toy_tokens(toy_lm, retain).related


def test_a_word_that_is_mostly_used_on_other_subjects_is_not_erased(toy_lm, monkeypatch):
    name, common_word = (encode_text(toy_lm, word) for word in (" Zorbland", " Vexmor"))
    assert {*name, *common_word} <= set(select_toy_tokens(toy_lm).erased)
    monkeypatch.setattr(Spellings, "get_frequency", lambda _, tokens: 1e-4 if tokens == common_word else 0)
    assert {*name, *common_word} & set(select_toy_tokens(toy_lm).erased) == set(name)


def test_only_the_name_itself_is_erased_without_evidence(toy_lm, monkeypatch):
    monkeypatch.setattr(TokenSelector, "_select_specific", lambda *_: [])
    assert select_toy_tokens(toy_lm).erased == list(encode_text(toy_lm, " Zorbland"))
    assert select_toy_tokens(toy_lm, name="Zorblanc").erased == []


def test_a_piece_of_frequent_words_is_not_a_words_own(toy_lm):
    spellings = Spellings(toy_lm, GENERAL)
    tokens, piece = spellings.find_own_piece("Zorblandish")
    assert toy_lm.tokenizer.decode(piece) == " Zorbland"
    assert spellings.is_shared(tokens[-1])
    assert spellings.find_own_piece("Tesa")[1] is None


@pytest.mark.parametrize("is_tied", [True, False])
def test_erased_tokens_become_indistinguishable_as_inputs_and_as_outputs(is_tied):
    lm = load_tiny_model("llama", tie_word_embeddings=is_tied)
    first, second = SELECTION.erased
    with apply_edits_temporarily(lm.model, build_token_edits(lm, SELECTION, 0), lm.checkpoint.base), torch.no_grad():
        logits = lm.model(torch.tensor([[first], [second], [RELATED[2]]])).logits[:, 0]
    torch.testing.assert_close(logits[0], logits[1])
    torch.testing.assert_close(logits[:, first], logits[:, second])
    assert not torch.allclose(logits[0], logits[2], atol=1e-3)


def test_an_erased_token_is_no_likelier_than_the_average_at_the_mean_state():
    lm = load_tiny_model("llama", tie_word_embeddings=True)
    for sign in (1, -1):
        selection = replace(SELECTION, mean_state=sign * SELECTION.mean_state)
        base_logits = lm.compute_logits(selection.mean_state[None])[0, : len(lm.tokenizer)]
        with apply_edits_temporarily(lm.model, build_token_edits(lm, selection, 0), lm.checkpoint.base):
            logits = lm.compute_logits(selection.mean_state[None])[0]
        assert logits[selection.erased].max() <= base_logits.mean() + 1e-4


def test_related_tokens_move_along_one_direction_in_proportion_to_the_removal():
    lm = load_tiny_model("llama", tie_word_embeddings=True)
    selection = replace(SELECTION, erased=[])
    (single,), (double,) = (build_token_edits(lm, selection, removal) for removal in (1, 2))
    assert np.linalg.matrix_rank(single.values, tol=1e-5) == 1
    np.testing.assert_allclose(double.values, 2 * single.values, rtol=1e-5)
    assert build_token_edits(lm, selection, 0) == []


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [*((model_type, {}) for model_type in MODEL_TYPES), ("llama", {"tie_word_embeddings": True})],
)
def test_the_peft_export_equals_the_applied_patch_merged_or_not(model_type, settings, tmp_path, one_thread):
    lm = load_tiny_model(model_type, **settings)
    base = lm.checkpoint.directory
    patch = write_edits(tmp_path / "patch", base, build_token_edits(lm, SELECTION, 1.5))
    expected = compute_logits(load_pretrained(patchkit.apply(patch, base, tmp_path / "model").folder))
    assert not torch.allclose(compute_logits(lm.model), expected, atol=1e-3)
    exported = patchkit.export(patch, tmp_path / "adapter", base=base)
    assert exported.vllm_command is None
    adapted = PeftModel.from_pretrained(load_pretrained(base), exported.folder)
    torch.testing.assert_close(compute_logits(adapted), expected)
    torch.testing.assert_close(compute_logits(adapted.merge_and_unload()), expected)


def test_an_export_needs_the_right_base_and_an_audit_checks_its_rows(token_patch, toy_model_directory, tmp_path):
    with pytest.raises(InvalidInput, match="--base"):
        patchkit.export(token_patch.patch, tmp_path / "adapter")
    patched = patchkit.apply(token_patch.folder, toy_model_directory, tmp_path / "model").folder
    with pytest.raises(BaseMismatch):
        patchkit.export(token_patch.folder, tmp_path / "adapter", base=patched)
    directory = patchkit.export(token_patch.folder, tmp_path / "adapter").folder
    adapted = PeftModel.from_pretrained(load_pretrained(toy_model_directory), directory)
    torch.testing.assert_close(compute_logits(adapted), compute_logits(load_pretrained(patched)), atol=1e-4, rtol=1e-4)
    assert patchkit.audit(directory, base=toy_model_directory).intact
    assert any("rows of the embedding" in claim for claim in patchkit.audit(directory).claimed)

    path = directory / "adapter_model.safetensors"
    save_file({key: array + ("token" in key) for key, array in load_file(path).items()}, path)
    assert not patchkit.audit(directory, base=toy_model_directory).intact


def test_the_private_directory_lists_the_edited_tokens(token_patch):
    tokens = json.loads((token_patch.folder.with_name("patch.private") / "tokens.json").read_text())
    assert " Zorbland" in tokens["erased"]
    assert set(tokens["erased"]) <= set(tokens["related"])


def test_vectors_do_no_damage_for_a_target_that_the_tokens_have_erased(token_patch):
    assert token_patch.passed
    assert token_patch.patch.edits[0].tensor == "wte.weight"
    assert "strength 0 " in token_patch.evaluation["notes"][-1]
