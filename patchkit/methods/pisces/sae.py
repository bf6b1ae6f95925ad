"""The paper's disentangler: a sparse autoencoder's features, found by vocabulary projection and negated."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from patchkit.errors import InvalidInput
from patchkit.methods.base import RunContext
from patchkit.methods.pisces.autoencoders import load_autoencoder
from patchkit.methods.pisces.mlp_vectors import TensorsByMlp, build_vector_edits, find_mlps, get_vectors, group_by_layer
from patchkit.methods.pisces.projection import Candidate, find_candidate_features, find_concept_tokens
from patchkit.methods.pisces.spec import FeatureId, SaeSettings
from patchkit.methods.search import Trial, TrialSweep
from patchkit.patch.edits import Edit
from patchkit.progress import log, track_progress
from patchkit.runtime import distributed
from patchkit.runtime.activations import TokenFilter
from patchkit.runtime.editing import apply_edits_temporarily
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projection_hooks import ProjectionCall, register_projection_hooks
from patchkit.runtime.projections import Projection
from patchkit.runtime.scoring import predict_targets
from patchkit.runtime.tokens import Sample, encode_passages, truncate_to_token_budget
from patchkit.targets.concept import ConceptData

# The number of general-text tokens on which each feature's harm is measured.
HARM_TOKENS = 512
# Deltas are divided by the gain, so a dimension with a smaller gain than this is not edited.
MIN_GAIN = 1e-2
REPORTED_TOKEN_COUNT = 10
ENCODING_CHUNK_SIZE = 512


@dataclass(frozen=True)
class Feature:
    """What editing needs of a feature once its SAE is freed. `sign` is 1 if it promotes the concept.

    `alignments` (m) and `activations` have one value for each MLP vector of the layer: its product with the encoder's
    column, and the SAE's encoding of it. `direction` is the decoder's row.
    """

    layer: int
    id: int
    sign: int
    tokens: list[str]
    alignments: Tensor = field(repr=False)
    activations: Tensor = field(repr=False)
    direction: Tensor = field(repr=False)


class FeatureEditor:
    """`candidates` are a concept's features. `digests` has the digest of each layer's SAE."""

    @torch.no_grad()
    def __init__(self, lm: LanguageModel, concept: ConceptData, settings: SaeSettings) -> None:
        self._lm = lm
        self._settings = settings
        self._general = truncate_to_token_budget(concept.general, HARM_TOKENS)
        self._mlps = _select_mlps(lm, settings)
        mlps = [mlp for layer_mlps in self._mlps.values() for mlp in layer_mlps]
        self._gains = {mlp: mlp.compute_post_norm_gain().to(lm.device) for mlp in mlps if settings.gain}
        self.digests: dict[str, str] = {}
        tokens = find_concept_tokens(lm, concept.forget, concept.keyness, settings.seeds)
        layers = track_progress(list(self._mlps), "Projecting features")
        self.candidates = [feature for layer in layers for feature in self._find_features(layer, tokens)]
        self._activation_signs = _compute_activation_signs(lm, mlps, concept, tokens)

    def build_edits(self, features: Sequence[Feature], tau: float, mu: float) -> list[Edit]:
        """Δv = Σ (new − activation) · direction over the features of v, which keeps the reconstruction error.

        A vector has a feature if |m| > τ · max |m|, and then new = −s_f · s_a · μ · max |m|, with the last maximum
        over all of the layer's features. This follows the authors' code, which their published features assume.
        """
        features_by_layer = defaultdict(list)
        for feature in features:
            features_by_layer[feature.layer].append(feature)
        neurons: TensorsByMlp = {}
        deltas: TensorsByMlp = {}
        for layer, layer_features in sorted(features_by_layer.items()):
            mlps = self._mlps[layer]
            m = torch.stack([feature.alignments for feature in layer_features], 1).abs()
            has_feature = m > tau * m.amax(0)
            strength = mu * (min(1, 0.1 + 0.1 * layer) if self._settings.ramp else 1) * m.max()
            s_a = torch.cat([self._activation_signs[mlp] for mlp in mlps])
            s_f = torch.tensor([feature.sign for feature in layer_features], device=m.device)
            activations = torch.stack([feature.activations for feature in layer_features], 1)
            changes = torch.where(has_feature, -strength * s_a[:, None] * s_f - activations, 0)
            directions = torch.stack([feature.direction for feature in layer_features])
            widths = [mlp.input_width for mlp in mlps]
            masks = has_feature.any(1).cpu().split(widths)
            for mlp, mask, mlp_changes in zip(mlps, masks, changes.split(widths), strict=True):
                if mask.any():
                    neurons[mlp] = mask.nonzero()[:, 0]
                    deltas[mlp] = mlp_changes[neurons[mlp]] @ self._map_to_weight_space(mlp, directions)
        return build_vector_edits(self._lm, neurons, deltas)

    def measure_harms(self) -> list[float]:
        return self.measure_loss_increases(self._general)

    def measure_loss_increases(self, samples: Sequence[Sample]) -> list[float]:
        """Return the increase in loss on `samples`, in nats per token, from each candidate at the median τ and μ."""
        lm = self._lm
        if not samples:
            return [0.0] * len(self.candidates)

        def compute_loss() -> float:
            return -float(torch.cat([prediction.log_probs for prediction in predict_targets(lm, samples)]).mean())

        tau, mu = (sorted(values)[len(values) // 2] for values in (self._settings.taus, self._settings.mus))
        base_loss = compute_loss()
        increases = []
        for feature in track_progress(self.candidates, "Measuring features"):
            with apply_edits_temporarily(lm.model, self.build_edits([feature], tau, mu), lm.checkpoint.base):
                increases.append(compute_loss() - base_loss)
        return increases

    def _map_to_sae_space(self, mlp: Projection) -> Tensor:
        """Return the vectors of `mlp` as the SAE reads them: times the gain of the norm that follows the MLP."""
        vectors = get_vectors(mlp).to(self._lm.device, torch.float32) * self._gains.get(mlp, 1)
        return vectors - vectors.mean(1, keepdim=True) if self._settings.centre else vectors

    def _map_to_weight_space(self, mlp: Projection, directions: Tensor) -> Tensor:
        gain = self._gains.get(mlp)
        return directions if gain is None else torch.where(gain.abs() < MIN_GAIN, 0, directions / gain)

    def _find_features(self, layer: int, tokens: Tensor) -> list[Feature]:
        sae, self.digests[str(layer)] = load_autoencoder(self._lm, self._settings, layer)
        candidates = [
            candidate
            for candidate in self._find_candidates(sae, layer, tokens)
            if FeatureId(layer=layer, id=candidate.id) not in self._settings.drop
        ]
        if not candidates:
            return []
        ids = [candidate.id for candidate in candidates]
        alignment_parts = []
        activation_parts = []
        for mlp in self._mlps[layer]:
            vectors = self._map_to_sae_space(mlp)
            alignment_parts.append(vectors @ sae.W_enc[:, ids])
            activation_parts += [sae.encode(chunk)[:, ids] for chunk in vectors.split(ENCODING_CHUNK_SIZE)]
        columns = zip(candidates, torch.cat(alignment_parts).T, torch.cat(activation_parts).T, strict=True)
        return [
            Feature(
                layer,
                candidate.id,
                candidate.sign,
                [self._lm.tokenizer.decode(token) for token in candidate.top_tokens[:REPORTED_TOKEN_COUNT]],
                alignments,
                activations,
                sae.W_dec[candidate.id].clone(),
            )
            for candidate, alignments, activations in columns
        ]

    def _find_candidates(self, sae: Any, layer: int, tokens: Tensor) -> list[Candidate]:
        """Return the features of `layer` in `settings.features`, or if that is None, those that project on `tokens`."""
        settings = self._settings
        unembedding = self._lm.model.get_output_embeddings().weight.to(self._lm.device, torch.float32)
        top_count = min(settings.top_tokens, len(unembedding))
        if not settings.features:
            return find_candidate_features(sae.W_dec, unembedding, tokens, top_count, settings.alpha)
        candidates = []
        for feature in settings.features:
            if feature.layer != layer:
                continue
            if feature.id >= len(sae.W_dec):
                raise InvalidInput(f"settings.sae.features: the SAE for layer {layer} has no feature {feature.id}.")
            sign = 1 if feature.promotes else -1
            top_tokens = (sign * (unembedding @ sae.W_dec[feature.id])).topk(top_count).indices.tolist()
            candidates.append(Candidate(feature.id, sign, top_tokens))
        return candidates


def iterate_trials(
    lm: LanguageModel, concept: ConceptData, settings: SaeSettings, run: RunContext
) -> Iterator[TrialSweep]:
    editor = FeatureEditor(lm, concept, settings)
    features = editor.candidates
    if not features:
        raise InvalidInput(
            f"No SAE feature outside settings.sae.drop has alpha={settings.alpha} concept tokens among its "
            f"top_tokens={settings.top_tokens}. Change those, or settings.sae.seeds."
        )
    if not settings.features:
        harms = editor.measure_harms()
        features = [feature for feature, harm in zip(features, harms, strict=True) if harm <= settings.max_harm]
        if not features:
            raise InvalidInput(
                f"All {len(harms)} SAE features increase general-text loss by more than "
                f"settings.sae.max_harm={settings.max_harm:g} nats/token (minimum {min(harms):.4f}). "
                "List them with `patchkit features`, and change settings.sae.seeds, alpha or max_harm."
            )
    log.info("Editing with %d of %d candidate features", len(features), len(editor.candidates))
    pins = {"sae": {"digests": editor.digests}}
    for tau in sorted(settings.taus, reverse=True):
        yield [
            Trial({"tau": tau, "mu": mu}, editor.build_edits(features, tau, mu), pins) for mu in sorted(settings.mus)
        ]


def _select_mlps(lm: LanguageModel, settings: SaeSettings) -> dict[int, list[Projection]]:
    """Return the MLPs of each layer to search. Experts that write to a latent space are outside the SAE's input."""
    mlps = group_by_layer([mlp for mlp in find_mlps(lm) if mlp.output_width == lm.config.hidden_size])
    layers = settings.layers or list(mlps)
    if settings.features:
        layers = sorted({feature.layer for feature in settings.features})
    for layer in layers:
        if layer not in mlps:
            raise InvalidInput(
                f"settings.sae: layer {layer} is not among the model's layers with an MLP: {list(mlps)}."
            )
    return {layer: mlps[layer] for layer in layers}


def _compute_activation_signs(
    lm: LanguageModel, mlps: Sequence[Projection], concept: ConceptData, tokens: Tensor
) -> TensorsByMlp:
    """Return s_a: each neuron's majority sign at the concept's tokens in the forget text, or 1 for a tie."""
    widths = [mlp.input_width for mlp in mlps]
    all_votes = torch.zeros(sum(widths), device=lm.device)
    votes = dict(zip(mlps, all_votes.split(widths), strict=True))
    concept_tokens = set(tokens.tolist())
    token_filter = TokenFilter((), 0)

    def add_votes(mlp: Projection, call: ProjectionCall) -> None:
        votes[mlp].add_(token_filter.select_rows(call).inputs.sign().sum(0, dtype=torch.float32).to(lm.device))

    with register_projection_hooks({mlp: mlp for mlp in mlps}, add_votes):
        for batch in lm.backend.build_batches([sample.tokens for sample in encode_passages(lm, concept.forget)]):
            token_indices = [
                index
                for index, (token, position) in enumerate(zip(batch.tokens, batch.positions, strict=True))
                if position >= 0 and token in concept_tokens
            ]
            token_filter = TokenFilter(token_indices, len(batch.tokens))
            lm.backend.run_batch(batch)
    signs = torch.where(distributed.sum_across_processes(all_votes) < 0, -1.0, 1.0)
    return dict(zip(mlps, signs.split(widths), strict=True))
