"""Scale how far a class moves a weight, where it cannot be given another learning rate for it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from optfactory.optim._arithmetic import STEP_STRIDE, random_bits, upper_half
from optfactory.optim._options import Group
from optfactory.optim._shards import first_index, local_values


@contextmanager
def move_scaled(
    optimizer: Optimizer, group: Group, param: Tensor, scale: float, rows: slice | None = None
) -> Iterator[None]:
    """Whatever moves the parameter, or these `rows` of this rank's part of it, moves it `scale` times as far."""
    weights = local_values(param.detach())[rows or ...]
    start = weights.clone()
    try:
        yield
    finally:
        if (
            scale
            and weights.dtype == torch.bfloat16
            and param.grad is not None
            and group.get("rounding") != "nearest"
        ):
            # Rounded to the nearest value, less than half of a move by one unit in the last place is no move.
            first = first_index(param) + (rows.start * math.prod(weights.shape[1:]) if rows else 0)
            counters = torch.arange(first, first + weights.numel(), device=weights.device).view(weights.shape)
            seed = _seed(optimizer, group, param, rows)
            noise = random_bits((counters + seed * STEP_STRIDE).int(), start.float())
            moved = start.float().lerp_(weights.float(), scale)
            weights.copy_(upper_half(moved, noise).to(torch.int16).view(torch.bfloat16))
        else:
            weights.copy_(start.lerp_(weights, scale) if scale else start)


def _seed(optimizer: Optimizer, group: Group, param: Tensor, rows: slice | None) -> Tensor:
    """What differs from step to step, and not after a resume: the class's count, or else the gradient's bits."""
    count = optimizer.state.get(param, {}).get("step", group.get("step"))
    if isinstance(count, int | Tensor):
        return torch.as_tensor(count).long()
    assert param.grad is not None
    return local_values(param.grad).to_dense()[rows or ...].bfloat16().view(torch.int16).long()
