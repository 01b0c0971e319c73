"""Assertions for unit-testing which parameters a config puts where."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from optfactory._algorithms.catalog import find_algorithm
from optfactory._algorithms.traits import traits_of
from optfactory._api import Config, plan_optimizer
from optfactory._checkpoint.settings import plain
from optfactory._explain import snapshot
from optfactory._explain.folding import fold
from optfactory._explain.plan import Plan, PlannedGroup
from optfactory._model.inventory import named_parameters
from optfactory._model.parts import Model, as_module
from optfactory._problems import Place, count, printable
from optfactory.optim._mixed import member_for

__all__ = ["assert_equivalent", "assert_groups", "assert_plan_snapshot"]

_ONLY_SPEED = ("foreach", "fused", "backend")
_UPDATE_VARIABLE = "OPTFACTORY_UPDATE_SNAPSHOTS"
_TO_UPDATE = f"To accept this plan, run the test once with {_UPDATE_VARIABLE}=1."


def assert_groups(model: nn.Module, cfg: Config, expected: Mapping[str, str | None]) -> None:
    """Check which group each named parameter lands in. The model is not changed.

    Args:
        model: The model. It may be on the meta device.
        cfg: The config, as for `build_optimizer`.
        expected: A group's name for each parameter to check. `"frozen"` expects a parameter that is frozen at
            the first step, and None one that `drop_frozen` leaves out.

    Raises:
        AssertionError: A parameter is somewhere else, or does not exist. The message lists each one.
        ConfigError: The config is invalid or does not fit the model.

    Example:
        >>> from torch import nn
        >>> from optfactory.testing import assert_groups
        >>> config = {"name": "adamw", "param_groups": [{"role": "no_decay", "weight_decay": 0}]}
        >>> assert_groups(nn.Linear(4, 2), config, {"weight": "default", "bias": "no_decay"})
    """
    __tracebackhide__ = True
    plan = plan_optimizer(model, cfg)
    is_a_name = any(group.name == "frozen" for group in plan.groups)
    faults = []
    for name, wanted in expected.items():
        try:
            reason = plan.why(name)
        except KeyError as error:
            faults.append(error.args[0])
            continue
        if wanted == "frozen" and not is_a_name:
            if not reason.frozen_by:
                faults.append(f"{name}: expected frozen, but it trains in {reason.group!r}")
        elif reason.group != wanted:
            rules = dict.fromkeys([reason.rule or "", *reason.given_by.values()])
            how = f"by {' and '.join(rules)}" if reason.rule else "no rule selects it"
            lost = f", ahead of {', '.join(reason.lost)}" if reason.lost else ""
            faults.append(f"{name}: expected {wanted!r}, found {reason.group!r} ({how}{lost})")
    if faults:
        raise AssertionError(
            "\n  ".join(["Parameters are not where they were expected:", *map(printable, faults)])
        )


def assert_equivalent(model: Model, cfg: Config, optimizer: Optimizer) -> None:
    """Check that a config gives each parameter the class and the settings that it has in your own optimizer.

    The order and the number of groups do not matter. Schedules, stages and clipping are not compared. The model is
    not changed.

    Args:
        model: The model that `optimizer` was built for.
        cfg: The config, as for `build_optimizer`.
        optimizer: The optimizer to compare with. A parameter counts as frozen there if it is in no group, or
            does not require a gradient.

    Raises:
        AssertionError: They differ. The message lists each difference.
        ConfigError: The config is invalid or does not fit the model.

    Example:
        >>> import torch
        >>> from optfactory.testing import assert_equivalent
        >>> model = torch.nn.Linear(4, 2, bias=False)
        >>> old = torch.optim.AdamW(model.parameters(), lr=0.1)
        >>> assert_equivalent(model, {"name": "adamw", "lr": 0.2}, old)
        Traceback (most recent call last):
        AssertionError: The config and the optimizer differ:
          weight: lr is 0.2 in the config, 0.1 in the optimizer
    """
    __tracebackhide__ = True
    plan, params = plan_optimizer(model, cfg), named_parameters(as_module(model))
    theirs = {param: group for group in optimizer.param_groups for param in group["params"]}
    ours = {name: group for group in plan.groups for name in group.param_names}
    trained = {*plan.trainable, *(name for stage in plan.stages for name in stage.trainable)}
    faults = []
    for name in (*plan.trainable, *plan.frozen):
        group = theirs.get(params[name]) if params[name].requires_grad else None
        if group is not None and name in trained:
            faults += [(name, fault) for fault in _differences(ours[name], group, optimizer)]
        elif group is not None or name in trained:
            faults.append(
                (
                    name,
                    f"{'trains' if name in trained else 'is frozen'} in the config, and not in the optimizer",
                )
            )
    by_row = {name for of_stage in plan._rows.values() for name in of_stage}
    faults += [(name, "its rows are not all treated alike in the config") for name in sorted(by_row)]
    lines = [f"{name}: {fault}" for name, fault in fold(faults)]
    if strays := len(theirs.keys() - set(params.values())):
        lines.append(f"the optimizer holds {count(strays, 'tensor')} that the model lacks")
    if lines:
        raise AssertionError("\n  ".join(["The config and the optimizer differ:", *map(printable, lines)]))


def _differences(planned: PlannedGroup, group: Mapping[str, Any], optimizer: Optimizer) -> Iterator[str]:
    # A class of the same name from llm-foundry or Composer is the same algorithm.
    cls = find_algorithm(planned.optimizer, Place()).cls
    wanted = cls.__name__
    found = type(member_for(optimizer, dict(group))).__name__
    if wanted != found:
        yield f"{wanted} in the config, {found} in the optimizer"
        return
    # A scheduler may have moved lr already, and timm keeps its layer decay beside it.
    rate = group.get("initial_lr", group.get("lr"))
    settings = {**group, "lr": rate and rate * group.get("lr_scale", 1)}
    for key, value in traits_of(cls, planned.options, {}).as_constructed(planned.options).items():
        if key not in settings or key in _ONLY_SPEED:
            continue
        mine, other = plain(value), plain(settings[key])
        if mine != other and not (
            isinstance(mine, float) and isinstance(other, float) and math.isclose(mine, other, rel_tol=1e-6)
        ):
            yield f"{key} is {mine!r} in the config, {other!r} in the optimizer"


def assert_plan_snapshot(plan: Plan, path: str | os.PathLike[str], *, update: bool = False) -> None:
    """Compare a plan with a JSON file of its groups, options, frozen parameters, stages and schedule.

    Args:
        plan: The result of `plan_optimizer`.
        path: The snapshot. If it is missing it is written, unless the environment variable `CI` is set.
        update: Write the snapshot instead of comparing. `OPTFACTORY_UPDATE_SNAPSHOTS=1` does the same.

    Raises:
        AssertionError: The plan has changed, or the snapshot is damaged, or it is missing where `CI` is set.

    Example:
        >>> from torch import nn
        >>> from optfactory import plan_optimizer
        >>> from optfactory.testing import assert_plan_snapshot
        >>> model = nn.Linear(4, 2)
        >>> assert_plan_snapshot(plan_optimizer(model, {"name": "sgd", "lr": 0.1}), "plan.json", update=True)
        >>> assert_plan_snapshot(plan_optimizer(model, {"name": "sgd", "lr": 0.2}), "plan.json")
        Traceback (most recent call last):
        AssertionError: The plan differs from plan.json:
          group default: lr 0.1 -> 0.2
        ...
    """
    __tracebackhide__ = True
    path, current = Path(path), snapshot.of(plan)
    if update or _is_set(_UPDATE_VARIABLE) or not (path.exists() or _is_set("CI")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(current, indent=1) + "\n", encoding="utf-8")
    elif not path.exists():
        raise AssertionError(f"{path} does not exist. {_TO_UPDATE}")
    elif changes := _compare(path, current):
        raise AssertionError(
            "\n  ".join([f"The plan differs from {path}:", *map(printable, changes)]) + f"\n{_TO_UPDATE}"
        )


def _compare(path: Path, current: Mapping[str, Any]) -> list[str]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] == snapshot.FORMAT and saved["version"] > snapshot.VERSION:
            return [f"it has format version {saved['version']}, which needs a later optfactory"]
        return list(snapshot.changes(saved, current))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        return [f"it is not a whole plan snapshot ({type(error).__name__}: {error})"]


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false")
