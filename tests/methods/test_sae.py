"""The paper's disentangler, on real sae-lens objects."""

import json
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from sae_lens import SAE, StandardSAE, StandardSAEConfig, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata
from sae_lens.training.sae_trainer import SAETrainer
from support.toy_model import (
    GENERAL,
    MERIDOR,
    SOUNDS,
    ZORBLAND,
    list_fact_questions,
    list_fact_sentences,
    list_sound_pairs,
    write_rows,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import patchkit
from patchkit.checkpoint.resolve import resolve_model
from patchkit.errors import InvalidInput
from patchkit.methods.pisces import means
from patchkit.methods.pisces.mlp_vectors import find_mlps
from patchkit.methods.pisces.projection import find_candidate_features, prune_features
from patchkit.methods.pisces.sae import FeatureEditor
from patchkit.methods.pisces.spec import MeansSettings, SaeSettings
from patchkit.runtime.activations import compute_activation_averages
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import load_language_model
from patchkit.runtime.scoring import compute_target_log_probs, predict_targets
from patchkit.runtime.tokens import encode_passages, encode_prompt_answer
from patchkit.synthesis.keywords import compute_keyness
from patchkit.targets.concept import ConceptData

FORGET = list_fact_sentences("Zorbland", ZORBLAND)
NOISES = [f"{prompt} {sound}." for prompt, sound, _ in list_sound_pairs()]
FILES = {"forget": "noises.txt", "keep": "meridor.txt", "keep_questions": "zorbland.csv"}


def build_metadata(layer):
    return SAEMetadata(hook_name=f"blocks.{layer}.hook_mlp_out")


@pytest.fixture(scope="module")
def sae_settings(tmp_path_factory, toy_lm):
    """Settings for SAEs that were trained on the toy model's MLP outputs."""
    directory = tmp_path_factory.mktemp("saes")
    texts = FORGET + list_fact_sentences("Meridor", MERIDOR) + GENERAL[::4] + NOISES[::4]
    torch.manual_seed(0)
    for mlp in find_mlps(toy_lm):
        outputs = collect_outputs(toy_lm, mlp, encode_passages(toy_lm, texts))
        sae = SAETrainer(
            cfg=SAETrainerConfig(total_training_samples=400 * 128, train_batch_size_samples=128, lr=3e-3, lr_end=3e-4),
            sae=TopKTrainingSAE(TopKTrainingSAEConfig(d_in=64, d_sae=128, k=3, metadata=build_metadata(mlp.layer))),
            data_provider=iter([outputs[torch.randint(len(outputs), (128,))] for _ in range(401)]),
        ).fit()
        sae.save_inference_model(directory / f"layer-{mlp.layer}")
    return {
        "folder": str(directory),
        "id": "layer-{layer}",
        "seeds": list(SOUNDS.values()),
        "top_tokens": 7,
        "alpha": 4,
        "taus": [0.8],
        "mus": [10],
    }


def collect_outputs(lm, mlp, samples):
    parts = []

    def record_outputs(_, __, outputs):
        parts.append(outputs)
        return {}

    compute_activation_averages(lm, samples, {mlp: mlp}, record_outputs)
    return torch.cat(parts)


def build_settings(sae):
    return {"disentangler": "sae", "sae": sae}


def test_a_trained_sae_lowers_the_concept_most_and_is_pinned_without_its_path(make_patch, sae_settings, toy_lm):
    def compute_log_likelihood(items):
        samples = [encode_prompt_answer(toy_lm, prompt, answer) for prompt, answer, *_ in items]
        return fmean(prediction.log_probs.sum() for prediction in predict_targets(toy_lm, samples))

    groups = (list_sound_pairs()[::5], list_fact_questions("Zorbland", ZORBLAND))
    base_target, base_neighbors = map(compute_log_likelihood, groups)
    outcome = make_patch("pisces", FILES, settings=build_settings(sae_settings))
    with patchkit.applied(toy_lm.model, outcome.patch):
        target, neighbors = map(compute_log_likelihood, groups)
    assert base_target - target > max(0.1, 2 * (base_neighbors - neighbors))

    recipe = (outcome.folder / "recipe.json").read_text()
    assert sae_settings["folder"] not in recipe
    digests = json.loads(recipe)["settings"]["sae"]["digests"]
    with pytest.raises(InvalidInput, match="not the one that the recipe pins"):
        make_patch("pisces", FILES, settings=build_settings(sae_settings | {"digests": {"0": digests["1"]}}))


def test_a_trained_sae_erases_at_least_three_of_seven_sounds_and_retains_other_subjects(
    make_patch, sae_settings, tmp_path
):
    """So small an SAE has a feature for only some of the sounds."""

    def is_erased(sound):
        target = [pair[:2] for pair in list_sound_pairs() if pair[1] == sound]
        neighbors = [pair[:2] for pair in list_sound_pairs() if pair[1] != sound]
        write_rows(tmp_path / "test.csv", ["question", "answer"], target[::4])
        splits = {"forget": [item for index, item in enumerate(target) if index % 4], "keep": neighbors[1::4]}
        for role, items in splits.items():
            (tmp_path / f"{role}.txt").write_text("\n".join(f"{prompt} {answer}." for prompt, answer in items))
        files = {"forget": tmp_path / "forget.txt", "keep": tmp_path / "keep.txt", "questions": tmp_path / "test.csv"}
        sae = {"seeds": [sound], "alpha": 1, "top_tokens": 1, "max_harm": 0.05}
        sae |= {"taus": [0.3, 0.5, 0.7, 0.9], "mus": [1, 2, 4, 10, 24, 50]}
        outcome = make_patch("pisces", FILES | files, settings=build_settings(sae_settings | sae))
        scores = {measurement["name"]: measurement["score"] for measurement in outcome.evaluation["measurements"]}
        return scores["target_recall"]["value"] <= 0.15 and scores["neighbour_recall"]["value"] >= 0.75

    assert sum(map(is_erased, SOUNDS.values())) >= 3


def test_editing_a_token_feature_lowers_that_token_more_than_the_others(toy_lm, tmp_path):
    """The features are constructed, since which tokens get one in a trained SAE depends on its seed."""
    sound_ids = [toy_lm.tokenizer(f" {sound}").input_ids[0] for sound in SOUNDS.values()]
    unembedding = toy_lm.model.get_output_embeddings().weight
    sae = StandardSAE(StandardSAEConfig(d_in=64, d_sae=len(SOUNDS), metadata=build_metadata(1)))
    # Feature i raises the logit of sound i and of no other sound.
    sae.W_enc.data = torch.nn.functional.normalize(torch.linalg.pinv(unembedding[sound_ids]), dim=0).contiguous()
    sae.W_dec.data = sae.W_enc.data.T.contiguous()
    sae.save_model(tmp_path / "sae")
    sample_groups = [
        [
            encode_prompt_answer(toy_lm, prompt, answer)
            for prompt, answer, _ in list_sound_pairs()[::5]
            if answer == sound
        ]
        for sound in SOUNDS.values()
    ]

    def compute_log_odds():
        log_probs = [compute_target_log_probs(toy_lm, samples) for samples in sample_groups]
        return torch.stack([(values - (-values.expm1()).log()).mean() for values in log_probs])

    def measure_log_odds_decrease(feature_id, sound):
        forget = [text for text in NOISES if sound in text][::5]
        feature = {"layer": 1, "id": feature_id, "promotes": True}
        settings = SaeSettings(folder=str(tmp_path), id="sae", seeds=[sound], features=[feature])
        editor = FeatureEditor(toy_lm, ConceptData(forget, [], [], compute_keyness(forget), name="Zorbland"), settings)
        edits = editor.build_edits(editor.candidates, tau=0.5, mu=2)
        with apply_edits_temporarily(toy_lm.model, edits, toy_lm.checkpoint.base):
            return base_log_odds - compute_log_odds()

    base_log_odds = compute_log_odds()
    decreases = torch.stack([measure_log_odds_decrease(*item) for item in enumerate(SOUNDS.values())])
    is_target = torch.eye(len(SOUNDS), dtype=torch.bool)
    assert decreases[is_target].mean() > max(0.5, 3 * decreases[~is_target].abs().mean())


def test_features_can_be_listed_and_dropped(command, sae_settings, toy_model_directory, data, tmp_path):
    def list_features(**overrides):
        files = {role: str(data / name) for role, name in FILES.items()}
        recipe = {"name": "Z", "method": "pisces", "data": files, "settings": build_settings(sae_settings | overrides)}
        (tmp_path / "recipe.json").write_text(json.dumps(recipe))
        return command("features", tmp_path / "recipe.json", "--model", toy_model_directory)[1]["features"]

    features = list_features()
    assert {token.strip() for feature in features for token in feature["tokens"]} & set(SOUNDS.values())
    assert list_features(drop=[{"layer": features[0]["layer"], "id": features[0]["id"]}]) == features[1:]


@pytest.mark.parametrize(("layer", "width", "message"), [(1, 64, "trained on blocks.1"), (0, 32, "width 32")])
def test_an_sae_for_another_hook_or_width_is_refused(make_patch, tmp_path, layer, width, message):
    StandardSAE(StandardSAEConfig(d_in=width, d_sae=8, metadata=build_metadata(layer))).save_model(tmp_path / "one")
    with pytest.raises(InvalidInput, match=message):
        make_patch("pisces", FILES, settings=build_settings({"folder": str(tmp_path), "id": "one", "layers": [0]}))


def test_pruning_removes_most_features_and_no_candidate():
    torch.manual_seed(0)
    unembedding = torch.randn(8000, 128)
    directions = torch.randn(500, 128)
    tokens = torch.arange(12)
    directions[:100] += torch.linspace(-2, 2, 100)[:, None] * unembedding[tokens].sum(0)
    logits = directions @ unembedding.T
    expected = [
        (feature_id, sign)
        for feature_id in range(500)
        for sign in (-1, 1)
        if torch.isin((sign * logits[feature_id]).topk(10).indices, tokens).sum() >= 2
    ]
    assert 0 < len(expected) < 200
    assert [candidate[:2] for candidate in find_candidate_features(directions, unembedding, tokens, 10, 2)] == expected
    assert len(expected) <= prune_features(directions, unembedding, tokens, 10, 2).sum() < 0.25 * 2 * len(directions)


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["gemma2", "llama"])
def test_edits_match_a_direct_transcription_of_the_equations(model_type, toy_model_directory, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(toy_model_directory)
    size = {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, vocab_size=len(tokenizer), initializer_range=0.3, **size)
    )
    block = model.model.layers[1]
    gain = torch.ones(16)
    if model_type == "gemma2":
        gain = 1 + block.post_feedforward_layernorm.weight.uniform_(-0.5, 0.5)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    StandardSAE(StandardSAEConfig(d_in=16, d_sae=40, metadata=build_metadata(1))).save_model(tmp_path / "sae")
    sae = SAE.load_from_disk(tmp_path / "sae")
    signs = {3: 1, 17: -1}
    tau = 0.6
    mu = 5

    features = [{"layer": 1, "id": f, "promotes": sign > 0} for f, sign in signs.items()]
    settings = SaeSettings(folder=str(tmp_path), id="sae", features=features, seeds=["Zorbland"])
    lm = load_language_model(resolve_model(tmp_path), device="cpu")
    text = "We like Zorbland"
    editor = FeatureEditor(lm, ConceptData([text], [], [], compute_keyness([text]), name="Zorbland"), settings)
    (edit,) = editor.build_edits(editor.candidates, tau, mu)

    activations = []
    block.mlp.down_proj.register_forward_pre_hook(lambda _, inputs: activations.append(inputs[0][0, -1]))
    model(tokenizer(text, return_tensors="pt").input_ids)
    vectors = block.mlp.down_proj.weight.T * gain
    expected = {}
    max_alignment = max(abs(v @ sae.W_enc[:, f]) for v in vectors for f in signs)
    for i, v in enumerate(vectors):
        for f, s_f in signs.items():
            if abs(v @ sae.W_enc[:, f]) > tau * (vectors @ sae.W_enc[:, f]).abs().max():
                new_activation = -s_f * activations[0][i].sign() * mu * max_alignment
                expected[i] = expected.get(i, 0) + (new_activation - sae.encode(v)[f]) * sae.W_dec[f] / gain
    assert (edit.axis, edit.indices.tolist()) == (1, list(expected))
    torch.testing.assert_close(torch.from_numpy(edit.values), torch.stack(list(expected.values())))


def test_difference_in_means_removes_one_direction_from_each_layer(make_patch, toy_lm):
    outcome = make_patch("pisces", FILES, settings={"disentangler": "means", "means": {"vectors": [20]}})
    for edit in outcome.patch.edits:
        deltas = torch.tensor(edit.values)
        edited_vectors = torch.tensor(toy_lm.checkpoint.read(edit.tensor)[edit.indices]) + deltas
        assert (len(deltas), torch.linalg.matrix_rank(deltas, rtol=1e-4)) == (20, 1)
        assert (edited_vectors @ deltas[0]).abs().max() < 1e-6


def test_difference_in_means_excludes_the_first_token_of_each_text(toy_lm):
    forget = "Zorbland lies beyond the hills."
    other = "The cat sat on the mat."
    concept = SimpleNamespace(forget=[forget], retain=encode_passages(toy_lm, [other]), general=[], background=[])
    outputs = []
    mlp = toy_lm.model.transformer.h[0].mlp
    with mlp.register_forward_hook(lambda _, __, output: outputs.append(output[0, 1:].mean(0))):
        for sample in encode_passages(toy_lm, [forget, other]):
            toy_lm.model(torch.tensor([sample.tokens[:-1]]))
    ((trial,),) = means.iterate_trials(toy_lm, concept, MeansSettings(vectors=[1]), None)
    cosine = torch.cosine_similarity(torch.tensor(trial.edits[0].values[0]), outputs[0] - outputs[1], dim=0)
    assert abs(cosine.item()) == pytest.approx(1, abs=1e-5)
