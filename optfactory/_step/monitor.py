"""The control that measures every nth step, for `step_stats`."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from optfactory._step.control import Control, Step
from optfactory.optim._options import Group
from optfactory.optim._shards import local_values


class Monitor(Control):
    def is_due(self) -> bool:
        every = self.run.timeline.recipe.monitor_every
        return every is not None and (self.run.steps + 1) % every == 0

    def before(self, step: Step) -> None:
        if step.evaluation > 1:
            return
        moving = [
            param
            for group in step.optimizer.param_groups
            for param in group["params"]
            if param.grad is not None
        ]
        # The only way to know how far any class moves a weight is to keep a copy of it.
        starts = {param: param.detach().clone() for param in moving}
        step.when_done.append(partial(self._finish, step, starts, step.grad_norm(), step.group_grad_norms()))

    @torch.no_grad()
    def _finish(
        self, step: Step, starts: dict[Tensor, Tensor], total: Tensor, grad_norms: dict[str, Tensor]
    ) -> None:
        for param, start in starts.items():
            local_values(start).sub_(local_values(param))
        kinds = {
            "grad": grad_norms,
            "param": step.group_norms(Tensor.detach),
            "update": step.group_norms(starts.get),
        }
        measured = {"grad_norm": total}
        measured |= {
            f"{kind}_norm/{name}": norm for kind, norms in kinds.items() for name, norm in norms.items()
        }
        position, groups = self.run.position, step.optimizer.param_groups
        self.run.stats = {
            "step": self.run.steps + 1,
            "stage": list(self.run.stages).index(position.stage) if position else 0,
            **{
                f"lr/{g['name']}": _rate_as_used(g, step)
                for g in groups
                if "name" in g and g.get("lr") is not None
            },
            **dict(zip(measured, torch.stack(list(measured.values())).tolist(), strict=True)),
        }


def _rate_as_used(group: Group, step: Step) -> float:
    """Where a warm-up holds back a part of the group, the highest rate in it."""
    pairs = zip(group.get("param_names", ()), group["params"], strict=False)
    return float(group["lr"]) * max(
        (step.scales.get(name, 1.0) for name, param in pairs if param.requires_grad), default=1.0
    )
