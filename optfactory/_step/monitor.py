"""The control that measures every nth step, for `step_stats`."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from optfactory._step.control import Control, Step
from optfactory._step.norms import norms
from optfactory.optim._options import Group
from optfactory.optim._shards import local_values


class Monitor(Control):
    def is_due(self) -> bool:
        every = self.run.timeline.recipe.monitor_every
        return every is not None and (self.run.steps + 1) % every == 0

    def before(self, step: Step) -> None:
        if step.evaluation > 1:
            return
        groups = _by_name(step.optimizer.param_groups)
        moving = [param for group in groups.values() for param in group["params"] if param.grad is not None]
        # The only way to know how far any class moves a weight is to keep a copy of it.
        starts = {param: param.detach().clone() for param in moving}
        grad_norms = step.group_grad_norms()
        step.when_done.append(lambda: self._finish(step, groups, starts, grad_norms))

    @torch.no_grad()
    def _finish(
        self, step: Step, groups: dict[str, Group], starts: dict[Tensor, Tensor], grad_norms: list[Tensor]
    ) -> None:
        for param, start in starts.items():
            local_values(start).sub_(local_values(param))
        members = [
            (name, param) for name, group in groups.items() for param in group["params"] if not is_lazy(param)
        ]
        measured = {
            "grad_norm": torch.linalg.vector_norm(torch.stack(grad_norms)),
            **{f"grad_norm/{name}": norm for name, norm in zip(groups, grad_norms, strict=True)},
            **norms((f"param_norm/{name}", param, param.detach()) for name, param in members),
            **norms((f"update_norm/{name}", param, starts.get(param)) for name, param in members),
        }
        position = self.run.position
        self.run.stats = {
            "step": self.run.steps + 1,
            "stage": list(self.run.stages).index(position.stage) if position else 0,
            **{
                f"lr/{name}": _rate_as_used(group, step)
                for name, group in groups.items()
                if group.get("lr") is not None
            },
            **dict(zip(measured, torch.stack(list(measured.values())).tolist(), strict=True)),
        }


def _by_name(groups: list[Group]) -> dict[str, Group]:
    return {group.get("name", f"group_{number}"): group for number, group in enumerate(groups)}


def _rate_as_used(group: Group, step: Step) -> float:
    """Where a warm-up holds back a part of the group, the highest rate in it."""
    pairs = zip(group.get("param_names", ()), group["params"], strict=False)
    return float(group["lr"]) * max(
        (step.scales.get(name, 1.0) for name, param in pairs if param.requires_grad), default=1.0
    )
