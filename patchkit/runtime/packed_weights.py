"""Faster generation on x86 CPUs, from fp16 copies of the fp32 weights that fp16 can represent.

A generation step multiplies a few rows by every weight, so its time is that of reading and packing the weights. FBGEMM
keeps a packed fp16 copy, which is half as large, and still multiplies and accumulates in fp32.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from patchkit.runtime.memory import get_free_memory

# With more rows, or with weights that stay in the CPU cache, the stock kernel is as fast.
MAX_ROWS = 128
MIN_ELEMENTS = 2**16
# A weight is packed once it has been multiplied this often without changing. Packing costs about 30 products.
MIN_USE_COUNT = 8
# The largest relative error of a copy. Values from a bf16 checkpoint lose bits only where they are below 2⁻¹⁷.
MAX_RELATIVE_ERROR = 2**-22
# The largest fraction of the free memory that the copies may take.
MAX_MEMORY_FRACTION = 0.5


@dataclass
class _Entry:
    """The state of one layer while its weight has the `fingerprint`. `packed` is None if there is no copy."""

    fingerprint: Tensor
    use_count: int = 0
    packed: Any = None


class PackedWeights:
    """The packed copies of one model's linear layers. Each is checked against its weight once per `activate`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._entries: WeakKeyDictionary[nn.Module, _Entry] = WeakKeyDictionary()
        self._checked_entries: dict[nn.Module, _Entry] = {}
        byte_count = sum(module.weight.nbytes // 2 for module in self._list_layers())
        has_memory = byte_count <= MAX_MEMORY_FRACTION * get_free_memory(torch.device("cpu"))
        self._is_enabled = has_memory and is_packing_supported()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Use the copies inside the block, which must neither change a weight nor compute gradients."""
        with ExitStack() as undo:
            undo.callback(self._checked_entries.clear)
            for module in self._list_layers() if self._is_enabled else ():
                undo.callback(setattr, module, "forward", module.forward)
                module.forward = partial(self._run_layer, module, module.forward)
            yield

    def _list_layers(self) -> list[Any]:
        # Only the layers of `replace_linear_forward`, which are plain fp32 layers on the CPU, have their own `forward`.
        return [
            module
            for module in self._model.modules()
            if type(module) is nn.Linear
            and "forward" in vars(module)
            and module.weight.is_cpu
            and module.weight.dtype == torch.float32
            and module.weight.numel() >= MIN_ELEMENTS
        ]

    def _run_layer(self, module: Any, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if not 0 < inputs.numel() <= MAX_ROWS * inputs.shape[-1]:
            return forward(inputs)
        entry = self._checked_entries.get(module) or self._check_entry(module)
        entry.use_count += 1
        if entry.use_count == MIN_USE_COUNT:
            entry.packed = pack_weight(module.weight)
        if entry.packed is None:
            return forward(inputs)
        outputs = torch.ops.quantized.linear_dynamic_fp16(inputs, entry.packed)
        return outputs if module.bias is None else outputs.add_(module.bias)

    def _check_entry(self, module: Any) -> _Entry:
        # A tensor's version counter misses writes through `.data` and NumPy, so this compares the values.
        fingerprint = module.weight @ torch.arange(1.0, module.weight.shape[1] + 1).square().sin()
        entry = self._entries.get(module)
        if entry is None or not torch.equal(entry.fingerprint, fingerprint):
            entry = self._entries[module] = _Entry(fingerprint)
        self._checked_entries[module] = entry
        return entry


def is_packing_supported() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(torch.ops.quantized, "linear_dynamic_fp16")


def pack_weight(weight: Tensor) -> Any:
    """Return FBGEMM's fp16 copy of `weight`, or None if that would change its values."""
    # The first row rejects most fp32 weights at once.
    for rows in (weight[:1], *weight.split(max(1, 2**18 // weight.shape[1]))):
        if not (rows.half().float() - rows).norm() <= MAX_RELATIVE_ERROR * rows.norm():
            return None
    return torch.ops.quantized.linear_prepack_fp16(weight.detach(), None)
