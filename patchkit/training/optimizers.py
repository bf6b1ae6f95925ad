"""An optimizer for low-rank factors that equalizes the singular values of each update, as Muon does.

Adam follows a gradient's leading singular directions, which all tokens share. Unlearning individual tokens requires
the trailing directions too.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from patchkit.runtime.devices import convert_to_float64

MOMENTUM = 0.5
# The weight and the update rate of the moving average of MMᵀ. It makes the step size decrease with the gradient.
HISTORY_WEIGHT = 0.5
HISTORY_UPDATE_RATE = 0.05
# Eigenvalues below this fraction of the largest one are not amplified to its level.
EIGENVALUE_FLOOR = 1e-4


class OrthogonalOptimizer(torch.optim.Optimizer):
    """The step is (MMᵀ + history)^(-1/2) M for the momentum M. Its root mean square is at most the learning rate."""

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        batches = defaultdict(list)
        for parameter in group["params"]:
            batches[parameter.device, min(parameter.shape)].append(parameter)
        for parameters in batches.values():
            roots = _compute_inverse_roots(torch.stack([self._update_state(parameter) for parameter in parameters]))
            for parameter, root in zip(parameters, roots, strict=True):
                weight = _orient_by_rank(parameter)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.addmm_(root, self.state[parameter]["momentum"], alpha=-group["lr"] * weight.shape[1] ** 0.5)

    def _update_state(self, parameter: Any) -> Tensor:
        """Add the gradient to the momentum M and the history, and return MMᵀ + history, (rank, rank)."""
        gradient = _orient_by_rank(parameter.grad)
        state = self.state[parameter]
        if not state:
            state["momentum"] = gradient.new_zeros(gradient.shape)
            state["gram"] = gradient.new_zeros(len(gradient), len(gradient))
        momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM)
        gram = momentum @ momentum.T
        preconditioner = gram + HISTORY_WEIGHT * state["gram"]
        state["gram"].lerp_(gram, HISTORY_UPDATE_RATE)
        return preconditioner


def _orient_by_rank(factor: Tensor) -> Tensor:
    """Return a view whose first axis is the shorter one."""
    return factor if factor.shape[0] <= factor.shape[1] else factor.T


def _compute_inverse_roots(matrices: Tensor) -> Tensor:
    """Return (G + EIGENVALUE_FLOOR·λ_max)^(-1/2) for each positive semidefinite G in a stack."""
    eigenvalues, eigenvectors = torch.linalg.eigh(convert_to_float64(matrices))
    scales = (eigenvalues + EIGENVALUE_FLOOR * eigenvalues[:, -1:] + 1e-30).rsqrt()
    return (eigenvectors * scales[:, None] @ eigenvectors.mT).to(matrices)
