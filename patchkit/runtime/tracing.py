"""Recording the data flow between a model's matrix products in one short forward pass.

The output of each product is replaced by an autograd leaf. The graph behind any tensor then ends at the products that
it directly depends on.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from patchkit.runtime.experts import InterceptedProducts, parse_routing, run_expert, wrap_forward

TRACE_TOKEN_COUNT = 8
# The first index in a module's path is its layer. A bare element of a module list belongs to no layer.
_LAYER_INDEX = re.compile(r"(?:^|\.)(\d+)\.")


@dataclass(frozen=True, eq=False)
class Product:
    """The first product with `parameter`. `weight` is the view of it that was used, (..., outputs, inputs)."""

    parameter: Tensor
    module: nn.Module
    layer: int
    is_stacked: bool
    weight: Tensor
    inputs: Tensor
    outputs: Tensor


@dataclass
class Trace:
    """`norm_inputs` is in call order. `routing_weights` has the weights that the routers gave to the experts."""

    products: list[Product] = field(default_factory=list)
    norm_inputs: list[tuple[nn.Module, Tensor]] = field(default_factory=list)
    routing_weights: list[Tensor] = field(default_factory=list)
    logits: Tensor = field(init=False)
    _products_by_leaf: dict[int, Product] = field(default_factory=dict)

    def find_sources(self, tensor: Tensor) -> Iterator[Product | None]:
        """Yield the products that `tensor` depends on with no other product in between, and None for an embedding."""
        pending = [tensor.grad_fn] if tensor.grad_fn else []
        visited = set(pending)
        while pending:
            node: Any = pending.pop()
            if hasattr(node, "variable"):
                yield self._products_by_leaf.get(id(node.variable))
            parents = [parent for parent, _ in node.next_functions if parent is not None]
            pending += [parent for parent in dict.fromkeys(parents) if parent not in visited]
            visited.update(parents)

    def add_product(
        self, module: nn.Module, layer: int, parameter: Tensor, weight: Tensor, inputs: Tensor, outputs: Tensor
    ) -> Tensor:
        leaf = outputs.detach().requires_grad_()
        product = Product(parameter, module, layer, not isinstance(module, nn.Linear | Conv1D), weight, inputs, leaf)
        self._products_by_leaf[id(leaf)] = product
        self.products.append(product)
        # The model may write to its tensor in place, which autograd forbids for a leaf.
        return leaf.clone()


@contextmanager
def trace_model(model: nn.Module, input_ids: Tensor) -> Iterator[Trace]:
    """Run `model` on text alone, so that a vision or audio tower has no products. Use the trace inside the block.

    The hooks stay registered, because a backward pass through a checkpointed layer repeats its forward pass.
    """
    trace = Trace()
    with ExitStack() as hooks, torch.inference_mode(False), torch.enable_grad():
        for path, module in model.named_modules():
            match = _LAYER_INDEX.search(path)
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(_mark_embedding))
            elif match is None:
                continue
            elif isinstance(module, nn.Linear | Conv1D):
                hooks.enter_context(module.register_forward_hook(partial(_trace_linear, trace, int(match[1]))))
            elif "Norm" in type(module).__name__:
                hooks.enter_context(module.register_forward_pre_hook(partial(_trace_norm, trace)))
            elif stacks := _list_stacks(module):
                hooks.enter_context(wrap_forward(module, partial(_trace_experts, trace, int(match[1]), module, stacks)))
        trace.logits = model(input_ids=input_ids.clone(), use_cache=False).logits
        yield trace


def _list_stacks(module: nn.Module) -> list[Tensor]:
    """Return the parameters of `module` that may be stacks of expert weights."""
    if isinstance(module, nn.Conv1d | nn.Conv2d):
        return []
    if type(module).__name__.endswith("Experts"):
        owners = [owner for owner in module.modules() if not isinstance(owner, nn.Linear | Conv1D)]
        return [parameter for owner in owners for parameter in owner.parameters(recurse=False) if parameter.ndim > 1]
    return [parameter for parameter in module.parameters(recurse=False) if parameter.ndim == 3]


def _mark_embedding(_: nn.Module, __: Any, outputs: Any) -> Any:
    return outputs.detach().requires_grad_().clone() if isinstance(outputs, Tensor) else outputs


def _trace_norm(trace: Trace, module: nn.Module, args: tuple[Any, ...]) -> None:
    if args and isinstance(args[0], Tensor):
        trace.norm_inputs.append((module, args[0].clone()))


def _trace_linear(trace: Trace, layer: int, module: Any, args: tuple[Tensor, ...], outputs: Any) -> Any:
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    # A subclass may compute something else: a router returns a tuple, and a grouped layer has other widths.
    if not (args and isinstance(outputs, Tensor) and (outputs.shape[-1], args[0].shape[-1]) == weight.shape):
        return outputs
    return trace.add_product(module, layer, module.weight, weight, args[0].clone(), outputs)


def _trace_experts(
    trace: Trace,
    layer: int,
    module: nn.Module,
    stacks: list[Tensor],
    forward: Callable[..., Tensor],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    routing = parse_routing(module, args, kwargs)
    with InterceptedProducts(stacks, partial(trace.add_product, module, layer)):
        if routing is None:
            return forward(*args, **kwargs)
        # All experts have one layout, so the first one stands for the rest.
        trace.routing_weights.append(routing.weights)
        outputs = run_expert(module, 0, routing.hidden_states.flatten(0, -2), routing.weights.detach()[:, :1])
    return outputs.view(*routing.hidden_states.shape[:-1], -1)
