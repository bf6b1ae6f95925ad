"""A simulated accelerator, "sim", that computes on the CPU and is as strict as CUDA and MPS together.

It refuses operands on different devices, float64 and conversion to NumPy, and counts the times that the host waits for
it and the bytes that the host reads. With `has_float64` it takes CUDA's paths for float64. torch cannot unregister a
backend, so call `install_backend` only in a subprocess.
"""

from functools import partial

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CPU = torch.device("cpu")
COPIES = {aten.copy_, aten._to_copy, aten._foreach_copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SYNCHRONIZING = {aten._local_scalar_dense, aten.nonzero, aten.equal}
FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye", "eye.m")
wait_count = 0
downloaded_bytes = 0
has_float64 = False

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host_tensor, device):
        if host_tensor.dtype == torch.float64 and not has_float64:
            raise TypeError(f"{device} has no float64")
        layout = {
            "strides": host_tensor.stride(),
            "storage_offset": host_tensor.storage_offset(),
            "dtype": host_tensor.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, host_tensor.shape, device=device, **layout)
        tensor.host_tensor = host_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return run_operation(operation, *arguments, **options or {})

    @property
    def is_cuda(self):
        return has_float64

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{self.host_tensor} on {self.device}"


def run_operation(operation, *arguments, **options):
    global wait_count, downloaded_bytes
    kind = operation.overloadpacket
    operands = [value for value in tree_leaves((arguments, options)) if isinstance(value, torch.Tensor)]
    devices = [value.device for value in operands if value.ndim or value.device != CPU]
    if kind in INDEXING:
        indices = [value.device for value in arguments[1] if value is not None and value.device != CPU]
        values = [value.device for value in arguments[2:3] if value.numel() > 1]
        devices = [arguments[0].device, *indices, *values]
    if kind not in COPIES and len(set(devices)) > 1:
        raise RuntimeError(f"{operation} got tensors on {sorted(map(str, set(devices)))}")
    device = options.get("device") or (arguments[0].device if kind is aten.copy_ else devices[0])
    masked = kind in INDEXING and any(
        isinstance(value, SimulatedTensor) and value.dtype == torch.bool for value in arguments[1]
    )
    wait_count += kind in SYNCHRONIZING or masked or device == CPU
    if device == CPU:
        downloaded_bytes += sum(value.nbytes for value in operands if isinstance(value, SimulatedTensor))

    owners = {id(getattr(value, "host_tensor", value)): value for value in operands}
    arguments, options = tree_map(lambda value: getattr(value, "host_tensor", value), (arguments, options))
    result = operation(*arguments, **options | ({"device": CPU} if "device" in options else {}))

    def wrap_result(value):
        if not isinstance(value, torch.Tensor):
            return value
        if operation._schema.is_mutable and id(value) in owners:
            return owners[id(value)]
        return value if device == CPU else SimulatedTensor(value, torch.device("sim", device.index or 0))

    return tree_map(wrap_result, result)


def compute_gradients_in_this_thread(compute_gradients, *arguments, **options):
    with torch.autograd.set_multithreading_enabled(False):
        return compute_gradients(*arguments, **options)


def install_backend():
    backend_registration._setup_privateuseone_for_python_backend("sim")
    # The backward pass has a thread for only one such device.
    torch.autograd.set_multithreading_enabled(False)
    # Inside `torch.inference_mode(False)`, multithreading is enabled again.
    torch.autograd.grad = partial(compute_gradients_in_this_thread, torch.autograd.grad)
    for name in (*FACTORIES, "copy_"):
        packet, _, overload = name.partition(".")
        operation = getattr(getattr(aten, packet), overload or "default")
        torch.library.impl(f"aten::{name}", "PrivateUse1", partial(run_operation, operation))
