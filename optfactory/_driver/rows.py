"""Parameters of which only some rows train, or whose rows have different scales."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

import torch
from torch import Tensor
from torch.optim import Optimizer

from optfactory._problems import printable
from optfactory._runtime.engines import FSDP1_SHARDS
from optfactory._runtime.needs import NEEDS, refuse_unmet
from optfactory._runtime.ranks import is_dtensor, is_flat_shard
from optfactory._timeline.timeline import RowRun
from optfactory.optim._groups import entries
from optfactory.optim._memory import require_memory
from optfactory.optim._shards import local_part, local_rows

Rows = Mapping[Tensor, Sequence[RowRun]]


@torch.no_grad()
def take_rows(optimizer: Optimizer, planned: Mapping[str, Sequence[RowRun]], elsewhere: Set[str]) -> Rows:
    """This rank's rows. Frozen ones lose their gradient here, so that they count in no norm and feed no moment."""
    params = {name: param for name, param, _ in entries(optimizer) if name in planned}
    for name, runs in planned.items():
        param = params.get(name)
        if (param is None and name not in elsewhere) or (
            param is not None and param.shape[:1] != (runs[-1][1],)
        ):
            if param is not None and is_flat_shard(param):
                refuse_unmet({f"rows of {name}": NEEDS["rows"]}, FSDP1_SHARDS)
            raise RuntimeError(
                f"The config selects rows of {printable(name)}, which the optimizer no longer holds in its own shape. "
                "If it was resized, build the optimizer after that."
            )
    require_memory(optimizer, params)
    rows = {
        param: local_rows(planned[name], param) for name, param in params.items() if param.grad is not None
    }
    for param, runs in rows.items():
        _zero_frozen_rows(param, runs)
    return rows


def _zero_frozen_rows(param: Tensor, runs: Sequence[RowRun]) -> None:
    assert param.grad is not None
    if is_dtensor(param.grad) and is_dtensor(param) and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
    grad = local_part(param.grad, param)
    if grad.is_sparse:
        param.grad = grad = grad.coalesce()
    for start, stop, scale in runs:
        if not scale and grad.is_sparse:
            grad.values()[(grad.indices()[0] >= start) & (grad.indices()[0] < stop)] = 0
        elif not scale:
            grad[start:stop] = 0
