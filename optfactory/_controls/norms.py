"""Norms of whole parameters' gradients or weights, however they are sharded, without waiting for the device.

`measure` reads this rank's tensors, and `group_norms` adds up what it found. More groups cost no more launches.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optfactory._runtime.pipeline import Pipeline
from optfactory._runtime.ranks import (
    Unshared,
    all_reduce,
    is_distributed,
    sharding_groups,
    sum_of_distinct,
    sum_over_shards,
)
from optfactory._torch_private import each_norm
from optfactory.optim._devices import sent_to, upload
from optfactory.optim._groups import entries, group_labels
from optfactory.optim._slices import slice_size, slices

# From about this size on, a CPU finds a dot product faster than a norm.
_LARGE = 16384
ADDED_TO_A_PART = ""
"""One label for the groups that the user has added to a pipeline's parts, which the other ranks do not know."""


class Squares(NamedTuple):
    """Sums of squares on one device. A parameter may have several, or none."""

    owners: list[int]
    """For each value, the `id` of its parameter."""
    values: Tensor


@torch.no_grad()
def measure(params: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Squares]:
    """`tensors` has this rank's part of one tensor for each parameter."""
    alike: dict[tuple[torch.device, torch.dtype], tuple[list[int], list[Tensor]]] = {}
    dot_owners, dots = [], []
    for param, tensor in zip(params, tensors, strict=True):
        if tensor.layout is not torch.strided:
            tensor = tensor.coalesce().values()
        if tensor.numel() >= _LARGE and tensor.is_cpu and tensor.itemsize <= 4 and tensor.is_floating_point():
            found = _dot_products(tensor)
            dot_owners += [id(param)] * len(found)
            dots += found
        else:
            owners, members = alike.setdefault((tensor.device, tensor.dtype), ([], []))
            owners.append(id(param))
            members.append(tensor)
    measured = [Squares(dot_owners, torch.stack(dots).double())] if dots else []
    for (device, dtype), (owners, members) in alike.items():
        norms = torch.stack([*each_norm(members, torch.promote_types(dtype, torch.float32))])
        measured.append(Squares(owners, norms.to(_widest(device)).square()))
    return measured


def _dot_products(tensor: Tensor) -> list[Tensor]:
    """A CPU has to copy what is not contiguous float32, so it takes that a slice at a time."""
    is_ready = tensor.dtype is torch.float32 and tensor.is_contiguous()
    parts = (
        [tensor]
        if is_ready
        else [s.of(tensor) for s in slices(tensor.shape, None, slice_size(tensor.device))]
    )
    return [flat.dot(flat) for flat in (part.float().ravel() for part in parts)]


@torch.no_grad()
def group_norms(
    optimizer: Optimizer, measured: Sequence[Squares], pipeline: Pipeline | None, unshared: Unshared | None
) -> dict[str, Tensor]:
    """By the group's label, the norm over all shards and pipeline parts. Every rank must call this."""
    groups = optimizer.param_groups
    labels, device = group_labels(groups), _device(optimizer)
    copies = {}
    if pipeline:
        counts, device = pipeline.meet((entry.name for entry in entries(optimizer)), device)
        copies = {id(param): counts[name] for name, param, _ in entries(optimizer)}
    places, values = _joined(measured, device)
    if not pipeline and not is_distributed():
        totals = _sums(values, [[at for p in group["params"] for at in places[id(p)]] for group in groups])
        return dict(zip(labels, totals.sqrt(), strict=True))

    # A group's values that are added up over the same ranks, with one of their parameters.
    alike: dict[tuple[str, int, Hashable], tuple[Tensor, list[int]]] = {}
    of_unshared: dict[str, list[int]] = {label: [] for label in labels}
    for label, group in zip(labels, groups, strict=True):
        for param in group["params"]:
            key = label, copies.get(id(param), 1), sharding_groups(param)
            _, members = alike.setdefault(key, (param, []))
            if unshared and id(param) in unshared.ids:
                members = of_unshared[label]
            members += places[id(param)]
    squares = _sums(values, [members for _, members in alike.values()])
    squares = sum_over_shards(squares, [param for param, _ in alike.values()])
    if pipeline:
        labels = [*pipeline.groups, ADDED_TO_A_PART]
        squares = squares / upload(np.array([count for _, count, _ in alike], np.float32), device)
    of_label: dict[str, list[int]] = {label: [] for label in labels}
    for at, (label, *_) in enumerate(alike):
        of_label[label if label in of_label else ADDED_TO_A_PART].append(at)
    totals = _sums(squares, of_label.values())
    if pipeline:
        totals = all_reduce(totals)
    elif unshared:
        totals = totals + sum_of_distinct(_sums(values, of_unshared.values()), unshared.ranks)
    return dict(zip(labels, totals.sqrt(), strict=True))


def _device(optimizer: Optimizer) -> torch.device:
    """Where the update needs the norm. Frozen weights do not count, since they may have been offloaded."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            if not param.is_cpu and param.requires_grad and not param.is_meta:
                return param.device  # type: ignore[no-any-return]
    return torch.device("cpu")


def _joined(measured: Sequence[Squares], device: torch.device) -> tuple[dict[int, list[int]], Tensor]:
    """All the values in one tensor, and by a parameter's `id` where its own are."""
    places = defaultdict(list)
    for at, owner in enumerate(owner for squares in measured for owner in squares.owners):
        places[owner].append(at)
    values = [sent_to(squares.values.to(_widest(device)), device) for squares in measured]
    return places, torch.cat(values) if values else torch.empty(0, dtype=_widest(device), device=device)


def _sums(values: Tensor, members: Iterable[Sequence[int]]) -> Tensor:
    """The sum of `values` at each list of indices. `index_add` would not give every rank the same bits."""
    table = _index_table(tuple(map(tuple, members)), len(values), values.device)
    return torch.cat([values, values.new_zeros(1)])[table].sum(1)


@functools.lru_cache(maxsize=64)
def _index_table(members: tuple[tuple[int, ...], ...], filler: int, device: torch.device) -> Tensor:
    table = np.full((len(members), max(map(len, members), default=0)), filler, np.int64)
    for row, indices in zip(table, members, strict=True):
        row[: len(indices)] = indices
    return upload(table, device)


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
