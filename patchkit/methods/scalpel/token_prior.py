"""A random prior over tokens, which is independent of the correct answer.

Training shrinks the gaps towards zero and leaves most of them slightly positive, so accuracy can stay near 1 with gaps
of 0.1 nats. With the prior as its target, a gap has the sign of the prior, and a small residual changes few choices.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from patchkit.evaluation.metrics.preference import Choice
from patchkit.runtime.loading import LanguageModel


@torch.no_grad()
def build_token_prior(lm: LanguageModel, choices: Sequence[Choice], gap_rms: float, seed: int) -> Tensor:
    """Return a logit for each token. The gaps that they give `choices` have a mean of 0 and an RMS of `gap_rms`.

    The logits are E u for the output embeddings E, so an adapter produces them by writing the single direction u.
    """
    embeddings = lm.model.get_output_embeddings().weight
    prior = torch.zeros(len(embeddings), device=lm.device)
    if not (choices and gap_rms):
        return prior
    option_sums = [[embeddings[list(option.targets)].float().sum(0) for option in choice.options] for choice in choices]
    differences = torch.stack([sums[0] - wrong_sum for sums in option_sums for wrong_sum in sums[1:]])
    direction = torch.randn(embeddings.shape[1], generator=torch.Generator().manual_seed(seed)).to(differences)
    mean_direction = torch.nn.functional.normalize(differences.mean(0), dim=0)
    direction -= (direction @ mean_direction) * mean_direction
    rms = (differences @ direction).square().mean().sqrt()
    # If every pair has the same two options in the same order, any prior would favor one side.
    if rms <= 1e-4 * differences.norm(dim=1).mean():
        return prior
    return (embeddings @ (direction * gap_rms / rms).to(embeddings)).to(prior)
