"""Difference in means (appendix G): one direction per layer, projected out of the MLP vectors nearest to it."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from patchkit.methods.base import RunContext
from patchkit.methods.pisces.mlp_vectors import build_vector_edits, find_mlps, get_vectors
from patchkit.methods.pisces.spec import MeansSettings
from patchkit.methods.search import Trial, TrialSweep
from patchkit.patch.edits import Edit
from patchkit.runtime.activations import compute_activation_averages
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import Projection
from patchkit.runtime.tokens import encode_passages
from patchkit.targets.concept import ConceptData


def iterate_trials(
    lm: LanguageModel, concept: ConceptData, settings: MeansSettings, run: RunContext
) -> Iterator[TrialSweep]:
    mlps = find_mlps(lm)
    # A text's first token has very large activations, on which attention depends. They would dominate the difference.
    concept_means, retain_means = (
        compute_activation_averages(lm, samples, {mlp: mlp for mlp in mlps}, _sum_outputs, start=1)["output"]
        for samples in (encode_passages(lm, concept.forget), [*concept.retain, *concept.general, *concept.background])
    )
    # The MLPs of a group add their outputs. Experts with a latent space or a norm of their own are a separate group.
    groups = defaultdict(list)
    for mlp in mlps:
        groups[mlp.layer, mlp.output_width, mlp.post_norm].append(mlp)
    edits: dict[int, list[Edit]] = {vector_count: [] for vector_count in sorted(settings.vectors)}
    for group in groups.values():
        d = normalize(torch.stack([concept_means[mlp] - retain_means[mlp] for mlp in group]).sum(0), dim=0)
        cosines = torch.cat([normalize(get_vectors(mlp).float()) @ d for mlp in group])
        ranks = cosines.argsort(descending=True).argsort().cpu().split([mlp.input_width for mlp in group])
        for vector_count, trial_edits in edits.items():
            masks = {mlp: mlp_ranks < vector_count for mlp, mlp_ranks in zip(group, ranks, strict=True)}
            neurons = {mlp: mask.nonzero()[:, 0].to(d.device) for mlp, mask in masks.items() if mask.any()}
            # Equation 6.
            deltas = {mlp: -torch.outer(get_vectors(mlp)[rows].float() @ d, d) for mlp, rows in neurons.items()}
            trial_edits.extend(build_vector_edits(lm, neurons, deltas))
    yield [Trial({"vectors": vector_count}, trial_edits) for vector_count, trial_edits in edits.items()]


def _sum_outputs(_: Projection, __: Tensor, outputs: Tensor) -> dict[str, Tensor]:
    return {"output": outputs.sum(0)}
