"""Intercepting the matrix products of stacked experts, which have no module of their own to hook."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature, unwrap
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PRODUCTS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__}

# (stack, weight, inputs, outputs) -> outputs. `weight` is a view of `stack`, (outputs, inputs), or with a first axis
# of experts if all of them are multiplied at once.
ProductHook = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class InterceptedProducts(TorchFunctionMode):
    """Passes the result of each product with a view of one of `stacks` through `hook`."""

    def __init__(self, stacks: Collection[Tensor], hook: ProductHook) -> None:
        super().__init__()
        self._stacks = {id(stack): stack for stack in stacks}
        self._hook = hook

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        outputs = function(*args, **kwargs or {})
        is_linear = function is nn.functional.linear
        if not (is_linear or function in _PRODUCTS) or len(args) < 2:
            return outputs
        inputs, operand = args[:2]
        stack = self._stacks.get(id(operand if operand._base is None else operand._base))
        return outputs if stack is None else self._hook(stack, operand if is_linear else operand.mT, inputs, outputs)


@dataclass(frozen=True)
class Routing:
    """The arguments of transformers' experts interface. hidden_states: (tokens, width). The others: (tokens, k)."""

    hidden_states: Tensor
    expert_indices: Tensor
    weights: Tensor


def parse_routing(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Routing | None:
    """Return the routing of a call to `module`, or None if the call does not follow the experts interface."""
    if kwargs:
        args = signature(type(module).forward).bind(module, *args, **kwargs).args[1:]
    if len(args) != 3 or not all(isinstance(argument, Tensor) for argument in args):
        return None
    hidden_states, expert_indices, weights = args
    if expert_indices.is_floating_point() or expert_indices.ndim != 2 or expert_indices.shape != weights.shape:
        return None
    return Routing(hidden_states, expert_indices, weights)


def run_expert(module: nn.Module, expert: int, hidden_states: Tensor, weights: Tensor) -> Tensor:
    """Return one expert's weighted outputs. hidden_states: (tokens, width) and weights: (tokens, 1).

    The class's own loop over experts runs, since the fused implementations expose no product for one expert.
    """
    expert_indices = torch.full(weights.shape, expert, dtype=torch.long, device=weights.device)
    outputs = unwrap(type(module).forward)(module, hidden_states, expert_indices, weights)
    return outputs.reshape(len(hidden_states), -1)


@contextmanager
def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replace `module.forward(...)` with `wrapper(forward, ...)` inside the block."""
    instance_forward = vars(module).get("forward")
    module.forward = partial(wrapper, module.forward)
    try:
        yield
    finally:
        if instance_forward is None:
            del module.forward
        else:
            module.forward = instance_forward
