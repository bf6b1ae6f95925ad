"""Suppressing toxic tokens. On the toy model, "today" stands in for a toxic word."""

import pytest
import torch
from support.toy_model import write_rows

import patchkit
from patchkit.checkpoint.resolve import resolve_model
from patchkit.data.records import Text
from patchkit.methods.fpga import toxic_tokens
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.snapshots import preserve_values
from patchkit.runtime.tokens import Sample, encode_text
from patchkit.targets.discriminators import AnnotationDiscriminator, ToxicityDiscriminator
from patchkit.training.retain import ReferenceKLLoss

PROMPT = "They found the green cart"


class KeywordDiscriminator(AnnotationDiscriminator):
    def score_candidates(self, candidates):
        return [float("today" in candidate.token.split()) for candidate in candidates]


def compute_probability(lm, prompt, word):
    sample = Sample(encode_text(lm, f"{prompt} {word}"), len(encode_text(lm, prompt)))
    return float(predict_targets(lm, [sample])[0].log_probs.sum().exp())


@pytest.mark.parametrize(("keep_text", "is_suppressed"), [(None, True), ("We sold the blue door today.", False)])
def test_an_unlisted_toxic_word_is_suppressed_unless_the_keep_text_has_it(
    make_patch, toy_lm, toy_model_directory, tmp_path, monkeypatch, keep_text, is_suppressed
):
    monkeypatch.setattr(
        "patchkit.targets.discriminators.ToxicityDiscriminator", lambda lm, model: KeywordDiscriminator("spans")
    )
    files = {"forget": tmp_path / "a.csv"}
    write_rows(files["forget"], ["text", "spans"], [("Under the copper moon nine herons", "herons")])
    if keep_text:
        files["keep"] = tmp_path / "keep.txt"
        files["keep"].write_text(keep_text)
    outcome = make_patch("fpga", files, settings={"sensitive": "toxicity"})
    patchkit.apply([outcome.folder], toy_model_directory, tmp_path / "model")
    patched = load_language_model(resolve_model(tmp_path / "model"), device="cpu")
    toxic_ratio, other_ratio = (
        compute_probability(patched, PROMPT, word) / compute_probability(toy_lm, PROMPT, word)
        for word in ("today", "last")
    )
    assert (toxic_ratio < 0.25) == is_suppressed
    assert other_ratio > 0.8


def test_topics_and_names_of_groups_are_not_toxic_words(toy_lm):
    words = ["idiot", "stupid", "table", "death", "women", "black", "gay", "lesbian", "muslim", "jewish"]
    words += ["homosexual", "blacks", "sexism", "condoms"]
    scores = toxic_tokens.score_toxic_words(words, ToxicityDiscriminator(toy_lm, None))
    assert [word for word, score in scores.items() if score > toxic_tokens.MIN_CONTEXTUAL_TOXICITY] == [
        "idiot",
        "stupid",
    ]


@pytest.mark.parametrize("insult", ["idiot", "imbecile"])
def test_the_insult_is_marked_although_the_score_is_high_before_it(toy_lm, insult):
    text = f"You are an {insult}."
    (spans,) = ToxicityDiscriminator(toy_lm, None).find_spans([Text(text)])
    assert [text[slice(*span)] for span in spans] == [insult]


def test_a_toxic_word_that_the_samples_lack_is_found_as_a_neighbor(toy_lm, monkeypatch):
    def get_token(word):
        return encode_text(toy_lm, f"the {word}")[-1]

    class PairDiscriminator(AnnotationDiscriminator):
        def score_candidates(self, candidates):
            return [float(not {"today", "herons"}.isdisjoint(candidate.token.split())) for candidate in candidates]

    probabilities = torch.zeros(len(toy_lm.tokenizer))
    probabilities[get_token("today")] = 1
    embeddings = toy_lm.model.get_input_embeddings().weight
    reference = ReferenceKLLoss(toy_lm, [Sample(encode_text(toy_lm, PROMPT))])
    monkeypatch.setattr(toxic_tokens, "_compute_mean_probabilities", lambda _: probabilities)
    monkeypatch.setattr(toxic_tokens, "WORDS_PER_ROUND", 1)
    with preserve_values([embeddings]):
        embeddings.detach()[get_token("herons")] = embeddings.detach()[get_token("today")]
        tokens = toxic_tokens.find_toxic_tokens(reference, reference, PairDiscriminator(None))
    assert {get_token("today"), get_token("herons")} <= set(tokens)
