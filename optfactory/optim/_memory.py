"""Detect freed tensors. Offloading and FSDP shrink a storage under its views, and reading one then crashes."""

from __future__ import annotations

from collections.abc import Container, Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from optfactory._problems import printable
from optfactory._torch_private import has_lazy_zeros
from optfactory.optim._groups import entries
from optfactory.optim._shards import local_values

FREED = "has had its memory freed, or that of its gradient or its state."
_WITH_STORAGE = ("cpu", "cuda", "mps", "xpu")


def storage_sizes(tensors: Sequence[Tensor]) -> list[int]:
    """In bytes. The tensors must be plain and strided."""
    return list(map(len, map(Tensor.untyped_storage, tensors)))


def require_memory(optimizer: Optimizer, names: Container[str] | None = None) -> None:
    """Raise unless the weights and gradients of these parameters, or of all, can be read."""
    for name, param, _ in entries(optimizer):
        if (names is None or name in names) and (
            is_freed(param) or (param.grad is not None and is_freed(param.grad))
        ):
            raise RuntimeError(f"{printable(name)} {FREED} No weight has moved.")


def any_freed(tensors: Sequence[Tensor]) -> bool:
    """The same as `is_freed` for each, but quick where every storage is just as large as its tensor."""
    with suppress(RuntimeError):  # A sparse tensor has neither size.
        if storage_sizes(tensors) == [tensor.nbytes for tensor in tensors] and not any(
            map(Tensor.storage_offset, tensors)
        ):
            return False
    return any(map(is_freed, tensors))


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage ends before its last element."""
    tensor = local_values(tensor)
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout is torch.strided
    if not is_plain or is_lazy(tensor) or not (extent := tensor.numel()):
        return False
    if not tensor.is_contiguous():
        extent = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
    if (int(tensor.storage_offset()) + extent) * tensor.itemsize <= tensor.untyped_storage().nbytes():
        return False
    return tensor.device.type in _WITH_STORAGE and not has_lazy_zeros(tensor)
