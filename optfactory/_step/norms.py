"""Norms of whole parameters' gradients or weights, however they are sharded, without waiting for the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from optfactory._torch_private import each_norm
from optfactory.optim._shards import all_reduce, is_distributed, local_part, sharding_groups

Label = TypeVar("Label", bound=Hashable)

# From about this size on, a CPU finds a dot product faster than a norm.
_LARGE = 4096


@torch.no_grad()
def squared_norms(items: Iterable[tuple[Label, Tensor, Tensor | None]]) -> dict[Label, Tensor]:
    """For each label, the sum of squares over its tensors, each of which is shaped and sharded like its parameter.

    All ranks must give the same labels and parameters. A rank may lack a tensor, as under FSDP1.
    """
    parts: dict[tuple[dist.ProcessGroup | None, ...], dict[Label, list[Tensor]]] = defaultdict(
        lambda: defaultdict(list)
    )
    is_sharded, device = is_distributed(), None
    for label, param, tensor in items:
        device = device or param.device
        tensors = parts[tuple(sharding_groups(param)) if is_sharded else ()][label]
        if tensor is not None:
            tensors.append(local_part(tensor, param) if is_sharded else tensor)
    totals: dict[Label, Tensor] = {}
    for process_groups, by_label in parts.items():
        squares = torch.stack([_sum_of_squares(tensors, device) for tensors in by_label.values()])
        for ranks in process_groups:
            squares = _summed_over(squares, ranks)
        totals |= {
            label: totals.get(label, 0) + square for label, square in zip(by_label, squares, strict=True)
        }
    return totals


def summed_over_parts(values: Tensor) -> Tensor:
    return _summed_over(values, None) if is_distributed() else values


def holds_on_any_rank(flag: Tensor) -> bool:
    """This waits for the device."""
    return bool(_summed_over(flag.float(), None) if is_distributed() else flag)


def _summed_over(values: Tensor, ranks: dist.ProcessGroup | None) -> Tensor:
    if values.device.type == "cpu":
        return all_reduce(values, ranks)  # Offloaded gradients may belong to a group that serves only GPUs.
    dist.all_reduce(values, group=ranks)
    return values


def _sum_of_squares(tensors: Sequence[Tensor], device: torch.device | None) -> Tensor:
    wide = torch.float32 if device and device.type == "mps" else torch.float64
    squares, others = [torch.zeros(1, dtype=wide, device=device)], defaultdict(list)
    dots = []
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            tensor = tensor.coalesce().values()
        if (
            tensor.is_cpu
            and tensor.dtype is torch.float32
            and tensor.numel() >= _LARGE
            and tensor.is_contiguous()
        ):
            flat = tensor.view(-1)
            dots.append(flat.dot(flat))
        else:
            others[tensor.device, tensor.dtype].append(tensor)
    if dots:
        squares.append(torch.stack(dots).to(device, wide))
    for (_, dtype), alike in others.items():
        each = each_norm(alike, torch.promote_types(dtype, torch.float32))
        squares.append(torch.stack(each).to(device, wide).square())
    return torch.cat(squares).sum()
