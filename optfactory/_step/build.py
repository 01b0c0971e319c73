"""Carry out a plan: set the flags, make the optimizer, and put it under a driver."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from optfactory._algorithms.factory import OptimizerFactory
from optfactory._checkpoint.format import OUR_KEYS
from optfactory._plan.decisions import Decisions
from optfactory._plan.timeline import Position
from optfactory._spec.spec import Settings
from optfactory._step.driver import Driver
from optfactory._step.layouts import add_layouts
from optfactory._step.run import Run
from optfactory.optim._groups import set_trainable
from optfactory.optim._mixed import MixedOptimizer
from optfactory.optim._options import Group


def build(decisions: Decisions, model: nn.Module, params: Sequence[nn.Parameter]) -> Optimizer:
    """`params` are the model's, in the inventory's order. On an error the model is left as it was."""
    factories = {
        name: OptimizerFactory(s.algorithm.cls, s.given) for name, s in decisions.constructors.items()
    }
    names = [info.name for info in decisions.inventory.params]
    groups: list[Group] = [
        {
            "params": [params[at] for at in group.members],
            "param_names": [names[at] for at in group.members],
            "name": group.name,
            "optimizer": group.settings.algorithm.name,
            **group.overrides,
        }
        for group in decisions.groups
    ]
    add_layouts(decisions, groups)
    trainable = decisions.trainable_at_start()
    wanted = [at in trainable for at in range(len(params))]
    changed = [param for param, flag in zip(params, wanted, strict=True) if param.requires_grad != flag]

    # A constructor may read the flags, so they are set first. Gradients go only once it has succeeded.
    _flip(changed)
    try:
        optimizer = _construct(groups, factories, decisions.spec.settings)
    except Exception as error:
        _flip(changed)
        raise decisions.spec.place.error(f"the optimizer refuses these groups: {error}") from error
    for param, flag in zip(params, wanted, strict=True):
        set_trainable(param, flag)

    run = _new_run(decisions, optimizer, factories, changes_flags=bool(changed))
    run.model = model
    run.note_rates(optimizer)
    Driver(run).attach(optimizer)
    if run.stages:
        run.position = Position(next(iter(run.stages)), 0, "")
    run.apply_stage(optimizer)
    return optimizer


def _new_run(
    decisions: Decisions, optimizer: Optimizer, factories: dict[str, OptimizerFactory], changes_flags: bool
) -> Run:
    params = decisions.inventory.params
    trained = set().union(*(stage.trainable for stage in decisions.stages))
    blocks = defaultdict(list)
    for at in sorted(trained):
        for block in params[at].blocks:
            blocks[block.path].append(params[at].name)
    options = {
        group["name"]: {key: value for key, value in group.items() if key not in OUR_KEYS}
        for group in optimizer.param_groups
        if "name" in group
    }
    never_trained = frozenset(info.name for at, info in enumerate(params) if at not in trained)
    return Run(
        factories, copy.deepcopy(options), decisions.timeline, never_trained, changes_flags, dict(blocks)
    )


def _construct(
    groups: list[Group], factories: dict[str, OptimizerFactory], top: Settings | None
) -> Optimizer:
    members = {name: make([g for g in groups if g["optimizer"] == name]) for name, make in factories.items()}
    lr = (top and top.options.get("lr")) or groups[0].get("lr", 0.0)
    return MixedOptimizer(groups, members, lr) if len(members) > 1 else members.popitem()[1]


def _flip(params: Sequence[nn.Parameter]) -> None:
    for param in params:
        param.requires_grad = not param.requires_grad
