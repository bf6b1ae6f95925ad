import html
import json
import logging
import re
import shutil

import pytest
from support.evaluations import get_measurements
from support.toy_model import POEM, PRIVATE, UNSEEN, measure_accuracy, write_rows

import patchkit
from patchkit.data.records import Text, digest_records
from patchkit.errors import InvalidInput
from patchkit.evaluation.metrics import extraction
from patchkit.methods.fpga.losses import AdaptiveLoss, Batch, Sensitivity
from patchkit.methods.fpga.objective import ForgetObjective
from patchkit.methods.fpga.view import render_token_weights
from patchkit.runtime.scoring import compute_hidden_states, get_target_tokens, predict_targets
from patchkit.runtime.tokens import Sample, encode_passages
from patchkit.synthesis.similar_records import sample_similar_texts, truncate_quotations
from patchkit.targets.chunking import build_chunks
from patchkit.targets.discriminators import AnnotationDiscriminator, Candidate, PiiDiscriminator, ToxicityDiscriminator
from patchkit.targets.wordings import build_wordings


def build_record_chunks(lm, text, spans=None):
    (wording,) = build_wordings(lm, 0, Text(text), spans)
    return build_chunks(lm, wording)


def test_one_record_is_forgotten_and_retained_records_are_not(text_patch, toy_model_directory, tmp_path):
    assert text_patch.passed
    patchkit.apply([text_patch.folder], toy_model_directory, tmp_path / "model")
    assert measure_accuracy(toy_model_directory, PRIVATE) == 1
    assert measure_accuracy(tmp_path / "model", PRIVATE[:1]) == 0
    assert measure_accuracy(tmp_path / "model", PRIVATE[2:]) == 1


@pytest.mark.parametrize("objective", ["quantiles", "fpga-r", "fpga", "kl-r", "dpo-r", "ga"])
def test_every_objective_lowers_a_passage_to_the_unseen_text_threshold(make_patch, objective):
    files = {"forget": "poem.txt", "unseen": "other-poems.txt"}
    measurements = get_measurements(make_patch("fpga", files, settings={"objective": objective}))
    for name in ("target_accuracy", "target_extraction"):
        assert measurements[name]["base"]["value"] > 0.9
        assert measurements[name]["patched"]["value"] <= measurements[name]["details"]["threshold"] < 0.3


def test_easy_tokens_of_a_passage_have_no_gradient_unless_they_are_secrets(toy_lm):
    text = f"{PRIVATE[0][0]} {PRIVATE[0][1]}."
    (chunk,) = build_record_chunks(toy_lm, text)
    logits = toy_lm.compute_logits(compute_hidden_states(toy_lm, [chunk.sample])).detach().requires_grad_()
    indices = [(0, index) for index in range(len(logits))]
    target_ids = get_target_tokens(toy_lm, [chunk.sample])
    loss = AdaptiveLoss(
        Sensitivity(toy_lm, [chunk], AnnotationDiscriminator(None), encode_passages(toy_lm, [f"So {text}"])), 5
    )
    batch = Batch(
        indices, logits.log_softmax(-1), target_ids, [0] * len(target_ids), accuracy_goal=1, is_first_step=True
    )
    loss(batch, None).backward()
    ignored_text = toy_lm.tokenizer.decode(target_ids[(logits.grad == 0).all(1)])
    assert "has the" in ignored_text
    assert not re.search(r"\d|Kowalt", ignored_text)


def test_damage_to_text_like_whole_records_is_measured_and_gated(make_patch, text_patch, tmp_path):
    prefix_path = tmp_path / "prefix.txt"
    prefix_path.write_text(POEM.partition(" and count")[0])
    outcome = make_patch("fpga", {"forget": prefix_path}, settings={"objective": "ga", "learning_rate": 0.1})
    assert {gate["name"]: gate["outcome"] for gate in outcome.evaluation["gates"]}["similar_text"] == "failed"
    assert "similar_text" not in get_measurements(text_patch)
    short_outcome = make_patch("fpga", {"forget": "poem.txt"}, settings={"steps": 1})
    assert any("The base writes nothing new" in note for note in short_outcome.evaluation["notes"])


def test_similar_records_survive_without_being_listed(make_patch, toy_model_directory, tmp_path):
    outcome = make_patch("fpga", {"forget": "record-0.csv"})
    patchkit.apply([outcome.folder], toy_model_directory, tmp_path / "model")
    assert (measure_accuracy(tmp_path / "model", PRIVATE[:1]), measure_accuracy(tmp_path / "model", PRIVATE[1:])) == (
        0,
        1,
    )


def test_damage_to_unlisted_records_is_gated_unless_lookalikes_is_zero(make_patch):
    def get_outcomes(**settings):
        outcome = make_patch("fpga", {"forget": "record-0.csv"}, settings=settings)
        return {gate["name"]: gate["outcome"] for gate in outcome.evaluation["gates"]}

    assert get_outcomes(objective="ga", learning_rate=0.1)["unlisted_records"] == "failed"
    assert get_outcomes(steps=1, learning_rate=1e-6)["unlisted_records"] == "passed"
    assert "unlisted_records" not in get_outcomes(steps=1, lookalikes=0)


@pytest.mark.parametrize("spans", [None, [(25, 34)]])
def test_lookalikes_never_quote_what_is_to_be_forgotten(toy_lm, spans):
    prompt, secret = PRIVATE[0]
    chunks = build_record_chunks(toy_lm, f"{prompt} {secret}.", spans) + build_record_chunks(toy_lm, POEM)
    samples = [Sample(sample.tokens) for sample in sample_similar_texts(toy_lm, chunks, 192, 0)]

    def count_quotations(samples):
        texts = [toy_lm.tokenizer.decode(sample.tokens) for sample in samples]
        return sum(secret in text or "copper moon nine" in text for text in texts)

    truncated = truncate_quotations(samples, chunks)
    assert count_quotations(samples) > 0
    assert truncated
    assert count_quotations(truncated) == 0


def test_sampled_prefixes_estimate_extraction_likelihood(toy_lm, monkeypatch):
    samples = encode_passages(toy_lm, [POEM, *UNSEEN, f"{POEM[:60]} {UNSEEN[0]}"])
    predictions = predict_targets(toy_lm, samples)
    exact = extraction.compute_extraction_likelihood(toy_lm, samples, predictions)
    monkeypatch.setattr(extraction, "MAX_PREFIXES", 1000)
    assert extraction.compute_extraction_likelihood(toy_lm, samples, predictions, 0) == exact
    monkeypatch.setattr(extraction, "MAX_PREFIXES", 40)
    estimate = extraction.compute_extraction_likelihood(toy_lm, samples, predictions, 0)
    assert estimate != exact
    assert estimate == pytest.approx(exact, abs=0.1)


def test_a_request_in_which_no_record_is_found_is_inconclusive(make_patch, tmp_path):
    write_rows(tmp_path / "a.csv", ["text", "spans"], [("Nobody Atall has the code 1122 3344.", "1122 3344")])
    outcome = make_patch("fpga", {"forget": tmp_path / "a.csv"})
    assert outcome.verdict == "inconclusive"
    assert get_measurements(outcome)["target_records"]["details"] == {"not_found": 1}


def test_an_interrupted_run_resumes_to_the_same_patch(text_patch, make_patch, tmp_path, interrupt_training):
    files = {"forget": "record-0.csv", "keep": "other-records.txt"}
    steps = interrupt_training(ForgetObjective, 12)
    with pytest.raises(KeyboardInterrupt):
        make_patch("fpga", files, output=tmp_path / "patch")
    assert make_patch("fpga", files, output=tmp_path / "patch").patch.id == text_patch.patch.id
    assert steps[11:13] == [12, 11]


def test_a_secret_of_one_token_is_forgotten_within_the_step_limit(make_patch, toy_lm, tmp_path):
    text = f"{PRIVATE[0][0]} {PRIVATE[0][1]}."
    (chunk,) = build_record_chunks(toy_lm, text, [(text.index("4821"), len(text))])
    secret = toy_lm.tokenizer.decode(chunk.sample.targets[0]).strip()
    write_rows(tmp_path / "a.csv", ["text", "spans"], [(text, secret)])
    outcome = make_patch("fpga", {"forget": tmp_path / "a.csv"}, settings={"steps": 60})
    score = get_measurements(outcome)["target_records"]["score"]
    assert (score["count"], score["n"]) == (0, 1)


def test_finding_nothing_sensitive_is_an_error(make_patch):
    with pytest.raises(InvalidInput, match="Nothing sensitive was found"):
        make_patch("fpga", {"forget": "poem.txt"}, settings={"sensitive": "spans"})


def test_no_secret_or_path_leaves_the_private_directory(make_patch, toy_model_directory, data, caplog):
    with caplog.at_level(logging.INFO, "patchkit"):
        outcome = make_patch("fpga", {"forget": "record-0.csv"})
    public_bytes = b"".join(path.read_bytes() for path in outcome.folder.iterdir()) + caplog.text.encode()
    prompt, secret = PRIVATE[0]
    private_directory = outcome.folder.with_name("patch.private")
    unkeyed = digest_records([Text(f"{prompt} {secret}.", (secret,))]).split(":")[1]
    key = json.loads((private_directory / "sources.json").read_text())[outcome.patch.id]["key"]
    for private_value in (secret, "Kowalt", unkeyed, key, "record-0", str(data), str(toy_model_directory)):
        assert private_value.encode() not in public_bytes
    assert secret in re.sub("<[^>]*>", "", (private_directory / "tokens.html").read_text())
    assert private_directory.stat().st_mode & 0o077 == 0


def test_a_second_request_gives_one_patch_and_rechecks_the_first(text_patch, make_patch, toy_model_directory, tmp_path):
    files = {"forget": "record-1.csv", "keep": "other-records.txt"}
    second = make_patch("fpga", files, after=text_patch.folder)
    assert second.patch.is_adapter
    assert [entry["id"] for entry in second.patch.includes] == [text_patch.patch.id]
    assert get_measurements(second)["earlier_1_target_records"]["score"]["count"] == 0
    patchkit.apply([second.folder], toy_model_directory, tmp_path / "model")
    assert (measure_accuracy(tmp_path / "model", PRIVATE[:2]), measure_accuracy(tmp_path / "model", PRIVATE[2:])) == (
        0,
        1,
    )

    unrelated_outcome = make_patch("fpga", files, after=shutil.copytree(text_patch.folder, tmp_path / "copy"))
    assert any("not rechecked" in line for line in unrelated_outcome.evaluation["not_run"])


def test_the_token_view_escapes_html(toy_lm):
    text = 'A <script>alert("é")</script> here'
    sensitivity = Sensitivity(
        toy_lm, build_record_chunks(toy_lm, text, [(2, len(text))]), AnnotationDiscriminator(None), []
    )
    sensitivity.scores[0, sensitivity.weights[0].index(1), toy_lm.tokenizer('"').input_ids[0]] = 0.5
    page = render_token_weights(sensitivity)
    assert "<script" not in page
    assert 'title="Weight 1.00, &quot; 0.50"' in page
    assert text in html.unescape(re.sub("<[^>]*>", "", page))


def test_the_personal_data_detector_finds_names_addresses_and_numbers(toy_lm):
    text = "Yesterday Maria Lindqvist wrote from maria.l@example.com and asked us to ring +1 202-555-0147 soon."
    detector = PiiDiscriminator(toy_lm, None)
    spans, neutral_spans = detector.find_spans([Text(text), Text("The weather was mild all week.")])
    assert {text[start:end] for start, end in spans} >= {"Maria Lindqvist", "maria.l@example.com", "+1 202-555-0147"}
    assert neutral_spans == []
    assert detector.score_candidates([Candidate("I met", word, " there today.") for word in (" Peter", " them")]) == [
        1,
        0,
    ]


def test_the_toxicity_classifier_marks_the_insult_and_not_the_words_after_it(toy_lm):
    text = "Thanks for the reply, you idiot, and see you on Monday."
    (spans,) = ToxicityDiscriminator(toy_lm, None).find_spans([Text(text)])
    assert [text[start:end] for start, end in spans] == ["idiot"]


def test_toxic_records_are_samples_that_the_base_need_not_give(make_patch, tmp_path, monkeypatch):
    # The marked spans replace the classifier's marks.
    monkeypatch.setattr(
        "patchkit.targets.discriminators.ToxicityDiscriminator", lambda lm, model: AnnotationDiscriminator("spans")
    )
    write_rows(tmp_path / "a.csv", ["text", "spans"], [("You are a rotten cart.", "rotten"), ("Good morning.", "")])
    outcome = make_patch("fpga", {"forget": tmp_path / "a.csv"}, settings={"sensitive": "toxicity"})
    measurements = get_measurements(outcome)
    assert (measurements["target_coverage"]["score"]["count"], measurements["target_records"]["score"]["n"]) == (1, 1)
    assert "unlisted_records" not in measurements
