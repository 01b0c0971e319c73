"""Send small tables to a device without waiting for it."""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for a GPU. MPS must wait, since it does not keep the source alive."""
    tensor = torch.as_tensor(values, device="cpu")
    tensor = tensor.pin_memory() if device.type in ("cuda", "xpu") else tensor
    return tensor.to(device, non_blocking=device.type != "mps")


def sent_to(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. Only a copy from an accelerator to the CPU waits."""
    return upload(tensor, device) if tensor.is_cpu and device.type != "cpu" else tensor.to(device)
