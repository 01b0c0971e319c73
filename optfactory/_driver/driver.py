"""The driver takes an optimizer through its run: `step()` is `update`, and then `advance`."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optfactory._audits.audit import View
from optfactory._audits.auditor import Auditor
from optfactory._checkpoint.dcp import KEYS_IN_LIVE_GROUPS, DcpSession
from optfactory._checkpoint.progress import SavedProgress, control_keys, count_keys, stage_keys
from optfactory._checkpoint.schedulers import realign_schedulers
from optfactory._controls.control import Control, SkipStep, Step, control_class
from optfactory._driver.begun_step import BegunStep
from optfactory._driver.features import needs_of, refuse_what_lacks
from optfactory._driver.flags import rename_replaced, set_flags
from optfactory._driver.norm_statistics import hold_new_norms
from optfactory._driver.rates import refuse_second_scheduler, write_rates
from optfactory._driver.rows import take_rows
from optfactory._driver.update import arrange_update
from optfactory._model.inventory import named_parameters
from optfactory._problems import some, warn
from optfactory._runtime.discovery import find_unshared, lacks_in_backward, lacks_in_step
from optfactory._runtime.needs import Capability
from optfactory._runtime.ranks import Unshared
from optfactory._setup import Setup
from optfactory._timeline.progress import Progress
from optfactory._torch_private import never_compiled, not_compiled_itself, step_without_hooks
from optfactory.optim._base import BaseOptimizer, refuse_capture
from optfactory.optim._groups import entries
from optfactory.optim._mixed import member_for

_MOST_SKIPS_IN_A_ROW = 100


class Driver:
    """It holds no reference to its optimizer, which passes itself to each call. Only its methods change it."""

    def __init__(self, setup: Setup, progress: Progress, model: nn.Module | None = None) -> None:
        self.model, self.progress = model, progress
        self.controls: dict[str, Control] = {}
        self.auditor, self.dcp = Auditor(), DcpSession(model)
        self.last_load: SavedProgress | None = None
        """What a checkpoint held, from its load until the next step."""
        self.forcing = 0
        """How many `all_stages_trainable` blocks are open."""
        self._written_rates: dict[str, float] = {}
        self._unshared: Unshared | None = None
        self._begun: BegunStep | None = None
        self._take_setup(setup)

    def _take_setup(self, setup: Setup) -> None:
        self.setup, self.plan = setup, setup.timeline.at(self.progress, setup.length)
        self.controls = {
            key: self.controls.get(key) or control_class(key)(v) for key, v in setup.controls.items()
        }
        needs = frozenset[Capability]().union(*needs_of(setup).values())
        self._runs_python_in_each_step = bool(setup.timeline.stages) or Capability.ONE_CALL_A_STEP in needs
        self._needs = needs

    @property
    def has_begun_step(self) -> bool:
        """Whether `update` has been called since the last step."""
        return self._begun is not None

    @property
    def counts_steps(self) -> bool:
        """Whether a checkpoint needs the counts of steps and skips."""
        timeline, controls = self.setup.timeline, self.controls.values()
        return (
            timeline.is_scheduled
            or bool(timeline.curves)
            or any(control.counts_steps for control in controls)
        )

    # The step.

    @not_compiled_itself
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """The arguments are those of the class's own step."""
        if self._begun or Capability.FINAL_GRADIENTS in self._needs:
            return self._step_what_is_left(optimizer, args[0] if args else kwargs.get("closure"))
        step = self._begin(optimizer)
        try:
            result = self._update(step, args, kwargs)
        except SkipStep as skip:
            self._count_skip(optimizer, skip)
            return step.loss
        self._finish(step)
        return result

    @never_compiled
    def update(self, optimizer: Optimizer, params: Sequence[Tensor]) -> None:
        """Move only these parameters, as the coming step would. `step` then moves the others."""
        if self._begun is None:
            if self.auditor.age == 0:
                refuse_what_lacks(self.setup, lacks_in_backward([*params, *_params(optimizer)]))
            self._begin(optimizer)
            self.auditor.before_step(functools.partial(self.view, optimizer))
            self._begun = BegunStep(optimizer)
        if params:
            with self._begun.only(optimizer, params):
                self._update(self._new_step(optimizer), (), {})

    @never_compiled
    def _step_what_is_left(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.update(optimizer, [param for param in _params(optimizer) if param.grad is not None])
        assert self._begun
        findings = self._begun.finish(optimizer)
        self._finish(self._new_step(optimizer))
        self.auditor.report(findings)
        return loss

    @never_compiled
    def advance(self, optimizer: Optimizer) -> None:
        """Count a step. The next stage may begin here."""
        self.auditor.age, self.last_load, self._begun = self.auditor.age + 1, None, None
        self.move_to(optimizer, self.setup.timeline.advance(self.progress, self.setup.length))

    @never_compiled
    def _begin(self, optimizer: Optimizer) -> Step:
        if self._runs_python_in_each_step:
            refuse_capture("A step with stages, a schedule, monitoring or skipping")
        if self.setup.runtime.not_ready:
            raise RuntimeError(self.setup.runtime.not_ready)
        if self.auditor.age == 0:
            self._catch_up(optimizer)
        self._enforce_rates(optimizer)  # L-BFGS reads them before it calls its closure.
        return self._new_step(optimizer)

    def _new_step(self, optimizer: Optimizer) -> Step:
        kept = self._begun.kept if self._begun else {}
        return Step(optimizer, self.setup, self.progress, self.plan, self._unshared, kept)

    @not_compiled_itself
    def _update(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known = len(step.optimizer.state)
        states = [copy.deepcopy(control.state) if control.state else {} for control in self.controls.values()]
        try:
            with step.cleanup:
                if not callable(closure := args[0] if args else kwargs.get("closure")):
                    self._prepare(step, None)
                elif args:
                    args = (functools.partial(self._evaluate, closure, step), *args[1:])
                else:
                    kwargs = {**kwargs, "closure": functools.partial(self._evaluate, closure, step)}
                result = step_without_hooks(type(step.optimizer))(step.optimizer, *args, **kwargs)
        except SkipStep:
            raise
        except Exception:
            _forget_new_state(step.optimizer, known)
            for control, state in zip(self.controls.values(), states, strict=True):
                control.state = state
            raise
        self._after_update(step)
        return result

    def _evaluate(self, closure: Callable[..., Any], step: Step, /, *args: Any, **kwargs: Any) -> Any:
        """The closure makes the gradients, so the controls follow it. It sees the groups as they usually are."""
        step.cleanup.close()
        loss = closure(*args, **kwargs)
        self._enforce_rates(step.optimizer)
        self._prepare(step, loss)
        return loss

    @never_compiled
    def _prepare(self, step: Step, loss: Any) -> None:
        optimizer, plan = step.optimizer, step.plan
        step.take_gradients(loss)
        if self.forcing:  # Frozen parameters then have gradients, but must not move.
            for name, param, _ in entries(optimizer):
                if name in plan.frozen:
                    param.grad = None
        if step.evaluation == 1:
            view = functools.partial(self.view, optimizer)
            if not self._begun:
                self.auditor.before_step(view)
            self.auditor.before_update(view)
        # An update of some parameters need not hold those that have rows.
        elsewhere = plan.rows.keys() if self._begun else self.setup.elsewhere
        rows = take_rows(optimizer, plan.rows, elsewhere) if plan.rows else {}
        for control in self.controls.values():
            control.before(step)
        arrange_update(step, rows)

    @never_compiled
    def _after_update(self, step: Step) -> None:
        for control in self.controls.values():
            control.after(step)

    @never_compiled
    def _finish(self, step: Step) -> None:
        findings = self.auditor.after_step(functools.partial(self.view, step.optimizer))
        for control in self.controls.values():
            control.finish(step)
        if self.auditor.age == 0:  # Lazy parameters exist by now, and replaced ones are known.
            self.attach_controls(step.optimizer)
        self.advance(step.optimizer)
        self.auditor.report(findings)

    @never_compiled
    def _count_skip(self, optimizer: Optimizer, skip: SkipStep) -> None:
        if skip.cause is None:
            return
        self.move_to(optimizer, self.progress.skipped())
        if (skips := self.progress.skipped_in_a_row) >= _MOST_SKIPS_IN_A_ROW:
            raise RuntimeError(
                f"{skip.cause()}, and {skips} steps in a row have been skipped. "
                "Check the data and the weights, and that zero_grad() is called after a skipped step too."
            ) from None

    @never_compiled
    def _enforce_rates(self, optimizer: Optimizer) -> None:
        if self.setup.timeline.is_scheduled:
            refuse_second_scheduler(optimizer.param_groups, self._written_rates)
        self._write_plan(optimizer)

    def _write_plan(self, optimizer: Optimizer) -> None:
        if self.setup.timeline.is_scheduled:
            self._written_rates = write_rates(optimizer.param_groups, self.plan)
        if self.plan.options:
            for group in optimizer.param_groups:
                group.update(self.plan.options.get(group.get("name", ""), ()))

    def _catch_up(self, optimizer: Optimizer) -> None:
        """Between a build or a load and the next step, other code wraps the model and restores its schedulers."""
        self.refresh_names(optimizer)
        refuse_what_lacks(self.setup, lacks_in_step(optimizer))
        # DeepSpeed's ZeRO shows a step only one of the groups.
        if self.last_load and len(optimizer.param_groups) >= len(self.setup.algorithms.planned_options):
            realign_schedulers(optimizer)
        if self.model is not None and self.setup.holds_norm_statistics:
            hold_new_norms(self.model, {entry.param for entry in entries(optimizer)})
        if Capability.GLOBAL_NORM in self._needs:
            trained = [param for name, param, _ in entries(optimizer) if self.setup.trains(name, param)]
            self._unshared = find_unshared(trained, self.model)

    def attach_controls(self, optimizer: Optimizer) -> None:
        for control in self.controls.values():
            control.attach(optimizer, self.model, functools.partial(Driver.update, weakref.proxy(self)))

    def view(self, optimizer: Optimizer) -> View:
        return View(optimizer, self.model, self.setup, self.progress, self.auditor.age, self._unshared)

    # Progress.

    def move_to(self, optimizer: Optimizer, progress: Progress) -> None:
        """Bring the flags and the groups in line with `progress`."""
        was = self.progress.stage, self.plan.frozen
        self.progress, self.plan = progress, self.setup.timeline.at(progress, self.setup.length)
        if was != (progress.stage, self.plan.frozen):
            self.apply_flags(optimizer)
        self.write_groups(optimizer)

    def go_on_with(
        self, optimizer: Optimizer, setup: Setup, progress: Progress, load: SavedProgress | None
    ) -> None:
        """After a load, or once a trainer has stated its runtime anew."""
        self.progress, self.last_load = setup.timeline.settle(progress, setup.length), load
        self._take_setup(setup)
        self._begun = None
        self.apply_flags(optimizer)
        self.auditor.age = 0
        self.write_groups(optimizer)

    def write_groups(self, optimizer: Optimizer) -> None:
        """The groups hold all that a resume needs, and the options of the coming step."""
        timeline, counts_steps = self.setup.timeline, self.counts_steps
        keys = control_keys({key: control.state for key, control in self.controls.items() if control.state})
        keys |= stage_keys(self.progress) if timeline.stages else {}
        keys |= count_keys(self.progress) if counts_steps else {}
        if keys:
            for group in optimizer.param_groups:
                group.update(KEYS_IN_LIVE_GROUPS | keys)
                if counts_steps:
                    group["run_schedule"] = self.setup.schedules_in_words.get(group.get("name", ""), "")
        self._write_plan(optimizer)

    # Flags.

    def apply_flags(self, optimizer: Optimizer) -> None:
        """The audits then look at the next steps as they do at a run's first."""
        if self.setup.timeline.stages:
            self.refresh_names(optimizer)
            set_flags(optimizer, self.model, self.setup, self.plan.frozen, bool(self.forcing))
            self.auditor.age = 0
        self.attach_controls(optimizer)

    @contextmanager
    def all_stages_trainable(self, optimizer: Optimizer) -> Iterator[None]:
        self.forcing += 1
        try:
            self.apply_flags(optimizer)
            yield
        finally:
            self.forcing -= 1
            self.apply_flags(optimizer)

    def refresh_names(self, optimizer: Optimizer) -> Collection[str]:
        """Follow a trainer that has replaced modules. Returns all the model's names."""
        live = {} if self.model is None else named_parameters(self.model)
        timeline = self.setup.config_timeline
        if rename_replaced(optimizer, live):
            set_flags(optimizer, self.model, self.setup, self.plan.frozen, bool(self.forcing))
            if thawed := [
                n for n, p, _ in entries(optimizer) if n in timeline.never_trained and p.requires_grad
            ]:
                timeline = replace(timeline, never_trained=timeline.never_trained.difference(thawed))
                self._take_setup(replace(self.setup, config_timeline=timeline))
                warn(
                    f"These frozen parameters have been replaced by trainable ones, which will train: {some(thawed)}. "
                    "Replace modules before the optimizer is built."
                )
        return live


def _params(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _forget_new_state(optimizer: Optimizer, known: int) -> None:
    """Our classes make a parameter's state before they check its first step.

    The state of other classes stays, since they may have updated the weight already.
    """
    new = set(list(optimizer.state)[known:])
    for _, param, group in entries(optimizer):
        if param in new and isinstance(member_for(optimizer, group), BaseOptimizer):
            del optimizer.state[param]
