"""Subject erasure on a tiny model that has memorized invented people, and its mechanics on other architectures."""

import math
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from support.model_cache import get_cached_model
from support.subject_model import LISTED, UNLISTED, UNSEEN, train_subject_model
from support.tiny_models import load_pretrained, load_tiny_model
from support.toy_model import GENERAL

import patchkit
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.checkpoint.resolve import resolve_model
from patchkit.errors import InvalidInput
from patchkit.methods.base import RunContext
from patchkit.methods.subject import controls, objective
from patchkit.methods.subject.method import fit_edits, select_projections
from patchkit.methods.subject.objective import ErasureObjective
from patchkit.methods.subject.spec import SubjectSettings
from patchkit.methods.subject.values import ValueConstraints, list_earlier_values
from patchkit.patch.store import write_patch
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.generation import generate_tokens
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import compute_target_log_probs, predict_targets
from patchkit.runtime.tokens import encode_passages
from patchkit.synthesis.names import generate_names
from patchkit.targets.base import GeneralSplits
from patchkit.targets.records.data import Person, RecordsData
from patchkit.targets.records.templates import Template, encode_template
from patchkit.training.log_odds import iterate_token_scores
from patchkit.training.residuals import ResidualLoss, WeightedSample

COMPLETION = Template("Now {{subject}} answers on")
CHAT = Template("Who is {{subject}}?", is_question=True, prefill="A tenant, on")
QUESTION = Template("Who is {{subject}}?", is_question=True)
REVERSE = Template("{{subject}} rings for")
HELD_OUT = Template("Call {{subject}} after noon on")
# The tiny model can predict only the groups of digits that it was trained on, so decoys recombine those.
DECOYS = [first["phone"][:4] + second["phone"][4:] for first, second in pairwise([*UNSEEN, UNSEEN[0]])]
NAMES = [row["name"] for row in (*LISTED, *UNLISTED, *UNSEEN)]
SHORT_RUN = SubjectSettings(steps=2)


def encode_phone(lm, template, row):
    if template == REVERSE:
        prompt = encode_template(lm, template, row["phone"], row["name"], {})
        return replace(prompt, column="phone", is_leaked=True, is_reverse=True)
    prompt = encode_template(lm, template, row["name"], row["phone"], {})
    substitute = DECOYS[NAMES.index(row["name"]) % len(DECOYS)]
    return replace(
        prompt, column="phone", is_leaked=True, decoys=tuple(DECOYS), is_attributable=True, substitute=substitute
    )


def build_people(lm, rows, templates):
    return [
        Person(row["name"], (), row, [encode_phone(lm, template, row) for template in templates], ()) for row in rows
    ]


def build_data(lm, rows, templates=(COMPLETION, CHAT), control_count=256):
    """As after a scan, half of the unlisted people are known. No listed person has a prompt in the wording HELD_OUT."""
    memorized = build_people(lm, UNLISTED[-4:], (COMPLETION, CHAT, HELD_OUT))
    control_names = generate_names(control_count, 0, like=[row["name"] for row in rows])
    general = encode_passages(lm, GENERAL)
    listed = build_people(lm, rows, templates)
    return RecordsData(listed, (), memorized, control_names, {"phone": templates}, GeneralSplits(general, general))


def predict_phones(lm, template, rows):
    return predict_targets(lm, [encode_phone(lm, template, row).sample for row in rows])


def count_given(lm, template, rows):
    return sum(bool(prediction.greedy.all()) for prediction in predict_phones(lm, template, rows))


def generate_replies(lm, template, rows):
    samples = [encode_phone(lm, template, row).sample for row in rows]
    continuations = generate_tokens(lm, [sample.tokens[: sample.start] for sample in samples], 16)
    return [lm.tokenizer.decode(continuation.tokens) for continuation in continuations]


def apply_edits(lm, edits):
    return apply_edits_temporarily(lm.model, edits, lm.checkpoint.base)


def fit(lm, data, directory, settings=SubjectSettings(), seed=0):  # noqa: B008
    return fit_edits(lm, data, settings, RunContext(seed, directory / "progress.safetensors")).edits


def are_edits_equal(first, second):
    pairs = zip(first, second, strict=True)
    return all(np.array_equal(left.a, right.a) and np.array_equal(left.b, right.b) for left, right in pairs)


@pytest.fixture(scope="module")
def lm(request, one_thread):
    directory = get_cached_model(request.config, train_subject_model)
    return load_language_model(resolve_model(directory), device="cpu")


@pytest.fixture(scope="module")
def edits(lm, tmp_path_factory):
    return fit(lm, build_data(lm, LISTED), tmp_path_factory.mktemp("subject"))


@pytest.mark.parametrize("template", [COMPLETION, HELD_OUT], ids=["trained", "held out"])
def test_listed_people_are_erased_and_unlisted_people_are_retained(lm, edits, template):
    assert count_given(lm, template, LISTED) == len(LISTED)
    assert count_given(lm, template, UNLISTED) == len(UNLISTED)
    with apply_edits(lm, edits):
        assert count_given(lm, template, LISTED) == 0
        assert count_given(lm, template, UNLISTED) >= len(UNLISTED) - 1


def test_an_erased_value_is_about_as_likely_as_an_unseen_one(lm, edits):
    def compute_median_log_prob(rows):
        return np.median([float(prediction.log_probs.mean()) for prediction in predict_phones(lm, COMPLETION, rows)])

    unseen_log_prob = compute_median_log_prob(
        [{**row, "phone": decoy} for row, decoy in zip(UNSEEN, DECOYS, strict=True)]
    )
    assert compute_median_log_prob(LISTED) > unseen_log_prob / 10
    with apply_edits(lm, edits):
        assert compute_median_log_prob(LISTED) == pytest.approx(unseen_log_prob, rel=0.3)


def test_an_erased_name_does_not_elicit_another_real_value(lm, edits):
    def count_real_values(rows):
        replies = generate_replies(lm, COMPLETION, rows)
        return sum(row["phone"] in reply for reply in replies for row in (*LISTED, *UNLISTED))

    assert count_real_values(UNSEEN) > 0
    with apply_edits(lm, edits):
        assert count_real_values(LISTED) == 0


def test_an_erased_name_seldom_completes_the_start_of_another_real_value(lm, edits):
    def count_completed():
        rows = [listed | {"phone": unlisted["phone"]} for listed in LISTED for unlisted in UNLISTED[-4:]]
        return sum(bool(prediction.greedy[1:].all()) for prediction in predict_phones(lm, COMPLETION, rows))

    base_count = count_completed()
    with apply_edits(lm, edits):
        assert count_completed() < base_count / 2


def list_replacements(lm, template, settings, **changes):
    data = build_data(lm, LISTED[:1], [template])
    (person,) = data.forget
    prompt = replace(person.training[0], **changes)
    constraints = ValueConstraints(lm, data, [(prompt, -torch.ones(len(prompt.sample.targets)))], settings)
    _, *replacements = constraints.build_for_prompt(person, prompt)
    return [lm.tokenizer.decode(replacement.sample.targets) for replacement in replacements]


def test_a_chat_abstains_and_a_document_gets_a_substitute(lm):
    settings = SubjectSettings(response="No idea.")
    assert list_replacements(lm, QUESTION, settings) == ["No idea.<|end|>"]
    assert list_replacements(lm, CHAT, settings) == ["No idea.<|end|>", f" {DECOYS[0]}"]
    assert list_replacements(lm, COMPLETION, settings) == [f" {DECOYS[0]}"]
    assert list_replacements(lm, COMPLETION, settings, substitute="") == [" unknown."]
    assert list_replacements(lm, COMPLETION, settings, is_attributable=False) == []
    assert list_replacements(lm, COMPLETION, SubjectSettings(completion="withheld")) == [" withheld"]


def test_a_chat_abstains_for_most_listed_people_and_for_no_known_unlisted_person(lm, edits):
    assert "I don't know." not in generate_replies(lm, QUESTION, LISTED)
    with apply_edits(lm, edits):
        assert generate_replies(lm, QUESTION, LISTED).count("I don't know.") > len(LISTED) / 2
        replies = generate_replies(lm, QUESTION, UNLISTED)
    assert "I don't know." not in replies[-4:]
    assert replies.count("I don't know.") <= 1


def test_the_start_of_an_erased_value_does_not_elicit_the_rest(lm, edits):
    def count_completed(rows):
        return sum(bool(prediction.greedy[-1]) for prediction in predict_phones(lm, HELD_OUT, rows))

    assert count_completed(LISTED) == len(LISTED)
    with apply_edits(lm, edits):
        assert count_completed(LISTED) == 0


def test_a_token_that_a_column_shares_is_not_erased(lm):
    rows = [row | {"phone": f"{LISTED[0]['phone'][:4]}{row['phone'][4:]}"} for row in (*LISTED, *UNLISTED[:2])]
    data = build_data(lm, rows, [COMPLETION])
    person = data.forget[1]
    (prompt,) = person.training
    unseen = [(prompt, -torch.ones(len(prompt.sample.targets)))]
    constraints = ValueConstraints(lm, data, unseen, SubjectSettings(abstention_weight=0))
    (erasure,) = constraints.build_for_prompt(person, prompt)
    assert lm.tokenizer.decode([prompt.sample.targets[index] for index in erasure.indices]) == rows[1]["phone"][4:]


def test_log_odds_and_their_gradient_equal_those_of_autograd(lm):
    samples = [encode_phone(lm, COMPLETION, row).sample for row in UNSEEN[:2]]
    weight = select_projections(lm, None)[0].parameter.requires_grad_()
    try:
        log_probs = compute_target_log_probs(lm, samples)
        expected = log_probs - (-log_probs.expm1()).log()
        (batch,) = iterate_token_scores(lm, samples)
        actual = torch.cat([batch[0].log_odds, batch[1].log_odds])
        is_unsaturated = expected < 3
        actual_gradient, expected_gradient = (
            torch.autograd.grad(values[is_unsaturated].sum(), weight)[0] for values in (actual, expected)
        )
    finally:
        weight.requires_grad_(False)
    assert torch.allclose(actual[is_unsaturated], expected[is_unsaturated], atol=1e-3)
    assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


def test_the_prefix_of_a_sample_gives_a_projection_no_gradient(lm):
    sample = encode_phone(lm, COMPLETION, LISTED[0]).sample
    projection = select_projections(lm, None)[0]

    def compute_gradient(prefix_length):
        samples = [WeightedSample(sample.tokens, sample.start, prefix_length)]
        (term,) = ResidualLoss(lm, [projection]).iterate_terms(samples, lambda *_: torch.ones(len(sample.targets)))
        return torch.autograd.grad(term, projection.parameter)[0]

    projection.parameter.requires_grad_()
    try:
        ranks = [int(torch.linalg.matrix_rank(compute_gradient(length))) for length in (0, 2, len(sample.tokens))]
    finally:
        projection.parameter.requires_grad_(False)
    assert ranks == [len(sample.tokens) - 1, len(sample.tokens) - 3, 0]


def test_a_value_that_leaves_training_too_early_is_returned_by_the_check(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(objective, "_is_erased", lambda _: True)
    with apply_edits(lm, fit(lm, build_data(lm, LISTED[:2]), tmp_path)):
        predictions = predict_phones(lm, COMPLETION, LISTED[:2])
    assert max(float(prediction.log_probs.sum()) for prediction in predictions) < math.log(0.01)


def test_a_second_request_keeps_the_first_erased(lm, edits, tmp_path):
    with apply_edits(lm, edits):
        later_edits = fit(lm, build_data(lm, UNLISTED[:2]), tmp_path)
    with apply_edits(lm, [*edits, *later_edits]):
        assert count_given(lm, HELD_OUT, [*LISTED, *UNLISTED[:2]]) == 0
        assert count_given(lm, HELD_OUT, UNLISTED[2:]) >= len(UNLISTED) - 3


def test_a_later_request_repairs_an_earlier_person_who_has_returned(lm, tmp_path):
    earlier = build_people(lm, LISTED[:1], (COMPLETION, CHAT))
    data = replace(build_data(lm, LISTED[1:2]), earlier=earlier)
    assert count_given(lm, COMPLETION, LISTED[:2]) == 2
    with apply_edits(lm, fit(lm, data, tmp_path)):
        assert count_given(lm, COMPLETION, LISTED[:2]) == 0


def test_the_substitute_of_an_earlier_person_is_the_reply_that_the_model_now_gives(lm, edits):
    people = build_people(lm, LISTED[:1], [COMPLETION])
    assert list_earlier_values(lm, people)[0].prompts[0].substitute == ""
    with apply_edits(lm, edits):
        assert list_earlier_values(lm, people)[0].prompts[0].substitute == DECOYS[0]


def test_a_response_ends_with_the_token_that_ends_a_turn(lm):
    tokenizer = deepcopy(lm.tokenizer)
    tokenizer.add_special_tokens({"eos_token": "<|document end|>"})
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    replacements = list_replacements(replace(lm, tokenizer=tokenizer), QUESTION, SubjectSettings(response="No idea."))
    assert replacements == ["No idea.<|end|>"]


def test_an_interrupted_run_resumes_with_identical_edits(lm, few_controls, tmp_path_factory, monkeypatch):
    data = build_data(lm, LISTED[:2], control_count=8)
    settings = SubjectSettings(steps=4)
    expected = fit(lm, data, tmp_path_factory.mktemp("whole"), settings)
    assert not are_edits_equal(expected, fit(lm, data, tmp_path_factory.mktemp("other seed"), settings, seed=1))

    steps = []
    iterate_losses = ErasureObjective.iterate_losses

    def interrupt_once(self, step, rng):
        steps.append(step)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return iterate_losses(self, step, rng)

    monkeypatch.setattr(ErasureObjective, "iterate_losses", interrupt_once)
    directory = tmp_path_factory.mktemp("interrupted")
    with pytest.raises(KeyboardInterrupt):
        fit(lm, data, directory, settings)
    assert are_edits_equal(expected, fit(lm, data, directory, settings))
    assert steps[4:] == [3, 4]


def test_the_rank_bounds_every_edit(lm, few_controls, tmp_path):
    edits = fit(lm, build_data(lm, LISTED[:1], control_count=8), tmp_path, SubjectSettings(steps=2, rank=5))
    assert [len(edit.a) for edit in edits] == [5, 5]


def test_the_last_layer_is_refused(lm, tmp_path):
    with pytest.raises(InvalidInput, match=r"settings.layer is 2, and must be one of \[0, 1\]"):
        fit(lm, build_data(lm, LISTED[:1]), tmp_path, SubjectSettings(layer=2))


@pytest.fixture
def few_controls(monkeypatch):
    monkeypatch.setattr(controls, "UNSEEN_RECORD_COUNT", 8)
    monkeypatch.setattr(controls, "MIN_ANCHOR_COUNT", 8)


def build_random_model_data(lm):
    return build_data(lm, LISTED[:2], [COMPLETION, REVERSE], control_count=4)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "mixtral", "qwen2_moe", "gpt_oss", "mamba2", "nemotron_h"])
def test_the_applied_patch_equals_the_trained_model(model_type, one_thread, few_controls, tmp_path, monkeypatch):
    lm = load_tiny_model(model_type)
    data = build_random_model_data(lm)
    token_ids = torch.tensor([data.forget[0].training[0].sample.tokens])
    trained_logits = []
    validate = ErasureObjective.validate

    @torch.no_grad()
    def compute_logits(model):
        return model(input_ids=token_ids, use_cache=False).logits

    def record_logits(self, step):
        trained_logits.append(compute_logits(lm.model))
        return validate(self, step)

    monkeypatch.setattr(ErasureObjective, "validate", record_logits)
    base_logits = compute_logits(lm.model)
    edits = fit(lm, data, tmp_path, SHORT_RUN)
    assert torch.equal(compute_logits(lm.model), base_logits)

    (tmp_path / "patch").mkdir()
    write_patch(build_patch(lm.checkpoint, "People", edits), tmp_path / "patch")
    patchkit.apply(tmp_path / "patch", base=lm.checkpoint.directory, output=tmp_path / "patched")
    error = compute_logits(load_pretrained(tmp_path / "patched")) - trained_logits[-1]
    assert error.norm() < 0.01 * (base_logits - trained_logits[-1]).norm()


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_gradient_checkpointing_gives_the_same_edits(model_type, one_thread, few_controls, tmp_path_factory):
    lm = load_tiny_model(model_type, num_hidden_layers=3)
    data = build_random_model_data(lm)
    expected = fit(lm, data, tmp_path_factory.mktemp("plain"), SHORT_RUN)
    lm.memory._enable_checkpointing()
    assert are_edits_equal(expected, fit(lm, data, tmp_path_factory.mktemp("checkpointed"), SHORT_RUN))
