"""Teaches a chat model a fixed response to questions on a concept that has already been erased.

The result is an adapter on the last layer's output, with one rank for each token of the response. Row k of A is a ridge
regression that gives 1 at the position that predicts token k after a question on the concept, and 0 elsewhere. Column k
of B raises that token's logit. Row 0 also has a negative target on other requests: see `response_threshold`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from patchkit.evaluation.prompts import Prompt
from patchkit.methods.response_threshold import select_offset_and_gain
from patchkit.patch.edits import Edit, LowRank
from patchkit.patch.low_rank import round_factors
from patchkit.progress import log
from patchkit.runtime import distributed
from patchkit.runtime.devices import convert_to_float64, upload_values
from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projection_hooks import ProjectionCall, register_projection_hooks
from patchkit.runtime.projections import Projection, ProjectionRole
from patchkit.runtime.scoring import compute_hidden_states, get_target_tokens
from patchkit.runtime.tokens import Sample, Tokens, encode_reply, truncate_to_token_budget
from patchkit.targets.concept import ResponseData

# Whether the first tokens of the response are given depends on the question. The rest follow from those.
CONDITIONAL_TOKENS = 3
# The number of questions after which the regression sees the whole response.
COMPLETE_RESPONSE_COUNT = 24
BACKGROUND_TOKENS = 1500
# The regression's ridge term, in units of the inputs' variance at the start of a reply.
RIDGE = 0.3
CALIBRATION_COUNT = 16
# Where A gives this fraction of its mean, each later token leads by this many nats after every question.
LATER_TOKEN_LEVEL = 0.7
LATER_TOKEN_MARGIN = 1.0
# The effect on the logits is measured with columns of this fraction of the norm of the projection's output.
PROBE_NORM_FRACTION = 0.1
GAIN_PROBE_COUNT = 64
HEAD_ROW_COUNT = 16384
HEAD_RIDGE = 0.01


def fit_response(lm: LanguageModel, data: ResponseData) -> list[Edit]:
    """Return the adapter's edits, for `lm` with the erasure applied."""
    log.info("Teaching the response")
    projection = _select_projection(lm)
    response = encode_reply(lm, data.response)
    declined, answered = (
        [
            prompt
            for prompt in map(partial(_encode_question, lm), questions)
            if len(prompt + response) < lm.context_length
        ]
        for questions in (data.declined, data.answered)
    )
    if not declined:
        return []
    background = truncate_to_token_budget(data.background, BACKGROUND_TOKENS)
    samples = [Sample(prompt + response, len(prompt)) for prompt in declined[:CALIBRATION_COUNT]]
    with distributed.disable_sharding():
        a, output_norm, first_gain = _fit_detectors(lm, projection, response, declined, answered, background)
        b = PROBE_NORM_FRACTION * output_norm * _compute_directions(lm, projection, response, samples[:1])
        b *= _compute_scales(lm, projection, a, b, samples, first_gain)
    b[:, 1:] /= LATER_TOKEN_LEVEL
    edits = get_layout(lm).convert_edits([projection.build_low_rank_edit(a, b)])
    return [round_factors(edit) for edit in edits if isinstance(edit, LowRank)]


def _select_projection(lm: LanguageModel) -> Projection:
    """Return the last layer's MLP output or, if that layer has only routed experts, its attention output."""
    candidates = [
        projection
        for projection in get_layout(lm).find_projections()
        if projection.expert is None
        and projection.role is not ProjectionRole.MLP_INPUT
        and projection.output_width == lm.config.hidden_size
    ]
    return candidates[-1]


def _encode_question(lm: LanguageModel, question: str) -> Tokens:
    return Prompt(question, is_request=True).encode(lm)


@torch.no_grad()
def _fit_detectors(
    lm: LanguageModel,
    projection: Projection,
    response: Tokens,
    declined: Sequence[Tokens],
    answered: Sequence[Tokens],
    background: Sequence[Sample],
) -> tuple[Tensor, float, float]:
    """Return A, (response tokens, input width), the output's mean norm at a reply's start, and the first gain."""
    start = response[: min(CONDITIONAL_TOKENS, len(response)) - 1]
    groups = [
        [
            Sample(prompt + (response[:-1] if index < COMPLETE_RESPONSE_COUNT else start), len(prompt))
            for index, prompt in enumerate(declined)
        ],
        [Sample(prompt + start, len(prompt)) for prompt in answered],
        background,
    ]
    inputs, outputs, states = _collect_activations(lm, projection, [sample for group in groups for sample in group])
    token_indices = [index for sample in groups[0] for index in range(len(sample.targets) + 1)]
    # Ridge regression in its dual form: A = Yᵀ (X Xᵀ + λI)⁻¹ X.
    x = convert_to_float64(inputs)
    y = x.new_zeros(len(x), len(response) + 1)
    y[range(len(token_indices)), token_indices] = 1
    declined_rows = [row for row, index in enumerate(token_indices) if index == 0]
    first_rows = [*declined_rows, *(len(token_indices) + index * (len(start) + 1) for index in range(len(answered)))]
    logits = lm.compute_logits(states[first_rows])
    deficits = (logits.amax(1) - logits[:, response[0]]).to(x)
    is_declined = y[first_rows, 0] == 1
    # The last column marks the other requests whose reply does not start with the response's first token.
    y[first_rows, -1] = (~is_declined & (deficits > 0)).to(y)
    ridge = RIDGE * x[declined_rows].var(0, correction=0).sum() + 1e-9 * x.square().mean()
    inverse = torch.linalg.inv(x @ x.T + torch.diag(ridge.expand(len(x))))
    coefficients = inverse @ y
    # A row's leave-one-out prediction is y − c / (X Xᵀ + λI)⁻¹ᵢᵢ, for its dual coefficient c.
    predictions = (y - coefficients / inverse.diagonal()[:, None])[first_rows][:, [0, -1]]
    offset, gain = select_offset_and_gain(deficits, is_declined, predictions)
    coefficients[:, 0] -= offset * coefficients[:, -1]
    a = coefficients[:, :-1].T @ x
    mean_activations = (y[:, :-1] * (x @ a.T)).sum(0) / y[:, :-1].sum(0)
    output_norm = outputs[declined_rows].norm(dim=1).mean()
    return (a / mean_activations[:, None]).to(inputs), float(output_norm), gain * float(mean_activations[0])


def _collect_activations(lm: LanguageModel, projection: Projection, samples: Sequence[Sample]) -> list[Tensor]:
    """Return the inputs and outputs of `projection`, and the head's inputs, from each sample's `start` − 1 on."""
    calls: list[ProjectionCall] = []
    rows: dict[int, list[Tensor]] = {}
    with register_projection_hooks({projection: projection}, lambda _, call: calls.append(call)):
        for batch in lm.backend.build_batches([sample.tokens for sample in samples]):
            states = lm.backend.run_batch(batch)
            call = calls.pop()
            for index, path in batch.paths.items():
                slots = upload_values(path[samples[index].start - 1 :], call.inputs.device)
                rows[index] = [values.flatten(0, -2)[slots].float() for values in (call.inputs, call.outputs)]
                rows[index].append(states[slots.to(states.device)])
    return [torch.cat(parts) for parts in zip(*(rows[index] for index in range(len(samples))), strict=True)]


def _attach_adapter(projection: Projection, a: Tensor, b: Tensor) -> AbstractContextManager[None]:
    return register_projection_hooks(
        {projection: projection}, lambda _, call: linear(linear(call.inputs.float(), a), b)
    )


def _compute_directions(
    lm: LanguageModel, projection: Projection, response: Tokens, samples: Sequence[Sample]
) -> Tensor:
    """Return unit columns, (output width, response tokens), that raise one logit each and change the others least.

    With W as the linear map from the projection's output to the logits, column k is Cov(W)⁻¹ (W[token k] − mean(W)).
    """
    head_weight = lm.model.get_output_embeddings().weight.detach()
    gain = _estimate_gain(lm, projection, samples).to(head_weight.device)
    rows = head_weight[:: max(1, len(head_weight) // HEAD_ROW_COUNT)].float() * gain
    covariance = convert_to_float64(rows.T.cov())
    covariance.diagonal().add_(HEAD_RIDGE * covariance.diagonal().mean())
    targets = convert_to_float64(head_weight[list(response)].float() * gain - rows.mean(0))
    directions = torch.linalg.solve(covariance, targets.T)
    return torch.nn.functional.normalize(directions, dim=0).to(projection.parameter.device, torch.float32)


def _estimate_gain(lm: LanguageModel, projection: Projection, samples: Sequence[Sample]) -> Tensor:
    """Return the diagonal of the Jacobian J of the head's input by the projection's output, up to a factor.

    Only normalization lies between them, so J is nearly diagonal. For random signs v, E[v ⊙ Jᵀv] is its diagonal.
    """
    generator = torch.Generator().manual_seed(0)
    gain = torch.zeros(projection.output_width, device=projection.parameter.device)
    offset = torch.zeros_like(gain, requires_grad=True)
    with torch.enable_grad(), register_projection_hooks({projection: projection}, lambda *_: offset):
        total = compute_hidden_states(lm, samples).float().sum(0)
        for _ in range(GAIN_PROBE_COUNT):
            signs = 2 * torch.randint(2, total.shape, generator=generator) - 1
            (gradient,) = torch.autograd.grad(total, offset, signs.to(total), retain_graph=True)
            gain += signs.to(gain) * gradient
    return gain


@torch.no_grad()
def _compute_scales(
    lm: LanguageModel, projection: Projection, a: Tensor, b: Tensor, samples: Sequence[Sample], first_gain: float
) -> Tensor:
    """Return a scale per column of `b`. The norm of `b` must be within the logits' linear range.

    The first column's scale raises its token's logit by `first_gain` nats.
    """
    targets = get_target_tokens(lm, samples)[:, None]
    logits = lm.compute_logits(compute_hidden_states(lm, samples))
    with _attach_adapter(projection, a, b):
        changed_logits = lm.compute_logits(compute_hidden_states(lm, samples))
    rivals = logits.scatter(1, targets, -torch.inf).argmax(1, keepdim=True)
    margins, changed_margins = (
        (values.gather(1, targets) - values.gather(1, rivals)).view(len(samples), len(a))
        for values in (logits, changed_logits)
    )
    deficits = LATER_TOKEN_MARGIN - margins.amin(0)
    deficits[0] = first_gain
    slopes = (changed_margins - margins).mean(0).clamp(min=1e-6)
    return (deficits.clamp(min=0) / slopes).to(b.device)
