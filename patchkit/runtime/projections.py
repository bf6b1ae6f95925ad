"""A projection: one matrix of a loaded model that multiplies a layer's activations."""

from dataclasses import dataclass, field
from enum import Enum

import numpy as np
import torch
from torch import Tensor, nn

from patchkit.patch.edits import AddRows, LowRank


class ProjectionRole(Enum):
    MLP_INPUT = "mlp_input"
    MLP_OUTPUT = "mlp_output"
    OTHER = "other"


@dataclass(frozen=True, eq=False)
class Projection:
    """A linear layer's weight, or one expert's slice of a stack of weights.

    `parameter_name` is a key of `model.named_parameters()`, and `module` is the module whose forward pass multiplies by
    it. `is_transposed` means that the matrix is held as (inputs, outputs). `expert` is None for a linear layer, which
    includes a shared expert. `post_norm` is the normalization layer between an MLP output and the residual stream.
    """

    parameter_name: str
    parameter: Tensor = field(repr=False)
    module: nn.Module = field(repr=False)
    layer: int
    role: ProjectionRole
    is_transposed: bool
    expert: int | None = None
    expert_count: int = 1
    post_norm: nn.Module | None = field(default=None, repr=False)

    @property
    def short_name(self) -> str:
        """The name that `settings.modules` uses, such as "down_proj"."""
        return self.parameter_name.removesuffix(".weight").rpartition(".")[2]

    @property
    def weight(self) -> Tensor:
        """A detached view of the matrix, (output_width, input_width)."""
        matrix = self.parameter.detach()
        if self.expert is not None:
            matrix = get_expert_matrices(matrix, self.expert_count)[self.expert]
        return matrix.T if self.is_transposed else matrix

    @property
    def input_width(self) -> int:
        return self.weight.shape[1]

    @property
    def output_width(self) -> int:
        return self.weight.shape[0]

    @torch.no_grad()
    def compute_post_norm_gain(self) -> Tensor:
        """Return the factor by which `post_norm` multiplies each output, in fp32, or ones if there is no such norm."""
        signs = torch.ones(self.output_width, device=self.parameter.device)
        if self.post_norm is None:
            return signs
        # Norms store either the gain or the gain minus one, so it is measured. The probes normalize to ±1, their
        # magnitude makes the norm's epsilon negligible, and their difference cancels a bias.
        signs[1::2] = -1
        probes = 128 * torch.stack([signs, -signs])[None].to(self.parameter.dtype)
        positive, negative = self.post_norm(probes)[0].float()
        return signs * (positive - negative) / 2

    def build_row_edit(self, input_indices: Tensor, deltas: Tensor) -> AddRows:
        """Return the edit that adds `deltas[i]`, (output_width,), to the weights of input `input_indices[i]`.

        It names the loaded parameter. `Layout.convert_edits` converts it to edits of the checkpoint's tensors.
        """
        indices, order = input_indices.cpu().sort()
        values = _convert_to_array(deltas)[order.numpy()]
        axis = 0 if self.is_transposed else 1
        if self.expert is None or self.parameter.ndim == 3:
            return AddRows(self.parameter_name, axis, indices.numpy(), values, self.expert)
        if self.is_transposed:
            return AddRows(self.parameter_name, axis, indices.numpy() + self.expert * self.input_width, values)
        return AddRows(self.parameter_name, axis, indices.numpy(), self._pad_to_stack(values.T).T.copy())

    def build_low_rank_edit(self, a: Tensor, b: Tensor) -> LowRank:
        """Return the edit that adds `b @ a` to `weight`. a: (rank, input_width) and b: (output_width, rank).

        It names the loaded parameter. `Layout.convert_edits` converts it to edits of the checkpoint's tensors.
        """
        a_array = _convert_to_array(a)
        b_array = _convert_to_array(b)
        if self.expert is None or self.parameter.ndim == 3:
            return LowRank(self.parameter_name, a_array, b_array, self.is_transposed, expert=self.expert)
        if self.is_transposed:
            return LowRank(self.parameter_name, self._pad_to_stack(a_array.T).T.copy(), b_array, True)
        return LowRank(self.parameter_name, a_array, self._pad_to_stack(b_array))

    def _pad_to_stack(self, rows: np.ndarray) -> np.ndarray:
        """Pad this expert's `rows` with zeros for the other experts of a 2-D stack."""
        assert self.expert is not None
        return np.pad(rows, ((self.expert * len(rows), (self.expert_count - 1 - self.expert) * len(rows)), (0, 0)))


def get_expert_matrices(stack: Tensor, expert_count: int) -> Tensor:
    """Return a 3-D view of `stack`. A 2-D stack has the experts' rows one after another."""
    return stack if stack.ndim == 3 else stack.unflatten(0, (expert_count, -1))


def _convert_to_array(values: Tensor) -> np.ndarray:
    return values.detach().to("cpu", torch.float32, copy=True).contiguous().numpy()
