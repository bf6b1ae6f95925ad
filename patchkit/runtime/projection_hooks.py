"""Observing the inputs and outputs of projections, and adding differentiable deltas to the outputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from patchkit.runtime.experts import InterceptedProducts, Routing, parse_routing, run_expert, wrap_forward
from patchkit.runtime.projections import Projection, get_expert_matrices

K = TypeVar("K")


@dataclass(frozen=True)
class ProjectionCall:
    """One product. `inputs` and `outputs` are (..., width), with one vector for each token that the projection reads.

    For a linear layer those are the tokens of the batch, padding included. For a routed expert, `token_indices` has
    each row's index in the flattened batch, and `routing_weights`, (rows, 1), scales what the expert writes.
    """

    inputs: Tensor
    outputs: Tensor
    token_indices: Tensor | None = None
    routing_weights: Tensor | None = None


_Hook = Callable[[ProjectionCall], Tensor | None]


@contextmanager
def register_projection_hooks(
    projections: Mapping[K, Projection], hook: Callable[[K, ProjectionCall], Tensor | None]
) -> Iterator[None]:
    """Call `hook(key, call)` after each product. A tensor that it returns is added to `call.outputs`.

    An expert to which no token is routed gets no call. Blocks may be nested, and the outer hook runs first.
    """
    expert_hooks: dict[nn.Module, dict[Projection, _Hook]] = defaultdict(dict)
    with ExitStack() as registrations:
        for key, projection in projections.items():
            if projection.expert is None:
                linear_hook = partial(_run_linear_hook, partial(hook, key))
                registrations.enter_context(projection.module.register_forward_hook(linear_hook))
            else:
                expert_hooks[projection.module][projection] = partial(hook, key)
        for module, hooks in expert_hooks.items():
            registrations.enter_context(_register_expert_hooks(module, hooks))
        yield


def _run_linear_hook(hook: _Hook, _: nn.Module, args: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    return _add_delta(outputs, hook(ProjectionCall(args[0], outputs)))


def _add_delta(outputs: Tensor, delta: Tensor | None) -> Tensor:
    return outputs if delta is None else (outputs + delta).to(outputs.dtype)


@contextmanager
def _register_expert_hooks(module: nn.Module, hooks: Mapping[Projection, _Hook]) -> Iterator[None]:
    """Nested registrations share one wrapper, because it bypasses the forward method that it wraps."""
    wrapper = vars(module).get("_hooked_experts")
    with ExitStack() as cleanup:
        if wrapper is None:
            wrapper = vars(module)["_hooked_experts"] = _HookedExperts(module)
            cleanup.callback(vars(module).pop, "_hooked_experts")
            cleanup.enter_context(wrap_forward(module, wrapper))
        for projection, hook in hooks.items():
            registered_hooks = wrapper.get_hooks(projection)
            registered_hooks.append(hook)
            cleanup.callback(registered_hooks.remove, hook)
        yield


class _HookedExperts:
    """The forward pass of a module of stacked experts, of which some have hooks."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._stacks: dict[int, Tensor] = {}
        self._expert_count = 0
        # By the id of the stack, and the expert's index.
        self._hooks: dict[tuple[int, int | None], list[_Hook]] = {}

    def get_hooks(self, projection: Projection) -> list[_Hook]:
        self._stacks[id(projection.parameter)] = projection.parameter
        self._expert_count = projection.expert_count
        return self._hooks.setdefault((id(projection.parameter), projection.expert), [])

    def __call__(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        routing = parse_routing(self._module, args, kwargs)
        if routing is not None:
            return self._run_routed(forward, routing)
        with InterceptedProducts(self._stacks.values(), self._handle_unrouted_product):
            return forward(*args, **kwargs)

    def _run_routed(self, forward: Callable[..., Tensor], routing: Routing) -> Tensor:
        """Run each hooked expert alone, and all others in the model's own implementation."""
        hooked_experts = {expert for (_, expert), hooks in self._hooks.items() if hooks}
        # One transfer to the host serves every expert.
        slots_by_expert: dict[int, list[int]] = defaultdict(list)
        for slot, expert in enumerate(routing.expert_indices.flatten().tolist()):
            if expert in hooked_experts:
                slots_by_expert[expert].append(slot)
        if not slots_by_expert:
            return forward(routing.hidden_states, routing.expert_indices, routing.weights)

        device = self._stacks[next(iter(self._stacks))].device
        hidden_states = routing.hidden_states.flatten(0, -2).to(device)
        weights = routing.weights.flatten().to(device)
        slots = torch.tensor([slot for expert_slots in slots_by_expert.values() for slot in expert_slots]).to(device)
        token_indices = slots // routing.weights.shape[1]
        row_counts = [len(expert_slots) for expert_slots in slots_by_expert.values()]
        groups = (column.split(row_counts) for column in (token_indices, weights[slots, None]))
        expert_outputs = []
        for expert, expert_tokens, expert_weights in zip(slots_by_expert, *groups, strict=True):
            hook = partial(self._handle_routed_product, expert, expert_tokens, expert_weights)
            with InterceptedProducts(self._stacks.values(), hook):
                expert_outputs.append(run_expert(self._module, expert, hidden_states[expert_tokens], expert_weights))

        # A sum over each token's slots is deterministic, which index_add is not on CUDA.
        rows = torch.cat(expert_outputs)
        by_slot = rows.new_zeros(len(weights), rows.shape[1]).index_copy(0, slots, rows)
        outputs = by_slot.view(*routing.hidden_states.shape[:-1], -1, rows.shape[1]).sum(-2)
        if len(slots) < len(weights):
            other_weights = weights.index_fill(0, slots, 0).view_as(routing.weights)
            outputs = outputs + forward(routing.hidden_states, routing.expert_indices, other_weights).view_as(outputs)
        return outputs

    def _handle_routed_product(
        self,
        expert: int,
        token_indices: Tensor,
        routing_weights: Tensor,
        stack: Tensor,
        _: Tensor,
        inputs: Tensor,
        outputs: Tensor,
    ) -> Tensor:
        hooks = self._hooks.get((id(stack), expert), ())
        return _run_hooks(hooks, ProjectionCall(inputs, outputs, token_indices, routing_weights))

    def _handle_unrouted_product(self, stack: Tensor, weight: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Handle a module that receives no routing, because its caller has already arranged the tokens by expert."""
        if weight.ndim == 2:
            expert_stride = get_expert_matrices(stack, self._expert_count).stride(0)
            expert = (weight.storage_offset() - stack.storage_offset()) // expert_stride
            hooks = self._hooks.get((id(stack), expert), ()) if len(inputs) else ()
            return _run_hooks(hooks, ProjectionCall(inputs, outputs))
        # Every expert gets every token, as zeros if the token is not routed to it.
        expert_outputs = list(outputs.unbind())
        for expert, expert_inputs in enumerate(inputs.unbind()):
            hooks = self._hooks.get((id(stack), expert), ())
            if not hooks:
                continue
            token_indices = expert_inputs.ne(0).any(-1).nonzero()[:, 0]
            if len(token_indices):
                call = ProjectionCall(expert_inputs[token_indices], outputs[expert, token_indices], token_indices)
                expert_outputs[expert] = expert_outputs[expert].index_copy(0, token_indices, _run_hooks(hooks, call))
        return torch.stack(expert_outputs)


def _run_hooks(hooks: Sequence[_Hook], call: ProjectionCall) -> Tensor:
    outputs = call.outputs
    for hook in hooks:
        delta = hook(ProjectionCall(call.inputs, outputs, call.token_indices, call.routing_weights))
        outputs = _add_delta(outputs, delta)
    return outputs
