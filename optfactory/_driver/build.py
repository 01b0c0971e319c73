"""Carry out a plan: set the flags, make the optimizer, and put it under a driver."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import nn
from torch.optim import Optimizer

from optfactory._algorithms.groups import Algorithms
from optfactory._algorithms.traits import is_torchs, traits_of
from optfactory._controls.step_in_backward import remove_hooks
from optfactory._driver.driver import Driver
from optfactory._driver.earlier_builds import Params, note_build
from optfactory._driver.features import refuse_what_lacks
from optfactory._driver.methods import attach
from optfactory._driver.muon_layouts import add_layouts
from optfactory._driver.norm_statistics import hold_statistics
from optfactory._driver.rates import base_rates
from optfactory._model.inventory import named_parameters
from optfactory._plan.decisions import Decisions, GroupDecision
from optfactory._runtime.discovery import lacks_of_parameters
from optfactory._runtime.needs import NEEDS, refuse_unmet
from optfactory._runtime.pipeline import Pipeline
from optfactory._runtime.runtime import Runtime
from optfactory._setup import Setup
from optfactory._spec.keys import RESERVED_GROUP_KEYS
from optfactory.optim._groups import set_trainable
from optfactory.optim._mixed import MixedOptimizer
from optfactory.optim._options import Group


def build(
    decisions: Decisions, model: nn.Module, params: Params, runtime: Runtime, is_part: bool
) -> Optimizer:
    """On an error the model is left as it was."""
    groups = _groups(decisions, params, runtime)
    add_layouts(decisions, groups)
    trainable = decisions.trainable_at_start()
    changed = [param for at, param in params.items() if param.requires_grad != (at in trainable)]

    # A constructor may read the flags, so they are set first. Gradients go only once all has succeeded.
    _flip(changed)
    try:
        optimizer, algorithms = _construct(decisions, groups)
        setup = Setup(
            algorithms,
            decisions.timeline,
            decisions.spec.controls,
            runtime.without_reader(),
            decisions.length,
            base_rates(optimizer.param_groups),
            _layers(decisions),
            _elsewhere(decisions, model, params) if is_part or decisions.spec.scope else frozenset(),
            _pipeline(decisions, model) if is_part else None,
            changed_flags=bool(changed),
            holds_norm_statistics=bool(decisions.spec.freeze_norm_stats),
        )
        refuse_what_lacks(setup, runtime.lacks)
    except BaseException:
        _flip(changed)
        raise
    for at, param in params.items():
        set_trainable(param, at in trainable)
    note_build(decisions, model, params)
    if decisions.spec.freeze_norm_stats is not None:
        hold_statistics(model, set(params.values()), decisions.spec.freeze_norm_stats)
    remove_hooks([*params.values()])
    driver = Driver(setup, setup.timeline.start(), model)
    attach(driver, optimizer)
    driver.write_groups(optimizer)
    driver.attach_controls(optimizer)
    return optimizer


def _groups(decisions: Decisions, params: Params, runtime: Runtime) -> list[Group]:
    """A pipeline part has only the groups that it holds something of. If there is none, it has one that is empty."""
    infos, groups = decisions.inventory.params, []
    left_out = () if runtime.takes_frozen_parameters else decisions.timeline.never_trained
    for group in decisions.groups:
        own = {
            infos[at].name: params[at]
            for at in group.members
            if at in params and infos[at].name not in left_out
        }
        # torch would raise only in the first step.
        if group.settings.given.get("capturable") and is_torchs(group.settings.algorithm.cls):
            feature = str(group.settings.places["capturable"])
            refuse_unmet({feature: NEEDS["capturable"]}, lacks_of_parameters([*own.values()]))
        if own:
            groups.append(_group(group, own))
    return groups or [_group(decisions.groups[0], {})]


def _group(group: GroupDecision, params: Mapping[str, nn.Parameter]) -> Group:
    settings, options = group.settings, group.overrides
    traits = traits_of(settings.algorithm.cls, {**settings.given, **group.scaled}, settings.extra)
    members = {"params": [*params.values()], "param_names": [*params]}
    return (
        members | {"name": group.name, "optimizer": settings.algorithm.name} | traits.as_constructed(options)
    )


def _construct(decisions: Decisions, groups: list[Group]) -> tuple[Optimizer, Algorithms]:
    constructors = {
        name: (settings.algorithm.cls, settings.given)
        for name, settings in decisions.constructors.items()
        if any(group["optimizer"] == name for group in groups)
    }
    top = decisions.spec.settings
    try:
        members = {
            name: cls([group for group in groups if group["optimizer"] == name], **arguments)
            for name, (cls, arguments) in constructors.items()
        }
        lr = (top and top.options.get("lr")) or groups[0].get("lr", 0.0)
        optimizer = MixedOptimizer(groups, members, lr) if len(members) > 1 else members.popitem()[1]
    except Exception as error:
        raise decisions.spec.place.error(f"the optimizer refuses these groups: {error}") from error
    planned = {
        group["name"]: {key: value for key, value in group.items() if key not in RESERVED_GROUP_KEYS}
        for group in optimizer.param_groups
        if "name" in group
    }
    return optimizer, Algorithms(constructors, copy.deepcopy(planned))


def _layers(decisions: Decisions) -> dict[str, list[str]]:
    layers = defaultdict(list)
    for info in decisions.inventory.params:
        if info.name not in decisions.timeline.never_trained:
            for block in info.blocks:
                layers[block.path].append(info.name)
    return dict(layers)


def _elsewhere(decisions: Decisions, model: nn.Module, params: Params) -> frozenset[str]:
    owned = set(params.values())
    in_other_parts = [info.name for at, info in enumerate(decisions.inventory.params) if at not in params]
    return frozenset(in_other_parts + [name for name, p in named_parameters(model).items() if p not in owned])


def _pipeline(decisions: Decisions, part: nn.Module) -> Pipeline:
    trained = (
        info for info in decisions.inventory.params if info.name not in decisions.timeline.never_trained
    )
    names = {name: min(info.names) for info in trained for name in info.names}
    return Pipeline([group.name for group in decisions.groups], names, part)


def _flip(params: Sequence[nn.Parameter]) -> None:
    for param in params:
        param.requires_grad = not param.requires_grad
