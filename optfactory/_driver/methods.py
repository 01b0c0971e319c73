"""The methods that `build_optimizer` sets on an optimizer. Each finds the driver there, since they get rebound."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._audits.rates import check_initial_rates
from optfactory._checkpoint.record import HAS_STATE
from optfactory._driver import checkpointing, record  # noqa: F401  # Importing record makes a driver picklable.
from optfactory._driver.binding import bind
from optfactory._driver.driver import Driver
from optfactory._runtime.ranks import sum_over_shards
from optfactory._torch_private import (
    add_hook_tables,
    hooks_set_aside,
    never_compiled,
    not_compiled_itself,
    step_without_hooks,
    with_step_hooks,
)
from optfactory.optim._groups import entries, set_trainable
from optfactory.optim._memory import require_memory
from optfactory.optim._shards import local_values

_ATTRIBUTE = "_optfactory_driver"
_METHODS = ("step", "state_dict", "load_state_dict", "__reduce_ex__")


def attach(driver: Driver, optimizer: Optimizer) -> None:
    add_hook_tables(optimizer)
    vars(optimizer)[_ATTRIBUTE] = driver
    Optimizer.register_state_dict_post_hook(optimizer, _after_class_saved)
    Optimizer.register_load_state_dict_post_hook(optimizer, _after_class_loaded)
    functions = _step_function(type(optimizer)), state_dict, load_state_dict, __reduce_ex__  # type: ignore[arg-type]
    bind(optimizer, dict(zip(_METHODS, functions, strict=True)), _on_new_scheduler)


def attach_to_copy(driver: Driver, optimizer: Optimizer) -> None:
    """A copy that is made inside `all_stages_trainable` is outside that block, once it has its parameters."""

    def set_state(state: Any) -> None:
        del vars(optimizer)["__setstate__"]
        optimizer.__setstate__(state)
        if not driver.forcing:
            for name, param, _ in entries(optimizer):
                if name in driver.plan.frozen:
                    set_trainable(param, False)
        driver.attach_controls(optimizer)

    attach(driver, optimizer)
    vars(optimizer)["__setstate__"] = set_state


def driven(optimizer: Any) -> tuple[Optimizer, Driver]:
    """The optimizer that we built, from under Accelerate's or Lightning's wrapper, and its driver."""
    inner = optimizer
    while _ATTRIBUTE not in getattr(inner, "__dict__", ()):
        if not isinstance(inner := getattr(inner, "optimizer", None), Optimizer):
            raise TypeError(f"This {type(optimizer).__name__} was not made by optfactory.build_optimizer.")
    return inner, getattr(inner, _ATTRIBUTE)


@functools.cache
def _step_function(cls: type[Optimizer]) -> Callable[..., Any]:
    """torch's wrapper goes around the driver, so users' hooks fire once and see the usual groups."""
    # A base class has that wrapper too, so `super().step()` would run them again.
    steps = {
        inspect.unwrap(vars(base)["step"])
        for base in cls.__mro__[:-1]
        if "step" in vars(base) and base is not Optimizer
    }

    @functools.wraps(step_without_hooks(cls), updated=())
    def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if len(steps) == 1:
            return _step(optimizer, args, kwargs)
        with hooks_set_aside(optimizer, "step"):
            return _step(optimizer, args, kwargs)

    step.__name__ = "step"
    return with_step_hooks(step)


@not_compiled_itself
def _step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    driver = getattr(optimizer, _ATTRIBUTE)
    if _is_step_of_the_run(driver, optimizer, args[0] if args else kwargs.get("closure")):
        return driver.step(optimizer, *args, **kwargs)
    return None


@never_compiled
def _is_step_of_the_run(driver: Driver, optimizer: Optimizer, closure: object) -> bool:
    """Checkpointers step a new optimizer only to have it make its state. Such a step is taken here, and not counted."""
    if driver.dcp.takes_step(optimizer, driver.setup, driver.all_stages_trainable):
        return False
    if (
        closure is None
        and not (driver.progress.steps or driver.progress.stage_step or driver.has_begun_step)
        and _moves_nothing(optimizer)
    ):
        step_without_hooks(type(optimizer))(optimizer)
        return False
    return True


def _moves_nothing(optimizer: Optimizer) -> bool:
    """Whether all learning rates and gradients are zero, as in the step that torchtitan takes before a load.

    The first step of a warm-up may have zero rates too, and one rank's shard of its gradients may be zero.
    """
    groups = optimizer.param_groups
    params = [param for group in groups for param in group["params"]]
    if not params or any(group.get("lr") is None or group["lr"] for group in groups):
        return False
    require_memory(optimizer)
    grads = [None if param.grad is None else local_values(param.grad) for param in params]
    by_device = defaultdict(list)
    for grad in grads:
        if grad is not None:
            by_device[grad.device].append(grad.any())
    is_nonzero = any(torch.stack(flags).any() for flags in by_device.values())
    local = torch.tensor(
        [(grad is not None, is_nonzero) for grad in grads], dtype=torch.float32, device="cpu"
    )
    present, nonzero = sum_over_shards(local, params).sum(0)
    return bool(present and not nonzero)


@never_compiled
def state_dict(optimizer: Optimizer) -> StateDict:
    """The class's state dict, with a record in each group of which parameters have state."""
    return checkpointing.save(driven(optimizer)[1], optimizer)


@never_compiled
def load_state_dict(optimizer: Optimizer, /, state_dict: StateDict, *args: Any, **kwargs: Any) -> Any:
    """Resume exactly, with state matched by name. If it raises, nothing has changed."""
    return checkpointing.load_exactly(driven(optimizer)[1], optimizer, state_dict, *args, **kwargs)


def __reduce_ex__(optimizer: Optimizer, protocol: int) -> tuple[Any, ...]:
    """torch leaves an optimizer's other attributes out of a copy, which would lose the stages in silence."""
    getattr(optimizer, _ATTRIBUTE).dcp.end()
    reduced: Any = type(optimizer).__reduce_ex__(optimizer, max(protocol, 2))
    make, arguments, state, *rest = reduced
    if isinstance(state, dict):  # Some classes copy all their attributes.
        state = {key: value for key, value in state.items() if key not in (_ATTRIBUTE, *_METHODS)}
    restore = sys.modules["optfactory"]._restore_optimizer
    return restore, (getattr(optimizer, _ATTRIBUTE), make, arguments), state, *rest


def _on_new_scheduler(optimizer: Optimizer) -> None:
    driver = getattr(optimizer, _ATTRIBUTE)
    if not driver.progress.steps and not driver.last_load:
        driver.auditor.report(check_initial_rates(driver.view(optimizer)))


def _after_class_saved(optimizer: Optimizer, saved: StateDict) -> None:
    checkpointing.after_class_saved(driven(optimizer)[1], optimizer, saved)


def _after_class_loaded(optimizer: Optimizer) -> None:
    if optimizer.param_groups[0].get(HAS_STATE):  # The driver's own load leaves this key empty.
        checkpointing.resume_from_groups(driven(optimizer)[1], optimizer)


# A class that pickles all its attributes names its hooks, and `_pickles` knows where these two are.
_after_class_saved.__module__ = _after_class_loaded.__module__ = "optfactory"
