"""Which ranks shard a parameter, and sums over them."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from optfactory._torch_private import collective_device, is_fsdp1_shard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Unshared(NamedTuple):
    """Plain tensors that a data-parallel wrapper leaves to each rank, such as that rank's own experts."""

    ids: frozenset[int]
    ranks: tuple[dist.ProcessGroup, ...]
    """The wrapper's process group, or one for each dimension of its mesh."""


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_dtensor(tensor: Tensor) -> TypeGuard[DTensor]:
    # The module is slow to import, and there is no DTensor until someone has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_flat_shard(param: Tensor) -> bool:
    """Whether this rank holds a one-dimensional piece of the parameter. It may be empty, and then has no gradient."""
    return is_fsdp1_shard(param)


def sharding_groups(param: Tensor) -> tuple[dist.ProcessGroup | None, ...]:
    if is_dtensor(param):
        split = [dim for dim, placement in enumerate(param.placements) if not placement.is_replicate()]
        return tuple(param.device_mesh.get_group(dim) for dim in split)
    # A flat shard does not tell its process group, so the default one stands in.
    return (None,) if is_flat_shard(param) else ()


def sum_over_shards(values: Tensor, params: Sequence[Tensor]) -> Tensor:
    """Add up each of `values` over the ranks that shard the parameter at its index. Copies are not added up.

    There is one all-reduce for each process group that shards something, so all ranks must give the same `params`.
    """
    if not is_distributed():
        return values
    indices = defaultdict(list)
    for at, param in enumerate(params):
        for ranks in sharding_groups(param):
            indices[ranks].append(at)
    if not indices:
        return values
    sums = list(values.unbind())
    for ranks, members in indices.items():
        for at, total in zip(
            members, all_reduce(torch.stack([sums[at] for at in members]), ranks), strict=True
        ):
            sums[at] = total
    return torch.stack(sums)


def sum_of_distinct(values: Tensor, groups: Sequence[dist.ProcessGroup]) -> Tensor:
    """Add up each of `values` over the ranks. Ranks that have the very same value hold copies, and count once."""
    gathered = values[None]
    for ranks in groups:
        own = gathered.to(collective_device(ranks)) if gathered.is_cpu else gathered
        parts = [torch.empty_like(own) for _ in range(ranks.size())]
        dist.all_gather(parts, own, group=ranks)
        gathered = torch.cat(parts)
    ordered = gathered.sort(dim=0).values
    return (ordered[0] + ordered[1:].where(ordered[1:] != ordered[:-1], 0).sum(0)).to(values.device)


def all_reduce(values: Tensor, ranks: dist.ProcessGroup | None = None) -> Tensor:
    """The sum over `ranks`, or over all. `values` may be overwritten, and on a GPU this does not wait."""
    if not is_distributed():
        return values
    # Offloaded gradients are on the CPU, though their process group may serve only GPUs.
    moved = values.to(collective_device(ranks)) if values.is_cpu else values
    dist.all_reduce(moved, group=ranks)
    return moved.to(values.device)
