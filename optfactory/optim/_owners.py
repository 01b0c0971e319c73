"""Give each of Muon's matrices one rank that orthogonalizes it, and move it there and back.

Communication goes one mesh dimension at a time, so the same code serves DDP, FSDP2, hybrid sharding and tensor
parallelism. Every rank computes the same owners from the shapes alone.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optfactory._runtime.ranks import is_dtensor
from optfactory.optim._matrices import Treatment, orthogonalize_each


class Axis(NamedTuple):
    """Ranks that each hold a shard of a matrix, or each the same copy."""

    ranks: dist.ProcessGroup
    is_sharded: bool
    device: str | None = None
    """Where the ranks communicate, if that may not be where the weights are."""


class Cut(NamedTuple):
    """How the ranks of an axis divide a matrix: along `dim`, with a size for each."""

    dim: int
    sizes: tuple[int, ...]


class Piece(NamedTuple):
    """This rank's part of one weight, or of one expert of a fused weight."""

    tensor: Tensor
    treatment: Treatment
    cost: int
    cuts: tuple[Cut, ...]
    """One for each sharded axis, in their order."""


def mesh_axes(
    param: Tensor, has_experts: bool, shares_copies: bool
) -> tuple[tuple[Axis, ...], tuple[Cut, ...]]:
    """The mesh axes of a DTensor, in the order in which its shards are gathered.

    Skip a mesh dimension that shards only the expert axis: each rank still has whole matrices.
    """
    assert is_dtensor(param)
    mesh, shape = param.device_mesh, list(param.shape)
    copies: list[Axis] = []
    shards: list[Axis] = []
    cuts: list[Cut] = []
    # FSDP2 shards again what tensor parallelism has sharded, and marks that placement with `split_factor`.
    for at, placement in sorted(enumerate(param.placements), key=lambda p: hasattr(p[1], "split_factor")):
        if placement.is_partial():
            raise ValueError("Muon cannot update a weight that is held as partial sums")
        if (count := mesh.size(at)) == 1:
            continue
        axis = Axis(mesh.get_group(at), not placement.is_replicate(), mesh.device_type)
        if not axis.is_sharded:
            copies += [axis] if shares_copies else []
        elif (dim := placement.dim % param.ndim) or not has_experts:  # type: ignore[attr-defined]
            most = -(-shape[dim] // count)
            sizes = tuple(max(0, min(most, shape[dim] - rank * most)) for rank in range(count))
            shape[dim] = sizes[mesh.get_local_rank(at)]
            shards.insert(0, axis)
            cuts.insert(0, Cut(dim - has_experts, sizes))
    return (*copies, *shards), tuple(cuts)


def orthogonalize_on_owners(pieces: Sequence[Piece], axes: Sequence[Axis]) -> None:
    """Replace each piece by its part of the result. An axis takes one collective, or two if it is sharded."""
    if not axes or not pieces:
        orthogonalize_each((piece.tensor, piece.treatment) for piece in pieces)
        return
    shares = _assign_to_ranks(pieces, axes[0].ranks.size())
    (_orthogonalize_sharded if axes[0].is_sharded else _orthogonalize_replicated)(shares, axes[0], axes[1:])


def _assign_to_ranks(pieces: Sequence[Piece], count: int) -> list[list[Piece]]:
    """Assign the pieces to `count` ranks: the costliest first, each to the rank with the least work so far."""
    shares: list[list[Piece]] = [[] for _ in range(count)]
    loads = [(0, rank) for rank in range(count)]
    for piece in sorted(pieces, key=lambda piece: -piece.cost):
        load, rank = loads[0]
        shares[rank].append(piece)
        heapq.heapreplace(loads, (load + piece.cost, rank))
    return shares


def _orthogonalize_replicated(shares: list[list[Piece]], axis: Axis, inner: Sequence[Axis]) -> None:
    me = axis.ranks.rank()
    orthogonalize_on_owners(shares[me], inner)
    tensors = [[piece.tensor for piece in share] for share in shares]
    sizes = [sum(map(Tensor.numel, share)) for share in tensors]
    if not any(sizes):
        return
    # all_gather pads every rank's part to the longest. If most are empty, all_reduce over zeros sends less.
    gathers = max(sizes) * len(sizes) <= 2 * sum(sizes)
    sizes = [max(sizes)] * len(sizes) if gathers else sizes
    buffer = tensors[0][0].new_zeros(sum(sizes), device=axis.device)
    parts = buffer.split(sizes)
    _pack(parts[me], tensors[me])
    if gathers:
        dist.all_gather(list(map(_bytes, parts)), _bytes(parts[me]).clone(), group=axis.ranks)
    else:
        dist.all_reduce(_bytes(buffer), group=axis.ranks)
    for rank, share in enumerate(tensors):
        if rank != me:
            _unpack(parts[rank], share)


def _orthogonalize_sharded(shares: list[list[Piece]], axis: Axis, inner: Sequence[Axis]) -> None:
    mine, tensors = shares[axis.ranks.rank()], [piece.tensor for share in shares for piece in share]
    local_buffer = torch.cat([tensor.reshape(-1) for tensor in tensors])
    local_buffer = local_buffer.to(axis.device) if axis.device else local_buffer
    wholes, shards = [], []
    for piece in mine:
        (dim, sizes), shape = piece.cuts[0], list(piece.tensor.shape)
        shape[dim] = sum(sizes)
        wholes.append(piece._replace(tensor=local_buffer.new_empty(shape), cuts=piece.cuts[1:]))
        shards.append(wholes[-1].tensor.split(sizes, dim))
    by_rank = [[parts[rank] for parts in shards] for rank in range(len(shares))]
    in_order = [part for parts in by_rank for part in parts]
    local_sizes = [sum(piece.tensor.nbytes for piece in share) for share in shares]
    owned_sizes = [sum(part.nbytes for part in parts) for parts in by_rank]
    owned_buffer = local_buffer.new_empty(sum(map(Tensor.numel, in_order)))

    dist.all_to_all_single(
        _bytes(owned_buffer), _bytes(local_buffer), owned_sizes, local_sizes, group=axis.ranks
    )
    _unpack(owned_buffer, in_order)
    orthogonalize_on_owners(wholes, inner)
    _pack(owned_buffer, in_order)
    dist.all_to_all_single(
        _bytes(local_buffer), _bytes(owned_buffer), local_sizes, owned_sizes, group=axis.ranks
    )
    _unpack(local_buffer, tensors)


def _views(buffer: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """The start of a flat buffer, as tensors of these shapes."""
    sizes = [tensor.numel() for tensor in tensors]
    runs = buffer[: sum(sizes)].split(sizes) if sizes else ()
    return [run.view(tensor.shape) for run, tensor in zip(runs, tensors, strict=True)]


def _pack(buffer: Tensor, tensors: list[Tensor]) -> None:
    for tensor, view in zip(tensors, _views(buffer, tensors), strict=True):
        view.copy_(tensor)


def _unpack(buffer: Tensor, tensors: list[Tensor]) -> None:
    for tensor, view in zip(tensors, _views(buffer, tensors), strict=True):
        tensor.copy_(view)


def _bytes(buffer: Tensor) -> Tensor:
    """View as bytes, since not every process group backend supports bfloat16."""
    return buffer.view(torch.uint8)
