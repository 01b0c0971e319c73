"""The driver, which owns an optimizer's `step`, `state_dict` and `load_state_dict`, and stays with its copies."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._checkpoint.checkpointer import Checkpointer
from optfactory._step.audit import ModelAudit
from optfactory._step.binding import bind
from optfactory._step.control import Control, Step
from optfactory._step.gradient_audit import GradientAudit
from optfactory._step.gradients import Clipping, NonFiniteGuard
from optfactory._step.meshes import MeshSplit
from optfactory._step.monitor import Monitor
from optfactory._step.rate_audit import RateAudit, check_initial_rates
from optfactory._step.rows import Rows
from optfactory._step.run import Run
from optfactory._step.scaling import Scaler
from optfactory._step.schedule import Schedule
from optfactory._step.stages import Resting, StageRates
from optfactory._torch_private import (
    add_hook_tables,
    called_by_dcp,
    hooks_set_aside,
    never_compiled,
    not_compiled_itself,
    step_without_hooks,
    with_step_hooks,
)
from optfactory.optim._base import has_known_state, refuse_capture
from optfactory.optim._shards import local_values, sum_over_shards

CONTROLS: Sequence[type[Control]] = (
    Resting,
    ModelAudit,
    GradientAudit,
    RateAudit,
    Rows,
    NonFiniteGuard,
    Monitor,
    Clipping,
    Schedule,
    StageRates,
    MeshSplit,
)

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
        Optimizer.register_state_dict_post_hook(optimizer, self.checkpointer.after_class_saved)
        Optimizer.register_load_state_dict_post_hook(optimizer, self.checkpointer.after_class_loaded)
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
        due = self._due_controls(optimizer, closure)
        if due is None:
            return None if called_by_dcp() else own_step(optimizer, *args, **kwargs)
        if not due:
            result = own_step(optimizer, *args, **kwargs)
            self._finish(optimizer, ())
            return result
        step = Step(optimizer, self.run)
        try:
            with step.cleanup:
                if not callable(closure):
                    self._prepare(due, step, None)
                elif args:
                    args = (functools.partial(self._evaluate, closure, due, step), *args[1:])
                else:
                    kwargs = {**kwargs, "closure": functools.partial(self._evaluate, closure, due, step)}
                result = own_step(optimizer, *args, **kwargs)
            self._finish(optimizer, step.when_done)
        except _SkippedError as skipped:
            return skipped.args[0]
        finally:
            step.when_done.clear()
        return result

    @never_compiled
    def _due_controls(self, optimizer: Optimizer, closure: object) -> list[Control] | None:
        """None for a step that is taken only to make the state, and is no step of the run."""
        if self.checkpointer.dcp.takes_step(optimizer):
            return None
        if self.run.is_new and closure is None and self._only_makes_state(optimizer):
            return None
        if self.run.stages or self.run.timeline.counts_steps:
            refuse_capture("A step with stages, a schedule, monitoring or skipping")
        if self.run.awaits_length:
            raise RuntimeError(
                "This optimizer waits for the length of the run. Give Composer's Trainer algorithms=[StagedTraining()]."
            )
        return [control for control in self._controls if control.is_due()]

    def _only_makes_state(self, optimizer: Optimizer) -> bool:
        """Whether this is a first step with zero rates and zero gradients, as torchtitan takes before a load.

        The first step of a warm-up may have zero rates too, and one rank's share of its gradients may be zero.
        """
        groups = optimizer.param_groups
        if any(group.get("lr") is None or group["lr"] for group in groups):
            return False
        params = [param for group in groups for param in group["params"]]
        grads = {param: local_values(param.grad) for param in params if param.grad is not None}
        present = sum_over_shards(params, dict.fromkeys(grads, 1.0))
        nonzero = sum_over_shards(params, {param: float(grad.any()) for param, grad in grads.items()})
        return any(present.values()) and not any(nonzero.values())

    def _evaluate(
        self, closure: Callable[..., Any], due: Sequence[Control], step: Step, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The closure makes the gradients, so the controls follow it. It sees the groups as they usually are."""
        step.cleanup.close()
        loss = closure(*args, **kwargs)
        self._prepare(due, step, loss)
        return loss

    @never_compiled
    def _prepare(self, due: Sequence[Control], step: Step, loss: Any) -> None:
        step.take_gradients()
        for control in due:
            control.before(step)
            if step.is_skipped:
                raise _SkippedError(loss)
        if step.scales or step.rows or step.meshes:
            self._scaler.apply(step)

    @never_compiled
    def _finish(self, optimizer: Optimizer, callbacks: Sequence[Callable[[], None]]) -> None:
        for callback in reversed(callbacks):
            callback()
        self.run.count_step(optimizer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain data, without the model: a copy of an optimizer must not drag that along."""
        run = self.run
        saved = {field.name: getattr(run, field.name) for field in fields(run) if field.name != "model"}
        saved["factories"] = {
            name: (factory.cls, factory.arguments) for name, factory in run.factories.items()
        }
        saved["timeline"] = run.timeline.plain()
        saved["position"] = run.position and tuple(run.position)
        return _stable("_restore_driver"), (saved,)


class _SkippedError(Exception):
    """Leaves the class's step from inside its closure, with the loss."""


# The optimizer's own methods. Each finds the driver on the optimizer, since a scheduler rebinds `step`.


@functools.cache
def _step_function(cls: type[Optimizer]) -> Callable[..., Any]:
    """torch's wrapper goes around the driver, so users' hooks fire once and see the usual groups."""

    # A base class has that wrapper too, so `super().step()` would run them again.
    has_base_with_step = (
        not has_known_state(cls)
        and sum("step" in vars(base) for base in cls.__mro__ if base is not Optimizer) > 1
    )

    @functools.wraps(step_without_hooks(cls), updated=())
    def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        driver = getattr(optimizer, _ATTRIBUTE)
        if not has_base_with_step:
            return driver.step(optimizer, args, kwargs)
        with hooks_set_aside(optimizer, "step"):
            return driver.step(optimizer, args, kwargs)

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
