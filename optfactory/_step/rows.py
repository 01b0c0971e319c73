"""The control for parameters of which only some rows train, or whose rows have different scales."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from optfactory._plan.timeline import RowRun
from optfactory._problems import printable
from optfactory._step.control import Control, Step
from optfactory.optim._groups import entries
from optfactory.optim._shards import first_index, is_dtensor, local_part, local_values


class Rows(Control):
    def is_due(self) -> bool:
        return bool(self.run.timeline.rows)

    @torch.no_grad()
    def before(self, step: Step) -> None:
        """Held rows lose their gradient here, so that they count in no norm and feed no moment."""
        planned = self.run.timeline.rows.get(self.run.position.stage if self.run.position else "", {})
        params = {name: param for name, param, _ in entries(step.optimizer) if name in planned}
        for name, runs in planned.items():
            param = params.get(name)
            if param is None and name in self.run.elsewhere:
                continue
            if param is None or param.shape[:1] != (runs[-1][1],):
                raise RuntimeError(
                    f"The config selects rows of {printable(name)}, which the optimizer no longer holds in its own "
                    "shape. FSDP1 and DeepSpeed flatten their parameters, so rows need FSDP2 or DDP."
                )
            if param.grad is not None:
                step.rows[param] = local = list(_on_this_rank(runs, param))
                _zero_held_rows(param, local)


def _on_this_rank(runs: Sequence[RowRun], param: Tensor) -> Iterator[RowRun]:
    """Every rank has as many runs as the whole, though some may be empty."""
    first, length = first_index(param) // max(math.prod(param.shape[1:]), 1), len(local_values(param))
    for start, stop, factor in runs:
        yield min(max(start - first, 0), length), min(max(stop - first, 0), length), factor


def _zero_held_rows(param: Tensor, runs: Sequence[RowRun]) -> None:
    assert param.grad is not None
    if is_dtensor(param.grad) and is_dtensor(param) and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
    grad = local_part(param.grad, param)
    if grad.is_sparse:
        param.grad = grad = grad.coalesce()
    for start, stop, _ in (run for run in runs if not run[2]):
        if grad.is_sparse:
            grad.values()[(grad.indices()[0] >= start) & (grad.indices()[0] < stop)] = 0
        else:
            grad[start:stop] = 0
