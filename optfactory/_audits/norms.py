"""Notice ranks that hold copies of one weight, but clip its gradient by different norms.

No wrapper says who those ranks are, and a collective would hang where another rank does not join it. So each rank
leaves its gradients' norms in the default process group's store, and later looks for those of the rank before it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator

import torch.distributed as dist

from optfactory._audits.audit import FIRST_STEPS, Audit, Finding, View
from optfactory._controls.norms import measure
from optfactory._problems import some
from optfactory._runtime.ranks import is_distributed, is_dtensor, is_flat_shard
from optfactory._torch_private import default_store
from optfactory.optim._groups import entries
from optfactory.optim._memory import is_freed

_MEASURED_AT = FIRST_STEPS - 3
"""By then separate runs that began alike have parted, and it leaves the other rank two steps to catch up."""


class NormAudit(Audit):
    def __init__(self) -> None:
        self._squares: dict[str, float] = {}
        self._key = ""

    def is_due(self, age: int) -> bool:
        return _MEASURED_AT <= age < FIRST_STEPS and is_distributed() and dist.get_world_size() > 1

    def look(self, view: View) -> Iterator[Finding]:
        if "clip_grad_norm" not in view.setup.controls or view.setup.pipeline or dist.get_backend() == "fake":
            return
        if view.age == _MEASURED_AT:
            self._publish(view)
        elif self._squares and default_store().check([key := f"{self._key}/{_rank_before()}"]):
            own, self._squares = self._squares, {}
            yield from _compare(own, json.loads(default_store().get(key)))

    def _publish(self, view: View) -> None:
        counted = view.unshared.ids if view.unshared else ()
        grads = {
            name: (param, param.grad)
            for name, param, _ in entries(view.optimizer)
            if param.grad is not None and id(param) not in counted and not param.is_meta
            if not (is_dtensor(param) or is_flat_shard(param) or is_freed(param.grad))
        }
        names = {id(param): name for name, (param, _) in grads.items()}
        self._squares = dict.fromkeys(grads, 0.0)
        if not grads:
            return
        for owners, values in measure(*zip(*grads.values(), strict=True)):
            for owner, value in zip(owners, values.tolist(), strict=True):
                self._squares[names[owner]] += value
        self._key = f"optfactory/norms/{view.progress.steps}/{min(view.setup.algorithms.constructors)}"
        default_store().set(f"{self._key}/{dist.get_rank()}", json.dumps(self._squares))


def _rank_before() -> int:
    return (dist.get_rank() - 1) % dist.get_world_size()


def _compare(own: dict[str, float], other: dict[str, float]) -> Iterator[Finding]:
    """The very same norm under one name shows that the two ranks have averaged that gradient."""
    shared = [name for name, square in own.items() if 0 < square < math.inf and other.get(name) == square]
    norm, other_norm = (math.sqrt(sum(squares.values())) for squares in (own, other))
    if shared and abs(norm - other_norm) > 1e-4 * norm:
        differing = [name for name in own | other if own.get(name) != other.get(name)]
        yield Finding(
            "norms",
            f"clip_grad_norm: rank {dist.get_rank()} has a gradient norm of {norm:.4g} and rank {_rank_before()} "
            f"one of {other_norm:.4g}, so their copies of {some(shared)} will drift apart. They differ in "
            f"{some(differing)}. "
            "If each rank has experts of its own, tell DDP or fully_shard to ignore those, or make them DTensors. "
            "For a pipeline's part, pass whole=.",
        )
