"""Norms of whole parameters' gradients or weights, however they are sharded, without waiting for the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from optfactory._runtime.pipeline import Pipeline
from optfactory._runtime.ranks import all_reduce, is_distributed, sharding_groups, sum_over_shards
from optfactory._torch_private import each_norm
from optfactory.optim._groups import entries, group_labels
from optfactory.optim._memory import any_freed, require_memory
from optfactory.optim._shards import local_part

# From about this size on, a CPU finds a dot product faster than a norm.
_LARGE = 16384
ADDED_TO_A_PART = ""
"""One label for the groups that the user has added to a pipeline's parts, which the other ranks do not know."""


@torch.no_grad()
def group_norms(
    optimizer: Optimizer, tensor_of: Callable[[Tensor], Tensor | None], pipeline: Pipeline | None
) -> dict[str, Tensor]:
    """By the group's label, the norm of one tensor for each of its parameters, over all shards and pipeline parts.

    Each tensor is shaped and sharded like its parameter. A rank may lack one, where its shard is empty.
    """
    labels, has_ranks = group_labels(optimizer.param_groups), is_distributed()
    copies = {}
    if pipeline:
        counts = pipeline.copies(entry.name for entry in entries(optimizer))
        copies = {param: counts.get(name, 1) for name, param, _ in entries(optimizer)}
    # Tensors that are added up alike, each list with one of its parameters.
    alike: dict[tuple[str, int, Hashable], tuple[Tensor, list[Tensor]]] = {}
    last_key = None
    for label, group in zip(labels, optimizer.param_groups, strict=True):
        for param in group["params"]:
            key = label, copies[param] if copies else 1, sharding_groups(param) if has_ranks else ()
            if key != last_key:
                last_key, (_, tensors) = key, alike.setdefault(key, (param, []))
            if (type(param) is nn.Parameter or not is_lazy(param)) and (
                tensor := tensor_of(param)
            ) is not None:
                tensors.append(local_part(tensor, param) if has_ranks else tensor)
    if any(any_freed(tensors) for _, tensors in alike.values()):
        require_memory(optimizer)

    params = [param for param, _ in alike.values()]
    device = params[0].device if params else torch.device("cpu")
    totals = dict.fromkeys(pipeline.groups if pipeline else labels, zero := _sum_of_squares([], device))
    added = zero
    if alike:
        squares = torch.stack([_sum_of_squares(tensors, device) for _, tensors in alike.values()])
        for (label, count, _), square in zip(alike, sum_over_shards(squares, params), strict=True):
            if label in totals:
                totals[label] = totals[label] + square / count
            else:
                added = added + square / count
    if not pipeline:
        return dict(zip(totals, torch.stack([*totals.values()]).sqrt(), strict=True))
    *norms, of_added = all_reduce(torch.stack([*totals.values(), added])).sqrt()
    return dict(zip(totals, norms, strict=True)) | {ADDED_TO_A_PART: of_added}


def _sum_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    wide = torch.float32 if device.type == "mps" else torch.float64
    squares, dots, others = [torch.zeros(1, dtype=wide, device=device)], [], defaultdict(list)
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            tensor = tensor.coalesce().values()
        if (
            tensor.is_cpu
            and tensor.dtype is torch.float32
            and tensor.numel() >= _LARGE
            and tensor.is_contiguous()
        ):
            flat = tensor.ravel()
            dots.append(flat.dot(flat))
        else:
            others[tensor.device, tensor.dtype].append(tensor)
    if dots:
        squares.append(torch.stack(dots).to(device, wide))
    for (_, dtype), alike in others.items():
        each = each_norm(alike, torch.promote_types(dtype, torch.float32))
        squares.append(torch.stack(each).to(device, wide).square())
    return torch.cat(squares).sum()
