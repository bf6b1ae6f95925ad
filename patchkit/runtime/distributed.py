"""Sharing work between the processes that `torchrun` or `accelerate launch` starts.

Every process runs the whole job and reaches the same decisions. Only passes through the model are divided, and their
results are gathered, so that no method needs to know how many processes there are.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from patchkit.errors import InvalidInput, PatchkitError

T = TypeVar("T")
_IS_SHARDING_DISABLED = ContextVar("is_sharding_disabled", default=False)
# The first process may still be hashing or writing a large model while the others wait.
_TIMEOUT = timedelta(hours=2)


@contextmanager
def init_process_group() -> Iterator[None]:
    """Join the launcher's process group, if there is one, until the block ends."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or distributed.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=_TIMEOUT)
    try:
        yield
    finally:
        distributed.destroy_process_group()


@contextmanager
def disable_sharding() -> Iterator[None]:
    """Have each process do all of a block's work, for hooks that must see every token."""
    token = _IS_SHARDING_DISABLED.set(True)
    try:
        yield
    finally:
        _IS_SHARDING_DISABLED.reset(token)


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() and not _IS_SHARDING_DISABLED.get() else 1


def get_rank() -> int:
    return distributed.get_rank() if get_world_size() > 1 else 0


def shard_by_rank(items: Iterable[T]) -> Iterator[T]:
    """Return this process's shard of `items`."""
    return islice(items, get_rank(), None, get_world_size())


def gather_objects(value: T) -> list[T]:
    """Return every process's `value`, in rank order. Tensors in it must be on the CPU."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        distributed.all_gather_object(values, value)
    return values


def require_agreement(inputs: Any) -> None:
    if any(other_inputs != inputs for other_inputs in gather_objects(inputs)):
        raise InvalidInput("The processes do not all have the same recipe, data, model and earlier patch.")


def merge_results(results: Mapping[int, T]) -> list[T]:
    """Return all processes' `results`, as a list in the order of their keys."""
    merged = {index: result for part in gather_objects(results) for index, result in part.items()}
    return [merged[index] for index in sorted(merged)]


def run_on_main_process(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only, for example to write a file. Every rank gets its result or its error."""
    if get_world_size() == 1:
        return function()
    outcome: list[Any] = [None]
    if get_rank() == 0:
        try:
            with disable_sharding():
                outcome = [function()]
        except (PatchkitError, OSError) as error:
            outcome = [error]
    distributed.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def sum_across_processes(tensor: Tensor) -> Tensor:
    """Replace `tensor` with its sum over processes, and return it."""
    if get_world_size() > 1:
        buffer = tensor if tensor.is_cuda else tensor.cpu()  # No backend takes MPS tensors.
        distributed.all_reduce(buffer)
        tensor.copy_(buffer)
    return tensor


def assemble_rows(part: Tensor, rows: Tensor, row_count: int) -> Tensor:
    """Return the whole matrix, of which this process computed `rows` as `part`. Only those rows get gradients."""
    if get_world_size() == 1:
        return part.new_empty(part.shape).index_copy(0, rows, part)
    matrix = sum_across_processes(part.new_zeros(row_count, part.shape[1]).index_copy_(0, rows, part.detach()))
    # Zero in value. Gradients are averaged later, and each row's comes from only one process.
    return matrix.index_add(0, rows, get_world_size() * (part - part.detach()))


def average_gradients(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    if get_world_size() > 1:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        flat = sum_across_processes(torch.cat([gradient.flatten() for gradient in gradients])) / get_world_size()
        for gradient, mean in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))
