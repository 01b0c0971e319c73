"""`monitor_every`: measure every nth step, for `step_stats`."""

from __future__ import annotations

import torch
from torch import Tensor

from optfactory._controls.control import Control, Step
from optfactory._controls.norms import ADDED_TO_A_PART
from optfactory._runtime.needs import Capability
from optfactory._spec.argument_curves import labelled
from optfactory._spec.durations import in_steps
from optfactory.optim._groups import group_labels
from optfactory.optim._memory import require_memory
from optfactory.optim._shards import local_values


class Monitor(Control):
    needs = frozenset({Capability.GLOBAL_NORM, Capability.ONE_CALL_A_STEP})
    counts_steps = True

    def before(self, step: Step) -> None:
        every = in_steps(self.value, step.setup.length)
        if not every or (step.progress.steps + 1) % every or step.evaluation > 1:
            return
        require_memory(step.optimizer)
        # The only way to know how far any class moves a weight is to keep a copy of it.
        params = (param for group in step.optimizer.param_groups for param in group["params"])
        starts = {param: param.detach().clone() for param in params if param.grad is not None}
        step.kept[self] = starts, step.grad_norm(), step.group_grad_norms()

    @torch.no_grad()
    def after(self, step: Step) -> None:
        if self not in step.kept:
            return
        starts, total, grad_norms = step.kept.pop(self)
        for param, start in starts.items():
            local_values(start).sub_(local_values(param))
        kinds = {
            "grad": grad_norms,
            "param": step.group_norms(Tensor.detach),
            "update": step.group_norms(starts.get),
        }
        measured = {"grad_norm": total}
        measured |= {
            f"{kind}_norm/{name}": norm
            for kind, norms in kinds.items()
            for name, norm in norms.items()
            if name != ADDED_TO_A_PART
        }
        self.stats = {
            "step": step.progress.steps + 1,
            "stage": [*(step.setup.timeline.stages or [""])].index(step.progress.stage),
            **_rates_as_used(step),
            **{
                f"{label}/{name}": value
                for name, options in step.plan.options.items()
                for label, value in labelled(options)
                if value is not None
            },
            **dict(zip(measured, torch.stack(list(measured.values())).tolist(), strict=True)),
        }


def _rates_as_used(step: Step) -> dict[str, float]:
    """Where a warm-up holds back a part of a group, the highest learning rate in it."""
    rates, groups = {}, step.optimizer.param_groups
    for label, group in zip(group_labels(groups), groups, strict=True):
        if "name" in group and group.get("lr") is not None:
            pairs = zip(group.get("param_names", ()), group["params"], strict=False)
            scale = step.plan.highest_scale({name for name, param in pairs if param.requires_grad})
            rates[f"lr/{label}"] = float(group["lr"]) * (scale or 1.0)
    return rates
