"""Notice that the rows which a config has chosen get no gradient, as the padding of a vocabulary does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from optfactory._audits.audit import FIRST_STEPS, Audit, Finding, View
from optfactory._plan.rows import spell_rows
from optfactory._problems import some
from optfactory._runtime.ranks import sum_over_shards
from optfactory._timeline.timeline import RowRun
from optfactory._torch_private import sparse_entries
from optfactory.optim._groups import entries
from optfactory.optim._memory import is_freed
from optfactory.optim._shards import local_part, local_rows, local_values

# A new token may be rare, but one that is missing from so many batches in a row hardly trains either.
_PATIENCE = 200
_SHORTEST_RUN = 20


class RowAudit(Audit):
    """Watches each parameter with chosen rows until one of them has had a gradient.

    What it sees stays on the device. It is read only in steps in which `MomentAudit` waits for the device too.
    """

    interval = 100

    def __init__(self) -> None:
        self._patience = _PATIENCE
        self._watched: dict[str, list[RowRun]] = {}
        self._is_reached: dict[str, Tensor] = {}
        """For each watched parameter that has had a gradient, whether this rank saw any in the chosen rows."""

    def is_due(self, age: int) -> bool:
        return age == 0 or bool(self._watched)

    def look(self, view: View) -> Iterator[Finding]:
        if view.age == 0:
            plan = view.setup.timeline.at(view.progress, view.setup.length)
            self._watched = {
                name: _chosen(runs) for name, runs in plan.rows.items() if name not in plan.frozen
            }
            self._is_reached = {}
            left = (view.setup.length.total_steps or 0) - view.progress.steps
            self._patience = left - 1 if _SHORTEST_RUN <= left <= _PATIENCE else _PATIENCE
        return iter(())

    def look_at_gradients(self, view: View) -> None:
        for name, param in self._watched_params(view).items():
            if param.grad is not None and not is_freed(param.grad):
                is_reached = _has_gradient(param, param.grad, self._watched[name])
                self._is_reached[name] = is_reached | self._is_reached.get(name, False)

    def _watched_params(self, view: View) -> dict[str, Tensor]:
        return {name: p for name, p, _ in entries(view.optimizer) if name in self._watched and not p.is_meta}

    def look_after_step(self, view: View) -> Iterator[Finding]:
        params = self._watched_params(view)
        self._watched = {name: self._watched[name] for name in params}
        if view.age in (FIRST_STEPS - 1, self._patience) or (view.age and view.age % self.interval == 0):
            for name, param in params.items():
                if self._is_reached_on_any_rank(name, param):
                    del self._watched[name]
        if view.age >= self._patience:
            yield from self._report()

    def _is_reached_on_any_rank(self, name: str, param: Tensor) -> bool:
        """Each rank that shards `param` calls this in the same step, whether or not it holds a chosen row."""
        own = self._is_reached.get(name, torch.zeros((), device=local_values(param).device))
        return bool(sum_over_shards(own.float().reshape(1), [param]))

    def _report(self) -> Iterator[Finding]:
        # A parameter with no gradient at all is unused, which says nothing about the choice of its rows.
        unreached = [
            f"{spell_rows(runs)} of {name}"
            for name, runs in self._watched.items()
            if name in self._is_reached
        ]
        self._watched, self._is_reached = {}, {}
        if unreached:
            yield Finding(
                "rows",
                f"The config chooses the rows {some(unreached)}, but none of them has had a gradient in "
                f"{self._patience} steps. If they are meant to be new tokens, check that the data has those. "
                "A padded vocabulary has more rows than the tokenizer has tokens, so its last rows are not the "
                "new ones: set rows to the ids from tokenizer.convert_tokens_to_ids.",
            )


def _chosen(runs: Sequence[RowRun]) -> list[RowRun]:
    """The rows that train. Where all do, those that have an `lr_scale` of their own."""
    usual_scale = 0 if any(scale == 0 for *_, scale in runs) else 1
    return [run for run in runs if run[2] != usual_scale]


@torch.no_grad()
def _has_gradient(param: Tensor, grad: Tensor, runs: Sequence[RowRun]) -> Tensor:
    """Whether any of this rank's part of `runs` has a gradient other than 0. It does not wait for the device."""
    grad = local_part(grad, param)
    found = torch.zeros((), dtype=torch.bool, device=grad.device)
    for start, stop, _ in local_rows(runs, param):
        if grad.is_sparse:
            indices, values = sparse_entries(grad)
            is_chosen = (indices[0] >= start) & (indices[0] < stop)
            found |= (values.movedim(0, -1).ne(0) & is_chosen).any()
        else:
            found |= grad[start:stop].any()
    return found
