"""Moving values between the host and a device without needless waits."""

from typing import Any

import torch
from torch import Tensor


def upload_values(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Return host `values` as a tensor on `device`. A blocking copy to CUDA would first wait for all queued kernels."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def convert_to_float64(tensor: Tensor) -> Tensor:
    """Widen a tensor for linear algebra. It stays on CUDA, and otherwise goes to the CPU, since MPS has no float64."""
    return (tensor if tensor.is_cuda else tensor.cpu()).double()
