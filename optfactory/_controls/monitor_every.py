"""`monitor_every`: measure every nth step, for `step_stats`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from optfactory._controls.control import Control, Step
from optfactory._controls.norms import ADDED_TO_A_PART, Squares, measure
from optfactory._runtime.needs import Capability
from optfactory._runtime.ranks import is_dtensor
from optfactory._spec.argument_curves import labelled
from optfactory._spec.durations import in_steps
from optfactory._torch_private import copy_each, subtract_each
from optfactory.optim._batch import PLAIN
from optfactory.optim._groups import group_labels
from optfactory.optim._memory import is_freed, require_memory
from optfactory.optim._shards import local_values


@dataclass
class _Measured:
    grads: list[Squares] = field(default_factory=list)
    updates: list[Squares] = field(default_factory=list)
    starts: list[tuple[list[Tensor], list[Tensor]]] = field(default_factory=list)
    """During an update: its parameters of one device and dtype, with copies of this rank's part of them."""


class Monitor(Control):
    needs = frozenset({Capability.GLOBAL_NORM, Capability.ONE_CALL_A_STEP})
    needs_all_gradients = False
    counts_steps = True

    def _is_due(self, step: Step) -> bool:
        every = in_steps(self.value, step.setup.length)
        return bool(every and not (step.progress.steps + 1) % every)

    @torch.no_grad()
    def before(self, step: Step) -> None:
        if not self._is_due(step) or step.evaluation > 1:
            return
        require_memory(step.optimizer)
        measured = step.kept.setdefault(self, _Measured())
        measured.grads += step.measure_gradients()
        # The only way to know how far any class moves a weight is to keep a copy of it.
        alike = defaultdict(list)
        for param in _params(step):
            if param.grad is not None:
                alike[param.device, param.dtype].append(param)
        for params in alike.values():
            weights = _local_weights(params)
            copies = list(map(torch.empty_like, weights))
            copy_each(copies, weights)
            measured.starts.append((params, copies))

    @torch.no_grad()
    def after(self, step: Step) -> None:
        measured = step.kept.get(self)
        while measured and measured.starts:
            params, copies = measured.starts.pop()
            subtract_each(copies, _local_weights(params))
            measured.updates += measure(params, copies)

    @torch.no_grad()
    def finish(self, step: Step) -> None:
        if not self._is_due(step):
            return
        measured = step.kept.pop(self, _Measured())
        kinds = {"grad": measured.grads, "param": _measure_weights(step), "update": measured.updates}
        norms = {kind: step.group_norms(squares) for kind, squares in kinds.items()}
        named = {"grad_norm": torch.linalg.vector_norm(torch.stack([*norms["grad"].values()]))}
        named |= {
            f"{kind}_norm/{name}": norm
            for kind, of_groups in norms.items()
            for name, norm in of_groups.items()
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
            **dict(zip(named, torch.stack(list(named.values())).tolist(), strict=True)),
        }


def _params(step: Step) -> list[Tensor]:
    return [param for group in step.optimizer.param_groups for param in group["params"] if not is_lazy(param)]


def _local_weights(params: list[Tensor]) -> list[Tensor]:
    return [local_values(param.detach()) for param in params]


def _measure_weights(step: Step) -> list[Squares]:
    """Frozen weights count too, unless they are quantised or offloaded."""
    params = _params(step)
    trainable = [param for param in params if param.requires_grad]
    frozen = [param for param in params if not param.requires_grad and _holds_its_values(param)]
    of_frozen = measure(frozen, _local_weights(frozen))
    # For FSDP, QLoRA stores its four-bit codes as plain bfloat16, in which they spell NaNs.
    for squares in of_frozen:
        squares.values.nan_to_num_(0.0, 0.0)
    return measure(trainable, _local_weights(trainable)) + of_frozen


def _holds_its_values(param: Tensor) -> bool:
    is_plain = type(local_values(param)) in PLAIN if is_dtensor(param) else type(param) is nn.Parameter
    is_number = (param.is_floating_point() or param.is_complex()) and param.itemsize > 1
    return is_plain and is_number and not param.is_meta and not is_freed(param)


def _rates_as_used(step: Step) -> dict[str, float]:
    """Where a warm-up holds back a part of a group, the highest learning rate in it."""
    rates, groups = {}, step.optimizer.param_groups
    for label, group in zip(group_labels(groups), groups, strict=True):
        if "name" in group and group.get("lr") is not None:
            pairs = zip(group.get("param_names", ()), group["params"], strict=False)
            scale = step.plan.highest_scale({name for name, param in pairs if param.requires_grad})
            rates[f"lr/{label}"] = float(group["lr"]) * (scale or 1.0)
    return rates
