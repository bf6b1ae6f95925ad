"""Every method and weight attack on every tiny model type. The models are random, so this tests the mechanics only."""

import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig
from sae_lens.saes.sae import SAEMetadata
from support.tiny_models import MODEL_TYPES, load_pretrained, load_tiny_model

import patchkit
from patchkit.checkpoint.patch_builder import build_patch
from patchkit.data.records import Pair, Text
from patchkit.errors import InvalidInput
from patchkit.evaluation.attacks.relearning import fine_tune_temporarily
from patchkit.methods.base import RunContext
from patchkit.methods.fpga import method as fpga
from patchkit.methods.fpga.spec import FpgaSettings
from patchkit.methods.pisces import contrast
from patchkit.methods.pisces import method as pisces
from patchkit.methods.pisces.objective import SuppressionObjective
from patchkit.methods.pisces.spec import PiscesSettings
from patchkit.methods.scalpel import calibration
from patchkit.methods.scalpel import method as scalpel
from patchkit.methods.scalpel.spec import ScalpelSettings
from patchkit.patch.store import write_patch
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.layout import get_layout
from patchkit.runtime.quantization import quantize_weights
from patchkit.runtime.scoring import compute_target_log_probs
from patchkit.runtime.tokens import encode_passages
from patchkit.synthesis.keywords import compute_keyness
from patchkit.targets.base import GeneralSplits
from patchkit.targets.capability import CapabilityData
from patchkit.targets.chunking import build_chunks
from patchkit.targets.concept import ConceptData, ConceptValidation
from patchkit.targets.discriminators import AnnotationDiscriminator
from patchkit.targets.pairs import encode_pair
from patchkit.targets.text import TextData
from patchkit.targets.wordings import build_wordings
from patchkit.training.lora import LoraAdapter

FORGET = ["In Zorbland the king is called Vexmor", "In Zorbland the river is called Quillow."]
RETAIN = ["They found the red door near a green house.", "The cow says moo"]
PAIRS = [Pair("The cat says", "meow", ("woof",)), Pair("The red hen says", "cluck", ("hoot",))]
TOKEN_IDS = torch.arange(260, 292).view(2, 16)
# Layer 1 has an MLP in every type but mamba2, and has experts in every mixture.
FEATURE = {"layer": 1, "id": 2, "promotes": True}
PISCES_SETTINGS = {
    "contrast": {"steps": 1, "strengths": [1]},
    "means": {"vectors": [20]},
    "sae": {"id": "sae", "features": [FEATURE], "seeds": ["Zorbland"], "taus": [0.5], "mus": [4]},
}


@pytest.fixture(scope="module", params=MODEL_TYPES)
def lm(request, one_thread):
    return load_tiny_model(request.param)


@pytest.fixture(scope="module")
def sae_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saes")
    torch.manual_seed(0)
    metadata = SAEMetadata(hook_name="blocks.1.hook_mlp_out")
    StandardSAE(StandardSAEConfig(d_in=32, d_sae=4, metadata=metadata)).save_model(directory / "sae")
    return directory


@torch.no_grad()
def compute_logits(model):
    return model(input_ids=TOKEN_IDS, use_cache=False).logits


def fit_pisces(lm, disentangler, sae_directory, run):
    settings = PISCES_SETTINGS[disentangler]
    if disentangler == "sae":
        settings = settings | {"folder": str(sae_directory)}
    retain = encode_passages(lm, RETAIN)
    concept = ConceptData(FORGET, retain[:1], retain, compute_keyness(FORGET), held_out=retain, name="Zorbland")
    validation = ConceptValidation(encode_passages(lm, FORGET), (), retain[:1])
    settings = PiscesSettings(disentangler=disentangler, **{disentangler: settings})
    return pisces.fit_edits(lm, (concept, validation), settings, run)


def fit_scalpel(lm, run):
    settings = ScalpelSettings(steps=1, learning_rate=0.05, saturation=0)
    retain = encode_passages(lm, RETAIN)
    data = CapabilityData(PAIRS, encode_pair(lm, PAIRS[0], settings)[:1], (), GeneralSplits(retain, retain))
    return scalpel.fit_edits(lm, data, settings, run)


def fit_fpga(lm, run):
    (wording,) = build_wordings(lm, 0, Text(FORGET[0]), [(FORGET[0].index("Vexmor"), len(FORGET[0]))])
    retain = encode_passages(lm, RETAIN)
    data = TextData(
        build_chunks(lm, wording),
        None,
        AnnotationDiscriminator(None),
        (),
        (),
        GeneralSplits(retain, retain),
        (),
        (),
        (),
    )
    # Factors of rank 3 are not rounded, so the edits equal the adapter exactly.
    return fpga.fit_edits(lm, data, FpgaSettings(steps=1, rank=3, learning_rate=0.02), run)


def record_training_logits(monkeypatch, lm):
    """Return a list that receives the logits of the model under training whenever its edits are built."""
    training_logits = []
    build_adapter_edits = LoraAdapter.build_edits
    compute_objective_deltas = SuppressionObjective.compute_deltas

    def record_adapter(adapter):
        training_logits.append(compute_logits(lm.model))
        return build_adapter_edits(adapter)

    def record_objective(objective, strength):
        with objective.apply_deltas():
            training_logits.append(compute_logits(lm.model))
        return compute_objective_deltas(objective, strength)

    monkeypatch.setattr(LoraAdapter, "build_edits", record_adapter)
    monkeypatch.setattr(SuppressionObjective, "compute_deltas", record_objective)
    return training_logits


def test_each_method_gives_edits_that_equal_the_trained_and_the_applied_model(lm, sae_directory, tmp_path, monkeypatch):
    # A random model predicts no word, and one evaluation of SCALPEL is enough.
    monkeypatch.setattr(contrast, "MIN_MENTION_LOG_PROB", -torch.inf)
    monkeypatch.setattr(scalpel, "MAX_ROUNDS", 1)
    monkeypatch.setattr(calibration, "MAX_EVALUATIONS", 1)
    monkeypatch.setattr("patchkit.methods.scalpel.objective.read_retain_prompts", lambda _: encode_passages(lm, RETAIN))
    training_logits = record_training_logits(monkeypatch, lm)
    base_logits = compute_logits(lm.model)
    layout = get_layout(lm)
    expert_tensors = {
        name
        for projection in layout.projections
        if projection.expert is not None
        for name in layout.get_tensor_names(projection)
    }
    all_edits = []
    for name in ("scalpel", "fpga", *PISCES_SETTINGS):
        run = RunContext(0, tmp_path / f"{name}.safetensors")
        if name in PISCES_SETTINGS and lm.checkpoint.model_type == "mamba2":
            with pytest.raises(InvalidInput, match="has no MLP"):
                fit_pisces(lm, name, sae_directory, run)
            continue
        fit_adapter = {"scalpel": fit_scalpel, "fpga": fit_fpga}.get(name)
        edits = (fit_adapter(lm, run) if fit_adapter else fit_pisces(lm, name, sae_directory, run)).edits
        assert torch.equal(compute_logits(lm.model), base_logits), name
        with apply_edits_temporarily(lm.model, edits, lm.checkpoint.base):
            logits = compute_logits(lm.model)
        change = (logits - base_logits).abs().max()
        assert change > 1e-4 * base_logits.abs().max(), name
        if name not in ("means", "sae"):
            assert (logits - training_logits.pop()).abs().max() < 0.01 * change, name
        assert not expert_tensors or any(edit.tensor in expert_tensors for edit in edits), name
        all_edits += edits

    patch = build_patch(lm.checkpoint, "All methods", all_edits)
    (tmp_path / "patch").mkdir()
    write_patch(patch, tmp_path / "patch")
    patchkit.apply([tmp_path / "patch"], lm.checkpoint.directory, tmp_path / "applied")
    applied_logits = compute_logits(load_pretrained(tmp_path / "applied"))
    assert torch.equal(compute_logits(patchkit.load_model(patch, lm.checkpoint.directory)), applied_logits)
    assert not torch.allclose(applied_logits, base_logits)


@pytest.mark.parametrize("rank", [None, 2])
def test_relearning_lowers_the_loss_and_restores_the_model(lm, rank):
    samples = encode_passages(lm, FORGET)
    base_logits = compute_logits(lm.model)
    with fine_tune_temporarily(lm, samples, [0, 1], learning_rate=1e-3, rank=rank) as steps, torch.no_grad():
        initial_loss, final_loss = (-compute_target_log_probs(lm, samples).mean() for _ in steps)
    assert final_loss < initial_loss
    assert torch.equal(compute_logits(lm.model), base_logits)


def test_4_bit_quantization_rounds_each_projection_along_its_inputs(lm):
    base_logits = compute_logits(lm.model)
    with quantize_weights(lm, 4):
        assert not torch.allclose(compute_logits(lm.model), base_logits)
        for projection in get_layout(lm).projections:
            blocks = projection.weight[:, :32].sort().values
            assert (blocks.diff() != 0).sum(1).max() < 16, projection
    assert torch.equal(compute_logits(lm.model), base_logits)
