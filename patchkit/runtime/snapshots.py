"""Saving the values of tensors, and restoring them after a temporary change."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from patchkit.runtime import memory

# The largest fraction of an accelerator's free memory that one snapshot may take. A larger one goes to host memory.
SNAPSHOT_FRACTION = 0.4


def select_snapshot_devices(tensors: Sequence[Tensor]) -> list[torch.device]:
    """Return the device on which to keep a copy of each tensor: its own where the copies fit, otherwise the CPU."""
    byte_counts: Counter[torch.device] = Counter()
    for tensor in tensors:
        if not tensor.is_cpu:
            byte_counts[tensor.device] += tensor.nbytes
    fitting_devices = {
        device
        for device, byte_count in byte_counts.items()
        if byte_count <= SNAPSHOT_FRACTION * memory.get_free_memory(device)
    }
    return [tensor.device if tensor.device in fitting_devices else torch.device("cpu") for tensor in tensors]


@contextmanager
def preserve_values(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Restore every tensor's current values on exit, bit for bit."""
    devices = select_snapshot_devices(tensors)
    copies = [tensor.detach().to(device, copy=True) for tensor, device in zip(tensors, devices, strict=True)]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.detach().copy_(copy)
