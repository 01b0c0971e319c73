"""Carry out a plan: set the flags, make the optimizer, and put it under a driver."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import nn
from torch.optim import Optimizer

from optfactory._algorithms.factory import OptimizerFactory
from optfactory._checkpoint.format import OUR_KEYS
from optfactory._model.inventory import named_parameters
from optfactory._plan.decisions import Decisions
from optfactory._plan.timeline import Position
from optfactory._spec.spec import Settings
from optfactory._step.devices import check_capturable
from optfactory._step.driver import Driver
from optfactory._step.layouts import add_layouts
from optfactory._step.run import Run
from optfactory._step.statistics import hold_statistics
from optfactory.optim._groups import set_trainable
from optfactory.optim._mixed import MixedOptimizer
from optfactory.optim._options import Group


def build(
    decisions: Decisions, model: nn.Module, params: Mapping[int, nn.Parameter], is_part: bool = False
) -> Optimizer:
    """`params` are those of `model` that the optimizer owns, by their index in the inventory.

    On an error the model is left as it was.
    """
    check_capturable(decisions, params)
    groups = _groups(decisions, params)
    factories = {
        name: OptimizerFactory(settings.algorithm.cls, settings.given)
        for name, settings in decisions.constructors.items()
        if any(group["optimizer"] == name for group in groups)
    }
    add_layouts(decisions, groups)
    trainable = decisions.trainable_at_start()
    changed = [param for at, param in params.items() if param.requires_grad != (at in trainable)]

    # A constructor may read the flags, so they are set first. Gradients go only once it has succeeded.
    _flip(changed)
    try:
        optimizer = _construct(groups, factories, decisions.spec.settings)
    except Exception as error:
        _flip(changed)
        raise decisions.spec.place.error(f"the optimizer refuses these groups: {error}") from error
    for at, param in params.items():
        set_trainable(param, at in trainable)
    if decisions.spec.freeze_norm_stats is not None:
        hold_statistics(model, set(params.values()), decisions.spec.freeze_norm_stats)

    run = _new_run(decisions, optimizer, factories, changes_flags=bool(changed))
    run.model = model
    run.holds_statistics = bool(decisions.spec.freeze_norm_stats)
    if is_part:
        run.whole_groups = [group.name for group in decisions.groups]
        trained = (info for info in decisions.inventory.params if info.name not in run.never_trained)
        run.whole_names = {name: min(info.names) for info in trained for name in info.names}
    if is_part or decisions.spec.scope:
        owned = set(params.values())
        run.elsewhere = frozenset(
            [info.name for at, info in enumerate(decisions.inventory.params) if at not in params]
            + [name for name, param in named_parameters(model).items() if param not in owned]
        )
    run.note_rates(optimizer)
    Driver(run).attach(optimizer)
    if run.stages:
        run.position = Position(next(iter(run.stages)), 0, "")
    run.apply_stage(optimizer)
    return optimizer


def _groups(decisions: Decisions, params: Mapping[int, nn.Parameter]) -> list[Group]:
    """A pipeline part has only the groups that it holds something of. If there is none, it has one that is empty."""
    members = [[at for at in group.members if at in params] for group in decisions.groups]
    return [
        {
            "params": [params[at] for at in own],
            "param_names": [decisions.inventory.params[at].name for at in own],
            "name": group.name,
            "optimizer": group.settings.algorithm.name,
            **group.overrides,
        }
        for number, (group, own) in enumerate(zip(decisions.groups, members, strict=True))
        if own or (number == 0 and not any(members))
    ]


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
