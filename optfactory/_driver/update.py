"""Arrange one update so that the class carries out the plan: its scales, its rows and the factor of the gradients.

Groups are split only inside the update. Schedulers, loggers and checkpoints never see that, so the layout stays the
same whatever is frozen. Where a class cannot be given another learning rate, the move of its weights is scaled.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optfactory._algorithms.groups import Algorithms
from optfactory._algorithms.traits import is_torchs
from optfactory._controls.control import Step
from optfactory._driver.rows import Rows
from optfactory._driver.scaled_move import move_scaled
from optfactory._problems import printable
from optfactory._runtime.ranks import is_distributed
from optfactory._torch_private import multiply_each
from optfactory.optim._base import BaseOptimizer
from optfactory.optim._devices import sent_to
from optfactory.optim._elementwise import ElementwiseOptimizer
from optfactory.optim._groups import entries, is_named
from optfactory.optim._mixed import member_for
from optfactory.optim._options import Group
from optfactory.optim._shards import local_values

_MEMBERS = ("params", "param_names")


@torch.no_grad()
def arrange_update(step: Step, rows: Rows) -> None:
    """All that this changes goes into `step.cleanup`."""
    optimizer, ours, others = step.optimizer, set(), []
    for group in optimizer.param_groups:
        if isinstance(member := member_for(optimizer, group), ElementwiseOptimizer):
            ours.add(member)
        else:
            others.append(group)
            if not isinstance(member, BaseOptimizer):
                _refuse_gradient_layouts(group, step.setup.algorithms)
    if step.grad_factor is not None or rows:
        for member in ours:
            step.cleanup.enter_context(member._adjusted(step.grad_factor, rows))
        _adjust_from_outside(step, others, rows)
    split = [_parts(step, group) for group in optimizer.param_groups]
    if any(parts is not None for parts in split):
        step.cleanup.enter_context(_in_place_of_groups(optimizer, split))


def _refuse_gradient_layouts(group: Group, algorithms: Algorithms) -> None:
    """The class itself would refuse a sparse gradient only after it, or another, has moved other weights."""
    layouts = {
        grad.layout is not torch.strided for param in group["params"] if (grad := param.grad) is not None
    }
    if True in layouts or (layouts and algorithms.planned_traits(group).cls is torch.optim.SparseAdam):
        for is_sparse in layouts:
            if refusal := algorithms.traits(group, with_decay=True).refusal_of(is_sparse):
                raise RuntimeError(f"{printable(str(group.get('name', 'A group')))}: {refusal}")


def _adjust_from_outside(step: Step, groups: Sequence[Group], rows: Rows) -> None:
    """Our kernels apply the factor as they read the gradients, and step only the rows that train. Others cannot."""
    grads = defaultdict(list)
    for group in groups:
        for param in group["params"]:
            if param.grad is not None and step.grad_factor is not None:
                grads[param.grad.device, param.grad.dtype].append(local_values(param.grad))
            for start, stop, scale in rows.get(param, ()):
                if scale != 1:
                    step.cleanup.enter_context(
                        move_scaled(step.optimizer, group, param, scale, slice(start, stop))
                    )
    # A CPU can look at the factor for nothing, and save a pass over the gradients.
    if (factor := step.grad_factor) is not None and grads and not (factor.is_cpu and factor == 1):
        for (device, dtype), alike in grads.items():
            # A GPU casts the factor to the gradients' dtype anyway, and batches them only if it comes that way.
            precise = torch.promote_types(dtype, torch.float32) if device.type == "cpu" else dtype
            multiply_each(alike, sent_to(factor.to(precise), device))


def _parts(step: Step, group: Group) -> list[Group] | None:
    """What the class steps in place of the group, the fastest part first. None if that is the group itself."""
    if not is_named(group):
        return None
    rate, scales = _rate_and_scales(step, group)
    # torch's foreach and fused steps take a group's tensors in one call, which cannot span device meshes.
    by_mesh = is_distributed() and is_torchs(step.setup.algorithms.planned_traits(group).cls)
    by_mesh = by_mesh and len({getattr(param, "device_mesh", None) for param in group["params"]}) > 1
    if not scales and not by_mesh and rate is group.get("lr"):
        return None
    members = [
        (name, param, (scales.get(name, 1.0), getattr(param, "device_mesh", None) if by_mesh else None))
        for name, param in zip(group["param_names"], group["params"], strict=True)
    ]
    if not members:
        return []
    # What has no gradient goes with the first part, so that no part is made only to stand still.
    keys = [key for _, param, key in members if param.grad is not None] or [members[0][2]]
    fastest = max(keys, key=lambda key: key[0])
    alike: dict[tuple[float, Hashable], dict[str, Tensor]] = defaultdict(dict, {fastest: {}})
    for name, param, key in members:
        alike[fastest if param.grad is None else key][name] = param
    options = {key: value for key, value in group.items() if key not in _MEMBERS}
    return [
        # A counter that is a tensor would otherwise be advanced once for each part.
        (copy.deepcopy(options) if number else options)
        | {"params": [*part.values()], "param_names": [*part]}
        | ({} if rate is None else {"lr": rate * scale})
        for number, ((scale, _), part) in enumerate(alike.items())
    ]


def _rate_and_scales(step: Step, group: Group) -> tuple[Any, dict[str, float]]:
    """The learning rate that the class is to see, and by name the scales other than 1 that multiply it."""
    plan, rate, factor = step.plan, group.get("lr"), 1.0
    scales = {}
    if plan.scale != 1 or plan.warming_up:
        scales = {name: scale for name in group["param_names"] if (scale := plan.scale_of(name)) != 1}
    if not scales and not step.setup.timeline.is_scheduled:
        return rate, {}
    traits = step.setup.algorithms.planned_traits(group)
    if rate is not None and traits.follows_lr:
        if not scales or traits.takes_split_groups or _is_scaled_alike(step, group):
            return rate, scales
    elif step.setup.timeline.is_scheduled:
        rate, factor = group["initial_lr"], plan.lr_factor(group.get("name", ""))
    for name, param in zip(group["param_names"], group["params"], strict=True):
        if param.grad is not None and (scale := factor * scales.get(name, 1.0)) != 1:
            step.cleanup.enter_context(move_scaled(step.optimizer, group, param, scale))
    return rate, {}


def _is_scaled_alike(step: Step, group: Group) -> bool:
    """Whether all parameters of the group's algorithm have one scale."""
    algorithms = step.setup.algorithms
    own = (
        entry for entry in entries(step.optimizer) if algorithms.name(entry.group) == algorithms.name(group)
    )
    return len({step.plan.scale_of(entry.name) for entry in own}) == 1


@contextmanager
def _in_place_of_groups(optimizer: Optimizer, split: Sequence[Sequence[Group] | None]) -> Iterator[None]:
    groups = optimizer.param_groups
    whole = list(groups)
    try:
        groups[:] = [
            part
            for group, parts in zip(whole, split, strict=True)
            for part in ([group] if parts is None else parts)
        ]
        yield
    finally:
        groups[:] = whole
        for group, parts in zip(whole, split, strict=True):
            if parts:  # Some classes keep counters in their groups.
                group.update({key: value for key, value in parts[0].items() if key not in (*_MEMBERS, "lr")})
