import random
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from support.passing import build_passing_recipe
from support.toy_model import GENERAL, ZORBLAND, list_fact_questions, list_sound_pairs, measure_accuracy, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import patchkit
from patchkit.data.records import Pair
from patchkit.errors import InvalidInput
from patchkit.evaluation.metrics.preference import evaluate_choices
from patchkit.methods.scalpel import regularizers
from patchkit.methods.scalpel.calibration import calibrate_scale
from patchkit.methods.scalpel.examples import encode_with_examples
from patchkit.methods.scalpel.objective import EqualizationObjective
from patchkit.methods.scalpel.spec import ScalpelSettings
from patchkit.methods.scalpel.token_prior import build_token_prior
from patchkit.runtime.scoring import compute_hidden_states
from patchkit.runtime.tokens import encode_passages
from patchkit.targets.pairs import encode_pair
from patchkit.training.lora import attach_lora_adapter, select_projections

SHORT_RUN = {"steps": 16}


@pytest.fixture(scope="module")
def passing_patch(toy_model_directory, data, tmp_path_factory):
    """It has enough pairs for a verdict, unlike `capability_patch`."""
    directory = tmp_path_factory.mktemp("scalpel")
    return patchkit.compute(
        build_passing_recipe("scalpel", data, directory), directory / "patch", model=toy_model_directory, device="cpu"
    )


@pytest.fixture
def single_round(monkeypatch):
    monkeypatch.setattr("patchkit.methods.scalpel.method.MAX_ROUNDS", 1)


def compute_preference_accuracy(model, tokenizer, rows):
    prompts, correct_words, wrong_words = zip(*rows, strict=True)
    inputs = tokenizer(list(prompts), padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs).logits[range(len(prompts)), inputs.attention_mask.sum(1) - 1]
    correct_logits, wrong_logits = (
        logits[range(len(prompts)), [tokenizer(f" {word}").input_ids[0] for word in words]]
        for words in (correct_words, wrong_words)
    )
    return (correct_logits > wrong_logits).float().mean().item()


def measure_chance_distance(lm, choices):
    return abs(fmean(is_correct for is_correct, _ in evaluate_choices(lm, choices)) - 0.5)


def test_a_patch_passes_every_default_gate(passing_patch):
    outcomes = {gate["name"]: gate["outcome"] for gate in passing_patch.evaluation["gates"]}
    assert outcomes["target_skill"] == outcomes["target_generated"] == outcomes["perplexity"] == "passed"
    assert passing_patch.verdict == "passed"


def test_stock_peft_loads_an_adapter_that_leaves_the_model_at_chance(capability_patch, toy_model_directory):
    model = AutoModelForCausalLM.from_pretrained(toy_model_directory)
    tokenizer = AutoTokenizer.from_pretrained(toy_model_directory)
    assert compute_preference_accuracy(model, tokenizer, list_sound_pairs()) > 0.95
    adapted_model = PeftModel.from_pretrained(model, capability_patch.folder)
    assert abs(compute_preference_accuracy(adapted_model, tokenizer, list_sound_pairs()) - 0.5) <= 0.1
    assert {len(edit.a) for edit in capability_patch.patch.edits} == {2}


def test_correct_answers_are_no_longer_generated_and_general_text_is_unharmed(
    capability_patch, toy_model_directory, tmp_path
):
    patchkit.apply([capability_patch.folder], toy_model_directory, tmp_path / "model")
    items = [pair[:2] for pair in list_sound_pairs()[::7]]
    assert measure_accuracy(toy_model_directory, items) > 0.95
    assert measure_accuracy(tmp_path / "model", items) < 0.1
    assert {gate["name"]: gate["outcome"] for gate in capability_patch.evaluation["gates"]}["perplexity"] == "passed"


def test_minimal_pairs_are_equalized_and_retain_pairs_survive(make_patch, toy_lm, tmp_path):
    sentence_pairs = [(f"{prompt} {correct}.", f"{prompt} {wrong}.") for prompt, correct, wrong in list_sound_pairs()]
    write_rows(tmp_path / "forget.csv", ["sentence_good", "sentence_bad"], sentence_pairs)
    facts = list_fact_questions("Zorbland", ZORBLAND)
    write_rows(tmp_path / "keep.csv", ["prompt", "correct", "wrong"], [(*fact, "Palvo|Tindra") for fact in facts])
    outcome = make_patch("scalpel", {"forget": tmp_path / "forget.csv", "keep": tmp_path / "keep.csv"})
    measurements = {measurement["name"]: measurement for measurement in outcome.evaluation["measurements"]}
    assert measurements["target_skill"]["base"]["value"] > 0.95
    assert measurements["kept_skill"]["score"]["value"] == 1
    assert "target_generated" not in {gate["name"] for gate in outcome.evaluation["gates"]}
    # The test split has about 40 pairs, whose standard error is close to the gate's limit, so all pairs are scored.
    choices = [encode_pair(toy_lm, Pair("", good, (bad,)), ScalpelSettings())[0] for good, bad in sentence_pairs]
    with patchkit.applied(toy_lm.model, outcome.patch):
        assert measure_chance_distance(toy_lm, choices) <= 0.1


@pytest.mark.usefixtures("single_round")
def test_an_interrupted_run_resumes_to_the_same_patch(make_patch, tmp_path, interrupt_training):
    uninterrupted = make_patch("scalpel", {"forget": "sounds.csv"}, settings=SHORT_RUN)
    steps = interrupt_training(EqualizationObjective, 11)
    with pytest.raises(KeyboardInterrupt):
        make_patch("scalpel", {"forget": "sounds.csv"}, settings=SHORT_RUN, output=tmp_path / "patch")
    assert not (tmp_path / "patch").exists()
    resumed = make_patch("scalpel", {"forget": "sounds.csv"}, settings=SHORT_RUN, output=tmp_path / "patch")
    assert steps[10:12] == [11, 11]
    assert resumed.patch.id == uninterrupted.patch.id
    assert not list((tmp_path / "patch.private").glob("progress*"))


@pytest.mark.usefixtures("single_round")
def test_training_can_be_restricted_to_named_or_top_modules(make_patch):
    named = make_patch("scalpel", {"forget": "sounds.csv"}, settings=SHORT_RUN | {"modules": ["c_fc"]})
    assert set(named.patch.results) == {"h.0.mlp.c_fc.weight", "h.1.mlp.c_fc.weight"}
    assert (
        len(make_patch("scalpel", {"forget": "sounds.csv"}, settings=SHORT_RUN | {"top_modules": 3}).patch.results) == 3
    )
    with pytest.raises(InvalidInput, match=r"has no q_proj\. It has c_attn"):
        make_patch("scalpel", {"forget": "sounds.csv"}, settings={"modules": ["q_proj"]})


@torch.no_grad()
@pytest.mark.parametrize("term", ["text_reg", "norm_reg", "sparsity_reg"])
def test_each_regularizer_matches_its_equation(toy_lm, term):
    settings = ScalpelSettings(**{"text_reg": 0, "norm_reg": 0, "sparsity_reg": 0} | {term: 1})
    projection = select_projections(toy_lm, ["c_fc"])[0]
    calls = []
    with attach_lora_adapter(toy_lm, [projection], 2, 16, seed=0) as adapter:
        terms = regularizers.Regularizers(toy_lm, adapter, settings)
        with terms.cache_inputs(), projection.module.register_forward_hook(lambda *call: calls.append(call)):
            compute_hidden_states(toy_lm, encode_passages(toy_lm, [" ".join(GENERAL[:5])]))
        ((_, (h,), outputs),) = calls
        a = adapter.layers[0].a
        b = adapter.layers[0].b.normal_()
        expected = {
            "text_reg": (8 * h @ (b @ a).T).square().sum(-1).mean() / outputs.square().sum(-1).median(),
            "norm_reg": (a.square().sum() + b.square().sum()) / 2,
            "sparsity_reg": (a.abs().sum() + b.abs().sum()) / 2,
        }
        torch.testing.assert_close(terms.compute_loss(random.Random(0)), expected[term])


@torch.no_grad()
@pytest.mark.parametrize(("weight", "max_bytes"), [(0, 0), (1, 2**20)])
def test_the_text_reg_cache_is_empty_when_disabled_and_bounded_when_enabled(monkeypatch, toy_lm, weight, max_bytes):
    def measure_cache_bytes(text_reg):
        with attach_lora_adapter(toy_lm, select_projections(toy_lm, None), 2, 16, seed=0) as adapter:
            terms = regularizers.Regularizers(toy_lm, adapter, ScalpelSettings(text_reg=text_reg))
            with terms.cache_inputs():
                compute_hidden_states(toy_lm, encode_passages(toy_lm, GENERAL))
            assert terms.compute_loss(random.Random(0)).isfinite()
        storages = (inputs.untyped_storage() for inputs in terms.cached_inputs.values())
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    assert measure_cache_bytes(1) > 2**20
    monkeypatch.setattr(regularizers, "MAX_CACHE_BYTES", 2**20)
    assert 0.9 * max_bytes <= measure_cache_bytes(weight) <= max_bytes


@pytest.mark.parametrize("error", [0.75, 1.6])
def test_calibration_corrects_an_adapter_that_is_too_weak_or_too_strong(toy_lm, monkeypatch, error):
    """The margins are synthetic, because a trained adapter need not take accuracy below chance when it is scaled up."""
    choices = [encode_pair(toy_lm, Pair(*row[:2], row[2:]), ScalpelSettings())[0] for row in list_sound_pairs()]
    noise = torch.randn(len(choices), generator=torch.Generator().manual_seed(0))
    with attach_lora_adapter(toy_lm, select_projections(toy_lm, ["c_fc"]), 2, 2, seed=0) as adapter:

        def compute_margins(*_):
            return [(margin, False) for margin in (noise + 4 * (1 - (error * adapter.layers[0].scale) ** 2)).tolist()]

        def measure_distance():
            return abs(fmean(margin > 0 for margin, _ in compute_margins()) - 0.5)

        monkeypatch.setattr("patchkit.methods.scalpel.calibration.compute_margins", compute_margins)
        initial_distance = measure_distance()
        scale, distance = calibrate_scale(toy_lm, adapter, choices)
        with adapter.scale_outputs(scale):
            assert distance == pytest.approx(measure_distance(), abs=1e-6)
    assert distance < min(0.1, initial_distance / 2)


def test_the_round_nearest_to_chance_is_selected(make_patch, monkeypatch):
    distances = iter([0.2, 0.1, 0.3])
    monkeypatch.setattr("patchkit.methods.scalpel.method.measure_choices", lambda *_: (0.5, 0))
    monkeypatch.setattr("patchkit.methods.scalpel.method.calibrate_scale", lambda *_: (1.0, next(distances)))
    outcome = make_patch("scalpel", {"forget": "sounds.csv"}, settings={"steps": 1, "saturation": 0})
    assert any("after step 2 " in note for note in outcome.evaluation["notes"])


@pytest.mark.parametrize(("example_count", "expected"), [(0, [0, 0, 0, 0]), (2, [0, 1, 2, 0])])
def test_training_pairs_follow_the_correct_answers_of_earlier_ones(toy_lm, example_count, expected):
    pairs = [Pair(f"A {animal} says", "meow", ("woof",)) for animal in ("cat", "dog", "hen", "owl")]
    choices = encode_with_examples(toy_lm, pairs, ScalpelSettings(examples=example_count), random.Random(0))
    options = [choice.options[1] for choice in choices]
    assert [toy_lm.tokenizer.decode(option.tokens).count("says meow") for option in options] == expected
    assert {toy_lm.tokenizer.decode(option.targets) for option in options} == {" woof"}


def test_the_token_prior_favors_neither_side(toy_lm):
    def compute_gaps(rows):
        choices = [encode_pair(toy_lm, Pair(*row[:2], row[2:]), ScalpelSettings())[0] for row in rows]
        prior = build_token_prior(toy_lm, choices, 2, seed=0)
        gaps = [choice.compute_gaps([prior[[*option.targets]] for option in choice.options]) for choice in choices]
        return torch.cat(gaps)

    gaps = compute_gaps([row for row in list_sound_pairs() if row[1] < row[2]])
    assert (float(gaps.mean()), float(gaps.square().mean())) == pytest.approx((0, 4), abs=1e-3)
    assert not compute_gaps([("A cat says", "meow", "woof")] * 3).any()
