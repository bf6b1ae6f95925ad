"""Natural-gradient steps on the edited weights, with a step size that needs no tuning for a model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchkit.patch.edits import Edit, LowRank
from patchkit.runtime.layout import get_layout
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import Projection
from patchkit.runtime.snapshots import preserve_values
from patchkit.training.curvature import Curvature
from patchkit.training.residuals import ResidualLoss
from patchkit.training.trainer import Objective, TrainingSchedule, train_parameters

# Constraints that conflict have almost no slope, and cancelling them would take an unbounded step. So a step's cost
# under the curvature is at most this multiple of the first one's.
MAX_COST_RATIO = 32
# The limits of a default rank.
MIN_RANK = 32
MAX_RANK = 1024


def select_rank(projections: Iterable[Projection], requested_rank: int | None, default_rank: int) -> int:
    rank = requested_rank or min(MAX_RANK, max(MIN_RANK, default_rank))
    return min(rank, max(min(projection.weight.shape) for projection in projections))


def fit_low_rank_edits(
    lm: LanguageModel,
    curvatures: Mapping[Projection, Curvature],
    objective: Objective,
    loss: ResidualLoss,
    schedule: TrainingSchedule,
    *,
    rank: int,
    seed: int,
    progress_path: Path,
) -> tuple[Sequence[Edit], int]:
    """Train the projections of `curvatures`, and restore them. Return their changes, and the selected step.

    `objective` yields the terms of `loss`.
    """
    # The experts of a layer can share one parameter.
    parameters = list({projection.parameter_name: projection.parameter for projection in curvatures}.values())
    originals = {projection: projection.weight.clone() for projection in curvatures}
    create_optimizer = partial(NaturalGradient, curvatures=curvatures, originals=originals, rank=rank, loss=loss)
    edits: list[LowRank] = []
    with preserve_values(parameters):
        step = train_parameters(
            parameters,
            objective,
            replace(schedule, warmup_steps=1, max_gradient_norm=math.inf),
            seed=seed,
            progress_path=progress_path,
            create_optimizer=create_optimizer,
        )
        for projection, curvature in curvatures.items():
            delta = projection.weight.float() - originals[projection]
            if delta.any():
                b, a = curvature.factorize_delta(delta, rank)
                edits.append(projection.build_low_rank_edit(a, b))
    return get_layout(lm).convert_edits(edits), step


class NaturalGradient(torch.optim.Optimizer):
    """`master_weights` are fp32 copies of the parameters of `curvatures`, and `originals` the unedited matrices.

    For the gradient ∇ of r · x and the direction D = G⁻¹ ∇ A⁻¹, a step of (r · r) / ⟨∇, D⟩ cancels r, to first order
    and along r. The accumulated change of each matrix is kept in whitened form, where truncating it to `rank` is
    cheap. There is no momentum: it overshoots one-sided constraints, which never pull back, and damages other records.
    """

    def __init__(
        self,
        master_weights: Iterable[Tensor],
        weight_decay: float,
        *,
        curvatures: Mapping[Projection, Curvature],
        originals: Mapping[Projection, Tensor],
        rank: int,
        loss: ResidualLoss,
    ) -> None:
        super().__init__(master_weights, {"lr": 0.0})
        self._curvatures = curvatures
        self._originals = originals
        self._rank = rank
        self._loss = loss

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        names = dict.fromkeys(projection.parameter_name for projection in self._curvatures)
        master_weights = dict(zip(names, group["params"], strict=True))
        gradients = {}
        for projection, curvature in self._curvatures.items():
            gradient = master_weights[projection.parameter_name].grad
            # An expert that received no token has no gradient.
            if gradient is not None:
                gradients[projection] = _select_matrix(projection, gradient)
                gradients[projection].copy_(curvature.whiten_gradient(gradients[projection]))
        device = group["params"][0].device
        slope = float(sum(gradient.square().sum().to(device) for gradient in gradients.values()))
        if slope <= 0:
            return
        step_size = self._loss.squared_residual / slope
        cost = step_size**2 * slope
        first_cost = self.state[group["params"][0]].setdefault("first_cost", torch.tensor(cost))
        step_size *= min(1, math.sqrt(MAX_COST_RATIO * float(first_cost) / cost))
        for projection, gradient in gradients.items():
            master_weight = master_weights[projection.parameter_name]
            state = self.state[master_weight]
            if "whitened_edit" not in state:
                state["whitened_edit"] = torch.zeros_like(master_weight)
            whitened = _select_matrix(projection, state["whitened_edit"]).sub_(gradient, alpha=group["lr"] * step_size)
            delta = self._curvatures[projection].truncate_edit(whitened, self._rank)
            _select_matrix(projection, master_weight).copy_(self._originals[projection] + delta)


def _select_matrix(projection: Projection, tensor: Tensor) -> Tensor:
    """Return the view of `tensor`, which has the shape of the parameter of `projection`, that matches its weight."""
    return replace(projection, parameter=tensor).weight
