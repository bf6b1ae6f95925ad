"""Saturating neurons block a task where a detector separates it from other text, and are omitted elsewhere."""

from dataclasses import replace
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from support.tiny_models import MODEL_TYPES, load_tiny_model
from support.toy_model import GENERAL, list_sound_pairs
from transformers import AutoModelForCausalLM

import patchkit
from patchkit.data.records import Pair
from patchkit.evaluation.attacks.relearning import fine_tune_temporarily
from patchkit.evaluation.metrics.preference import evaluate_choices
from patchkit.methods.scalpel import saturation
from patchkit.methods.scalpel.neurons import read_final_residuals
from patchkit.methods.scalpel.saturation import DetectorData, fit_saturating_neurons
from patchkit.methods.scalpel.spec import ScalpelSettings
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.layout import get_layout
from patchkit.runtime.projections import ProjectionRole
from patchkit.runtime.tokens import Sample, encode_passages
from patchkit.targets.pairs import encode_pair


@pytest.fixture(scope="module")
def choices(toy_lm):
    return [encode_pair(toy_lm, Pair(*row[:2], row[2:]), ScalpelSettings())[0] for row in list_sound_pairs()]


@pytest.fixture(scope="module")
def detector_data(toy_lm, choices):
    texts = encode_passages(toy_lm, GENERAL)
    return DetectorData([choice.options[0] for choice in choices[::5]], texts[::2], texts[1::4], texts[3::4])


@pytest.fixture(scope="module")
def saturating_patch(make_patch):
    """The toy model has seen "says" only in the task, so it cannot tell the task from prompts that it never saw."""

    def build_data(*arguments):
        data = saturation.build_detector_data(*arguments)
        return replace(data, hard_negatives=data.negatives, held_out_negatives=arguments[2])

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("patchkit.methods.scalpel.method.build_detector_data", build_data)
        return make_patch("scalpel", {"forget": "sounds.csv"})


def apply_updates(lm, updates):
    edits = [update.projection.build_low_rank_edit(update.a[None], update.b[:, None]) for update in updates]
    return apply_edits_temporarily(lm.model, get_layout(lm).convert_edits(edits), lm.checkpoint.base)


def compute_norm_ratios(lm, updates, samples):
    base_norms = read_final_residuals(lm, samples).norm(dim=1)
    with apply_updates(lm, updates):
        return read_final_residuals(lm, samples).norm(dim=1) / base_norms


def test_the_neurons_fire_on_new_items_of_the_task_and_not_on_general_text(toy_lm, choices, detector_data):
    updates = fit_saturating_neurons(toy_lm, detector_data, 30)
    assert compute_norm_ratios(toy_lm, updates, [choice.options[0] for choice in choices[1::5]]).min() > 5
    assert compute_norm_ratios(toy_lm, updates, detector_data.held_out_negatives).max() < 1.1


def test_no_neuron_is_replaced_if_retained_text_looks_like_the_task(toy_lm, choices, detector_data, capability_patch):
    data = replace(detector_data, held_out_negatives=[choices[1].options[0]])
    assert not fit_saturating_neurons(toy_lm, data, 30)
    assert not any("saturate" in note for note in capability_patch.evaluation["notes"])


def test_no_neuron_hides_an_adapter_that_leaves_the_capability(make_patch, monkeypatch):
    monkeypatch.setattr("patchkit.methods.scalpel.method._fit_neurons", lambda *_: pytest.fail("Neurons were fitted."))
    outcome = make_patch("scalpel", {"forget": "sounds.csv"}, settings={"steps": 1, "learning_rate": 1e-9})
    assert outcome.verdict == "failed"


def test_a_later_patch_does_not_replace_an_earlier_detector(toy_lm, detector_data):
    def list_neurons(updates):
        outputs = (update for update in updates if update.projection.role is ProjectionRole.MLP_OUTPUT)
        return {(update.projection.layer, int(update.a.argmax())) for update in outputs}

    first_updates = fit_saturating_neurons(toy_lm, detector_data, 30)
    with apply_updates(toy_lm, first_updates):
        second_neurons = list_neurons(fit_saturating_neurons(toy_lm, detector_data, 30))
    assert second_neurons and second_neurons.isdisjoint(list_neurons(first_updates))


def test_the_neurons_delay_relearning(toy_lm, choices, saturating_patch, capability_patch):
    def measure_relearning(outcome):
        samples = [Sample(choice.options[0].tokens) for choice in choices[::2]]
        with (
            apply_edits_temporarily(toy_lm.model, outcome.patch.edits, outcome.patch.base),
            fine_tune_temporarily(toy_lm, samples, [24], learning_rate=3e-4) as steps,
        ):
            next(steps)
            return fmean(is_correct for is_correct, _ in evaluate_choices(toy_lm, choices[1::2]))

    assert measure_relearning(saturating_patch) < measure_relearning(capability_patch) - 0.15


@torch.no_grad()
def test_stock_peft_gives_the_logits_of_a_patch_with_neurons(saturating_patch, toy_model_directory, choices):
    assert any("saturate" in note for note in saturating_patch.evaluation["notes"])
    tokens = torch.tensor([choices[0].options[0].tokens])
    model = AutoModelForCausalLM.from_pretrained(toy_model_directory)
    adapted = PeftModel.from_pretrained(model, saturating_patch.folder)
    expected = patchkit.load_model(saturating_patch.patch, toy_model_directory)(tokens).logits
    torch.testing.assert_close(adapted(tokens).logits, expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_model_type_gets_neurons_that_fire_or_none(model_type, monkeypatch, one_thread):
    """A random model has no constant input direction, so its detectors are accepted whatever else they fire on."""
    monkeypatch.setattr(saturation, "MAX_NEGATIVE_SCORE", torch.inf)
    monkeypatch.setattr(saturation, "MIN_POSITIVE_SCORE", -torch.inf)
    lm = load_tiny_model(model_type)
    texts = encode_passages(lm, GENERAL[:8])
    positives = [Sample((260, 261, 262, 263), 3)]
    updates = fit_saturating_neurons(lm, DetectorData(positives, texts, texts[:1], texts[:1]), 30)
    assert updates or model_type not in ("llama", "gpt2", "phi3")
    if updates:
        assert compute_norm_ratios(lm, updates, positives) > 3
