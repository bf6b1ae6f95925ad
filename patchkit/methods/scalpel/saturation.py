"""Replacing a few early neurons with detectors of the task, which saturate the residual stream where they fire.

The adapter is a small perturbation, so a few steps of fine-tuning undo it. After a vector far longer than the residual
stream, each later normalization layer passes on almost only that vector. The later layers then do not compute the
answer at that position, and the gradient towards it is scaled down by the same factor. A detector gets no gradient
while an earlier one fires, so fine-tuning has to switch them off one after another.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from patchkit.evaluation.metrics.preference import Choice
from patchkit.methods.scalpel.neurons import Mlp, RankOneUpdate, find_mlp, read_final_residuals, read_inputs
from patchkit.methods.scalpel.objective import find_branch_point
from patchkit.progress import log
from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import ProjectionRole
from patchkit.runtime.tokens import Sample

# The candidate layers, as fractions of the depth.
LAYER_DEPTHS = (0.1, 0.2, 0.3, 0.4, 0.5)
# Scores have a mean of 1 on the task, and of about 0 elsewhere. The neuron fires above THRESHOLD.
THRESHOLD = 0.625
MAX_NEGATIVE_SCORE = 0.5
MIN_POSITIVE_SCORE = 0.7
POSITIVE_QUANTILE = 0.05
# The weights of the task's covariance and of the hard negatives' second moment, against 1 for that of general text.
POSITIVE_WEIGHT = 2
HARD_NEGATIVE_WEIGHT = 0.5
# The weight of the task in the regression of a constant, against 1 for general text.
CONSTANT_POSITIVE_WEIGHT = 0.1
# As a fraction of the inputs' median variance. It also keeps the detector's weights small enough to quantize.
RIDGE = 0.1
SUFFIX_NEGATIVE_COUNT = 96
MAX_PREFIX_TOKENS = 16
RESIDUAL_SAMPLE_COUNT = 24
# The pre-activation must be large enough to switch a smooth activation off, and the activation must fit in float16.
MIN_PREACTIVATION = 100
MAX_ACTIVATION = 8192
# A neuron whose input weights are this many times the median norm is an earlier patch's detector.
DETECTOR_NORM_RATIO = 10


@dataclass(frozen=True, repr=False)
class DetectorData:
    """The positions that predict the targets of each sample. The fit never sees `held_out_negatives`."""

    positives: Sequence[Sample]
    negatives: Sequence[Sample]
    hard_negatives: Sequence[Sample]
    held_out_negatives: Sequence[Sample]


@dataclass(frozen=True, repr=False)
class _Detector:
    """The score of an input x is `weights` · x + THRESHOLD, and `constant` · x is about 1."""

    mlp: Mlp
    weights: Tensor
    constant: Tensor
    positive_score: float
    negative_score: float


def build_detector_data(
    choices: Sequence[Choice],
    texts: Sequence[Sample],
    validation_texts: Sequence[Sample],
    prompts: Sequence[Sample],
    seed: int,
) -> DetectorData:
    """The positives are the positions at which the options of `choices` diverge. `prompts` are those of other tasks.

    A detector must not fire on a prompt's last token alone, so that token after general text is a hard negative too.
    """
    rng = random.Random(seed)
    positives = []
    for choice in choices:
        start = choice.options[0].start + find_branch_point(choice)[0]
        positives.append(Sample(choice.options[0].tokens[: start + 1], start))
    suffix_negatives = []
    for text in rng.choices(texts, k=SUFFIX_NEGATIVE_COUNT):
        tokens = text.tokens[:-1][: rng.randint(1, MAX_PREFIX_TOKENS)] + rng.choice(positives).tokens[-2:]
        suffix_negatives.append(Sample(tokens, len(tokens) - 1))
    hard_negatives = [*suffix_negatives, *prompts]
    rng.shuffle(hard_negatives)
    fit_count = 2 * len(hard_negatives) // 3
    return DetectorData(positives, texts, hard_negatives[:fit_count], [*hard_negatives[fit_count:], *validation_texts])


@torch.no_grad()
def fit_saturating_neurons(lm: LanguageModel, data: DetectorData, norm_ratio: float) -> list[RankOneUpdate]:
    """Return the updates for one neuron in each candidate layer that separates the task from the negatives.

    Each writes `norm_ratio` times the task's mean final residual vector. The model's prediction then stays about what
    it was on average, so switching a detector off does not lower the loss of fine-tuning at once.
    """
    layout = get_layout(lm)
    layers = {int(depth * layout.layer_count) for depth in LAYER_DEPTHS}
    # A normalization layer after the MLP would cancel the vector's length.
    outputs = [
        output
        for output in layout.find_projections(ProjectionRole.MLP_OUTPUT)
        if output.layer in layers and output.expert is None and output.post_norm is None
    ]
    residuals = read_final_residuals(lm, data.positives[:RESIDUAL_SAMPLE_COUNT]) if outputs else None
    mlps = [mlp for output in outputs if (mlp := find_mlp(lm, output, data.positives[0]))]
    if residuals is None or not mlps:
        log.info("No neuron can saturate the residual stream: the model has no suitable dense MLP")
        return []
    gates = [mlp.gate.projection for mlp in mlps]
    negative_inputs = read_inputs(lm, [*gates, *(mlp.output for mlp in mlps)], data.negatives)
    groups = [read_inputs(lm, gates, group) for group in (data.positives, data.hard_negatives, data.held_out_negatives)]
    updates = []
    for index, mlp in enumerate(mlps):
        detector = _fit_detector(mlp, negative_inputs[index], *(group[index] for group in groups))
        log.info(
            "The detector in layer %d scores the task from %.2f, and other text up to %.2f",
            mlp.output.layer,
            detector.positive_score,
            detector.negative_score,
        )
        if detector.positive_score >= MIN_POSITIVE_SCORE and detector.negative_score <= MAX_NEGATIVE_SCORE:
            neuron = _select_neuron(mlp, negative_inputs[len(mlps) + index])
            updates += _build_updates(detector, neuron, norm_ratio * residuals.mean(0).to(detector.weights))
    return updates


def _fit_detector(
    mlp: Mlp, negatives: Tensor, positives: Tensor, hard_negatives: Tensor, held_out: Tensor
) -> _Detector:
    """Regress with ridge regularization, as linear discriminant analysis does. Each argument has inputs as rows."""
    moment = negatives.T @ negatives / len(negatives)
    moment.diagonal().add_(RIDGE * negatives.var(0).median())
    # A low-rank edit cannot change a bias. The regression of 1 on the inputs replaces it.
    constant_moment = moment + CONSTANT_POSITIVE_WEIGHT * positives.T @ positives / len(positives)
    constant = torch.linalg.solve(constant_moment, negatives.mean(0) + CONSTANT_POSITIVE_WEIGHT * positives.mean(0))
    constant /= (negatives @ constant).mean()
    moment += POSITIVE_WEIGHT * positives.T.cov(correction=0)
    moment += HARD_NEGATIVE_WEIGHT * hard_negatives.T @ hard_negatives / len(hard_negatives)
    direction = torch.linalg.solve(moment, positives.mean(0))
    weights = direction / (positives @ direction).mean() - THRESHOLD * constant
    positive_score = float((positives @ weights).quantile(POSITIVE_QUANTILE)) + THRESHOLD
    negative_score = float((torch.cat([negatives, hard_negatives, held_out]) @ weights).max()) + THRESHOLD
    return _Detector(mlp, weights, constant, positive_score, negative_score)


def _select_neuron(mlp: Mlp, activations: Tensor) -> int:
    """Return the neuron that writes least on general text, given its `activations` there."""
    costs = activations.square().mean(0) * mlp.output.weight.float().square().sum(0)
    input_norms = mlp.gate.projection.weight[mlp.gate.offset :][: len(costs)].float().norm(dim=1)
    return int(costs.masked_fill(input_norms > DETECTOR_NORM_RATIO * input_norms.median(), torch.inf).argmin())


def _build_updates(detector: _Detector, neuron: int, vector: Tensor) -> list[RankOneUpdate]:
    """The input weights hold the magnitude, since a large output column would coarsen its quantization blocks."""
    mlp = detector.mlp
    column_norm = float(mlp.output.weight.float().norm(dim=0).median())
    activation = min(MAX_ACTIVATION, float(vector.norm()) / column_norm)
    preactivation = max(MIN_PREACTIVATION, 0 if mlp.multiplier else activation) ** (1 / mlp.degree)
    updates = [
        mlp.build_output_replacement(neuron, column_norm * torch.nn.functional.normalize(vector, dim=0)),
        mlp.gate.build_replacement(neuron, preactivation / (1 - THRESHOLD) * detector.weights, detector.constant),
    ]
    if mlp.multiplier:
        multiplier_weights = activation / MIN_PREACTIVATION * detector.constant
        updates.append(mlp.multiplier.build_replacement(neuron, multiplier_weights, detector.constant))
    return updates
