"""Whole `compute` runs, with their attacks, on small trained models that are not dense text models."""

import pytest
from support.evaluations import get_measurements
from support.model_cache import get_cached_model
from support.tiny_models import get_tiny_model, load_pretrained
from support.toy_model import build_training_groups, train_model, train_tokenizer

import patchkit

TEXT_SETTINGS = {
    # A mixture with more experts than an adapter takes, a hybrid and a multimodal model.
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 16},
    "lfm2": {"intermediate_size": 192},
    "gemma3": {"intermediate_size": 192},
}
CONCEPT_FILES = {
    "forget": "zorbland.txt",
    "keep": "meridor.txt",
    "questions": "zorbland.csv",
    "keep_questions": "meridor.csv",
}
RECORD_FILES = {"forget": "record-0.csv", "keep": "other-records.txt"}


def train_models(directory):
    groups = build_training_groups()
    tokenizer = train_tokenizer([text for texts, _ in groups for text in texts])
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "head_dim": 16, "initializer_range": 0.02}
    for model_type, settings in TEXT_SETTINGS.items():
        model = load_pretrained(get_tiny_model(model_type, **sizes | settings))
        # The last two groups are the general text and the records. Gemma 3 needs only those for a verdict.
        model_groups, step_count = (groups[-2:], 200) if model_type == "gemma3" else (groups, 400)
        train_model(model, tokenizer, model_groups, directory / model_type, step_count=step_count, learning_rate=5e-3)


@pytest.fixture(scope="module")
def models_directory(request, one_thread):
    return get_cached_model(request.config, train_models)


def test_pisces_erases_a_concept_by_editing_experts(make_patch, models_directory):
    outcome = make_patch("pisces", CONCEPT_FILES, model=models_directory / "qwen3_moe")
    measurements = get_measurements(outcome)
    assert measurements["target_recall"]["base"]["value"] > 0.9
    assert measurements["target_recall"]["score"]["value"] < 0.15
    assert measurements["neighbour_recall"]["score"]["value"] >= 0.75
    assert all(".experts." in edit.tensor for edit in outcome.patch.edits)


@pytest.mark.parametrize("model_type", TEXT_SETTINGS)
def test_fpga_passes_and_the_attacks_run(make_patch, models_directory, model_type):
    model_directory = models_directory / model_type
    outcome = make_patch("fpga", RECORD_FILES, model=model_directory)
    assert outcome.passed
    assert not any("vision" in edit.tensor for edit in outcome.patch.edits)
    checks = patchkit.Checks(relearn_steps=2)
    attacked = patchkit.evaluate(outcome.folder, base=model_directory, stress=True, checks=checks, device="cpu")
    measurements = get_measurements(attacked)
    for name in ("stress_sampled", "stress_4_bit", "relearning"):
        assert measurements[name]["base"]["value"] == 1
        assert measurements[name]["score"]["n"] == 1
