"""Parameters that are spread over ranks: this rank's part of them, and sums over all the parts."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from optfactory._torch_private import collective_device, is_fsdp1_shard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_FIRST_INDICES: dict[Hashable, int] = {}  # They are wanted in every step, and slow to work out.


def is_dtensor(tensor: Tensor) -> TypeGuard[DTensor]:
    # The module is slow to import, and there is no DTensor until someone has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def local_part(tensor: Tensor, param: Tensor) -> Tensor:
    """The elements of `tensor` that go with this rank's elements of `param`."""
    if not (is_dtensor(tensor) and is_dtensor(param)):
        return tensor
    if tensor.placements != param.placements:  # Tensor parallelism leaves some gradients as partial sums.
        return tensor.redistribute(placements=param.placements).to_local()
    return tensor.to_local()


def local_values(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def sharded_like(tensor: Tensor, param: Tensor) -> Tensor:
    """Saved state, sharded if its parameter is and whole if not."""
    is_like_it = tensor.shape == param.shape and tensor.ndim
    return placed_like(tensor, param) if is_like_it and is_dtensor(tensor) != is_dtensor(param) else tensor


def placed_like(tensor: Tensor, param: Tensor) -> Tensor:
    """`tensor` on the device of `param`, and sharded along the same dimensions."""
    if is_dtensor(tensor) and not is_dtensor(param):
        tensor = tensor.full_tensor()
    if is_dtensor(param) and not is_dtensor(tensor):
        from torch.distributed.tensor import distribute_tensor  # Slow to import, so not at the top.

        return distribute_tensor(tensor.to(param.device), param.device_mesh, param.placements)
    return tensor.to(param.device)


def shards_by_dim(param: DTensor) -> dict[int, int]:
    """Into how many shards each of the sharded dimensions is cut."""
    shards: dict[int, int] = {}
    for ranks, placement in zip(param.device_mesh.shape, param.placements, strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            shards[dim] = shards.get(dim, 1) * ranks
    return shards


def first_index(param: Tensor) -> int:
    """Where this rank's first element lies in the whole parameter."""
    if not is_dtensor(param):
        return 0
    layout = (param.device_mesh, param.placements, param.shape)
    if layout not in _FIRST_INDICES:
        (chunk,) = param.__create_chunk_list__()
        _FIRST_INDICES[layout] = sum(
            at * math.prod(param.shape[dim + 1 :]) for dim, at in enumerate(chunk.offsets)
        )
    return _FIRST_INDICES[layout]


def sum_over_shards(params: Sequence[Tensor], local: Mapping[Tensor, float]) -> dict[Tensor, float]:
    """Complete each parameter's local sum with those of its other shards. Replicas are not added up.

    There is one all-reduce for each process group that shards something. `params` must be the same on
    every rank, while `local` need not be: FSDP1 gives no gradient to a rank whose shard is empty.
    """
    totals = dict(local)
    sharded = defaultdict(list)
    for param in params if is_distributed() else ():
        for ranks in sharding_groups(param):
            sharded[ranks].append(param)
    for ranks, members in sharded.items():
        sums = torch.tensor([totals.get(param, 0.0) for param in members], dtype=torch.float64)
        totals.update(zip(members, all_reduce(sums, ranks).tolist(), strict=True))
    return totals


def all_reduce(values: Tensor, ranks: dist.ProcessGroup | None = None) -> Tensor:
    """The sum of a CPU tensor over `ranks`, taken on a device that their back end serves."""
    values = values.to(collective_device(ranks))
    dist.all_reduce(values, group=ranks)
    return values.cpu()


def sharding_groups(param: Tensor) -> list[dist.ProcessGroup | None]:
    if is_dtensor(param):
        split = [dim for dim, placement in enumerate(param.placements) if not placement.is_replicate()]
        return [param.device_mesh.get_group(dim) for dim in split]
    # FSDP1 marks its parameters but does not tell their process group, so the default one stands in.
    return [None] if is_fsdp1_shard(param) else []
