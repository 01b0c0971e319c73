"""This rank's part of a tensor that is sharded like a parameter."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from optfactory._runtime.ranks import is_dtensor
from optfactory._timeline.timeline import RowRun

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_FIRST_INDICES: dict[Hashable, int] = {}  # A cache: every step needs them, and they are slow to compute.


def local_part(tensor: Tensor, param: Tensor) -> Tensor:
    """The elements of `tensor` that go with this rank's elements of `param`."""
    if not (is_dtensor(tensor) and is_dtensor(param)):
        return tensor
    if tensor.placements != param.placements:  # Tensor parallelism leaves some gradients as partial sums.
        return tensor.redistribute(placements=param.placements).to_local()
    return tensor.to_local()


def local_values(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def placed_like(tensor: Tensor, param: Tensor) -> Tensor:
    """`tensor` on the device of `param`, and sharded along the same dimensions."""
    # Collectives run on the mesh's device, and leave their result there. Offloaded weights are on the CPU.
    if is_dtensor(tensor) and not is_dtensor(param):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    elif is_dtensor(param) and not is_dtensor(tensor):
        from torch.distributed.tensor import distribute_tensor  # Slow to import, so not at the top.

        tensor = distribute_tensor(tensor.to(param.device), param.device_mesh, param.placements)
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


def local_rows(runs: Sequence[RowRun], param: Tensor) -> list[RowRun]:
    """This rank's part of `runs`, numbered from its own first row."""
    first, length = first_index(param) // max(math.prod(param.shape[1:]), 1), len(local_values(param))
    local = ((max(start - first, 0), min(stop - first, length), scale) for start, stop, scale in runs)
    return [(start, stop, scale) for start, stop, scale in local if start < stop]
