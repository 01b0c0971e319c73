"""The driver, which owns an optimizer's `step`, `state_dict` and `load_state_dict`, and stays with its copies."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._checkpoint.checkpointer import Checkpointer
from optfactory._step.audit import ModelAudit
from optfactory._step.binding import bind
from optfactory._step.control import Control, Step
from optfactory._step.gradient_audit import GradientAudit
from optfactory._step.rate_audit import RateAudit, check_initial_rates
from optfactory._step.run import Run
from optfactory._step.scaling import Scaler
from optfactory._step.stages import Stages, Warmup
from optfactory._torch_private import (
    add_hook_tables,
    never_compiled,
    not_compiled_itself,
    step_without_hooks,
    with_step_hooks,
)
from optfactory.optim._shards import local_values, sum_over_shards

CONTROLS: Sequence[type[Control]] = (Stages, ModelAudit, GradientAudit, RateAudit, Warmup)
"""In the order of their `before`. Their `after` comes in the opposite order."""

_ATTRIBUTE = "_optfactory_driver"
_METHODS = ("step", "state_dict", "load_state_dict", "__reduce_ex__")


def driven(optimizer: Any) -> tuple[Optimizer, Driver]:
    """The optimizer that we built, from under Accelerate's or Lightning's wrapper, and its driver."""
    inner = optimizer
    while _ATTRIBUTE not in getattr(inner, "__dict__", ()):
        if not isinstance(inner := getattr(inner, "optimizer", None), Optimizer):
            raise TypeError(f"This {type(optimizer).__name__} was not made by optfactory.build_optimizer.")
    return inner, getattr(inner, _ATTRIBUTE)


class Driver:
    """It holds no reference to its optimizer, which passes itself to each call."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.checkpointer = Checkpointer(run)
        self._scaler = Scaler(run)
        self._controls = [control(run) for control in CONTROLS]

    def attach(self, optimizer: Optimizer) -> None:
        add_hook_tables(optimizer)
        vars(optimizer)[_ATTRIBUTE] = self
        functions = _step_function(type(optimizer)), state_dict, load_state_dict, __reduce_ex__  # type: ignore[arg-type]
        bind(
            optimizer,
            dict(zip(_METHODS, functions, strict=True)),
            functools.partial(check_initial_rates, self.run),
        )

    @not_compiled_itself
    def step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own_step = step_without_hooks(type(optimizer))
        closure = args[0] if args else kwargs.get("closure")
        if self._dcp_takes_step(optimizer):
            return None
        if closure is None and self._only_makes_state(optimizer):
            return own_step(optimizer, *args, **kwargs)
        with ExitStack() as cleanup:
            if due := self._due_controls():
                prepare = functools.partial(self._prepare, due, optimizer, cleanup)
                if not callable(closure):
                    prepare()
                elif args:
                    args = (_then(closure, prepare, cleanup), *args[1:])
                else:
                    kwargs = {**kwargs, "closure": _then(closure, prepare, cleanup)}
            result = own_step(optimizer, *args, **kwargs)
        self._finish(optimizer)
        return result

    @never_compiled
    def _dcp_takes_step(self, optimizer: Optimizer) -> bool:
        return self.checkpointer.dcp.takes_step(optimizer)

    @never_compiled
    def _only_makes_state(self, optimizer: Optimizer) -> bool:
        """Whether this is a first step with zero rates and zero gradients, as torchtitan takes before a load.

        The first step of a warm-up may have zero rates too, and one rank's share of its gradients may be zero.
        """
        groups = optimizer.param_groups
        if not self.run.is_new or any(group.get("lr") is None or group["lr"] for group in groups):
            return False
        params = [param for group in groups for param in group["params"]]
        grads = {param: local_values(param.grad) for param in params if param.grad is not None}
        present = sum_over_shards(params, dict.fromkeys(grads, 1.0))
        nonzero = sum_over_shards(params, {param: float(grad.any()) for param, grad in grads.items()})
        return any(present.values()) and not any(nonzero.values())

    @never_compiled
    def _due_controls(self) -> list[Control]:
        return [control for control in self._controls if control.is_due()]

    @never_compiled
    def _prepare(self, controls: Sequence[Control], optimizer: Optimizer, cleanup: ExitStack) -> None:
        step = Step(optimizer, cleanup)
        for control in controls:
            control.before(step)
        if step.scales:
            self._scaler.apply(optimizer, step.scales, cleanup)

    @never_compiled
    def _finish(self, optimizer: Optimizer) -> None:
        self.run.is_new = False
        self.run.steps_on_these_flags += 1
        for control in reversed(self._controls):
            control.after(optimizer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain data, without the model: a copy of an optimizer must not drag that along."""
        run = self.run
        saved = {field.name: getattr(run, field.name) for field in fields(run) if field.name != "model"}
        saved["factories"] = {
            name: (factory.cls, factory.arguments) for name, factory in run.factories.items()
        }
        saved["stages"] = {name: stage._asdict() for name, stage in run.stages.items()}
        saved["position"] = run.position and tuple(run.position)
        return _stable("_restore_driver"), (saved,)


def _then(closure: Callable[..., Any], prepare: Callable[[], None], cleanup: ExitStack) -> Callable[..., Any]:
    """The closure makes the gradients, so the controls follow it. It sees the groups as they usually are."""

    def closure_then_prepare(*args: Any, **kwargs: Any) -> Any:
        cleanup.close()
        loss = closure(*args, **kwargs)
        prepare()
        return loss

    return closure_then_prepare


# The optimizer's own methods. Each finds the driver on the optimizer, since a scheduler rebinds `step`.


@functools.cache
def _step_function(cls: type[Optimizer]) -> Callable[..., Any]:
    """torch's wrapper goes around the driver, so users' hooks fire once and see the usual groups."""

    @functools.wraps(step_without_hooks(cls), updated=())
    def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(optimizer, _ATTRIBUTE).step(optimizer, args, kwargs)

    step.__name__ = "step"
    return with_step_hooks(step)


@never_compiled
def state_dict(optimizer: Optimizer) -> StateDict:
    """The class's state dict, with a record in each group of which parameters have state."""
    return driven(optimizer)[1].checkpointer.state_dict(optimizer)


@never_compiled
def load_state_dict(optimizer: Optimizer, /, state_dict: StateDict, *args: Any, **kwargs: Any) -> Any:
    """Resume exactly, with state matched by name. On a `ConfigError` nothing has changed."""
    return driven(optimizer)[1].checkpointer.load_state_dict(optimizer, state_dict, *args, **kwargs)


def __reduce_ex__(optimizer: Optimizer, protocol: int) -> tuple[Any, ...]:
    """torch leaves an optimizer's other attributes out of a copy, which would lose the stages in silence."""
    reduced: Any = type(optimizer).__reduce_ex__(optimizer, max(protocol, 2))
    make, arguments, state, *rest = reduced
    if isinstance(state, dict):  # Some classes copy all their attributes.
        state = {key: value for key, value in state.items() if key not in (_ATTRIBUTE, *_METHODS)}
    return _stable("_restore_optimizer"), (getattr(optimizer, _ATTRIBUTE), make, arguments), state, *rest


def _stable(name: str) -> Any:
    """A function of `_pickles`, by the name under which pickles will look for it."""
    return getattr(sys.modules["optfactory"], name)
