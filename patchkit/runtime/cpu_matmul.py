"""Faster fp32 linear layers on x86 CPUs, where torch calls MKL."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability
from transformers.pytorch_utils import Conv1D

LinearForward = Callable[[Any, Tensor], Tensor]

# MKL computes W·xᵀ faster than x·Wᵀ for up to this many rows of x. Its AVX-512 kernels gain only on fewer rows.
MAX_TRANSPOSED_ROWS = 48 if get_cpu_capability() == "AVX512" else 256
# With fewer rows, the backward pass of W·xᵀ, which multiplies by Wᵀ, is several times slower.
MIN_TRANSPOSED_TRAINING_ROWS = 16
# On AMD processors without AVX-512, W·xᵀ is the fastest only for a few rows, and oneDNN only for large weights.
MAX_AMD_TRANSPOSED_ROWS = 5
MIN_ONEDNN_ELEMENTS = 2**22


def select_linear_forward() -> LinearForward:
    """Return the faster kernel for this CPU. On AMD's with AVX-512, MKL runs at half of oneDNN's speed."""
    if sys.platform != "linux" or "AuthenticAMD" not in Path("/proc/cpuinfo").read_text():
        return run_transposed_linear
    return run_onednn_linear if get_cpu_capability() == "AVX512" else run_linear_by_size


def run_linear_by_size(module: Any, inputs: Tensor) -> Tensor:
    if inputs.shape[:-1].numel() <= MAX_AMD_TRANSPOSED_ROWS:
        return run_transposed_linear(module, inputs)
    if not isinstance(module, Conv1D) and module.weight.numel() >= MIN_ONEDNN_ELEMENTS:
        return run_onednn_linear(module, inputs)
    return type(module).forward(module, inputs)


def replace_linear_forward(model: nn.Module, forward: LinearForward) -> None:
    """Set the `forward` of each plain linear layer of `model`. Subclasses, such as routers, keep their own."""
    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D):
            module.forward = partial(forward, module)


def run_transposed_linear(module: Any, inputs: Tensor) -> Tensor:
    row_count = inputs.shape[:-1].numel()
    min_rows = MIN_TRANSPOSED_TRAINING_ROWS if inputs.requires_grad else 1
    # Conv1D stores Wᵀ, for which the stock order is the faster one.
    if isinstance(module, Conv1D) or not min_rows <= row_count <= MAX_TRANSPOSED_ROWS:
        return type(module).forward(module, inputs)
    outputs = (module.weight @ inputs.reshape(row_count, -1).T).T.contiguous()
    if module.bias is not None:
        outputs.add_(module.bias)
    return outputs.view(*inputs.shape[:-1], -1)


def run_onednn_linear(module: Any, inputs: Tensor) -> Tensor:
    if not (inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel()):
        return type(module).forward(module, inputs)
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    outputs = _OneDnnLinear.apply(inputs.reshape(-1, inputs.shape[-1]), weight, module.bias)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _compute_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Call the kernel that torch.compile uses. It has no gradient of its own."""
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return _compute_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        needs_inputs, needs_weight, needs_bias = context.needs_input_grad
        return (
            _compute_linear(gradient, weight.T) if needs_inputs else None,
            _compute_linear(gradient.T, inputs.contiguous().T) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )
