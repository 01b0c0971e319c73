"""One save and one load, from the user's hooks to the class's own method and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._algorithms.trial import small_tensor
from optfactory._checkpoint import dcp
from optfactory._checkpoint.by_name import LoadReport, fit_by_name
from optfactory._checkpoint.exact import fit_exactly
from optfactory._checkpoint.fitting import load_fitted
from optfactory._checkpoint.progress import SavedProgress, check_stage, read_control_state, steps_in_state
from optfactory._checkpoint.record import CHECKPOINT, HAS_STATE
from optfactory._checkpoint.saving import add_records, is_torchs_format
from optfactory._driver.driver import Driver
from optfactory._driver.rates import base_rates, set_rate
from optfactory._driver.resume_warnings import check_resumed_run
from optfactory._problems import warn
from optfactory._torch_private import hooks_set_aside
from optfactory.optim._groups import entries, is_named
from optfactory.optim._mixed import member_for


def save(driver: Driver, optimizer: Optimizer) -> StateDict:
    with hooks_set_aside(optimizer, "state_dict") as (pre_hooks, post_hooks):
        for hook in pre_hooks:
            hook(optimizer)
        driver.refresh_names(optimizer)
        saved = driver.dcp.state_dict(optimizer, driver.setup)
        for hook in post_hooks:
            saved = hook(optimizer, saved) or saved
    return saved


def load_exactly(driver: Driver, optimizer: Optimizer, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    with _loading(driver, optimizer, state_dict) as state_dict:
        names = driver.refresh_names(optimizer)
        has_own_format = not is_torchs_format(state_dict) and not is_torchs_format(
            type(optimizer).state_dict(optimizer)
        )
        if has_own_format or not all(group["params"] and is_named(group) for group in optimizer.param_groups):
            result = type(optimizer).load_state_dict(optimizer, state_dict, *args, **kwargs)
            resume_from_groups(driver, optimizer)
            return result
        checkpoint = driver.dcp.read(state_dict, optimizer, names)
        fitted, has_other_rates = fit_exactly(checkpoint, optimizer, driver.setup)
        check_stage(state_dict["param_groups"][0], driver.setup.timeline, driver.progress.stage)
        result = load_fitted(optimizer, driver.setup.algorithms, fitted, *args, **kwargs)
        _resume(driver, optimizer, state_dict, is_exact=True, takes_rates=has_other_rates)
        return result


def load_by_name(driver: Driver, optimizer: Optimizer, state_dict: Any, step: int | None) -> LoadReport:
    with _loading(driver, optimizer, state_dict) as state_dict:
        checkpoint = driver.dcp.read(state_dict, optimizer, driver.refresh_names(optimizer))
        fitted, report = fit_by_name(checkpoint, optimizer, driver.setup)
        load_fitted(optimizer, driver.setup.algorithms, fitted)
        _resume(driver, optimizer, state_dict, is_exact=False, step=step)
        return report


@contextmanager
def _loading(driver: Driver, optimizer: Optimizer, state_dict: Any) -> Iterator[Any]:
    """Run the user's hooks around a load. If that raises, also at Ctrl-C, the run is as it was."""
    with hooks_set_aside(optimizer, "load_state_dict") as (pre_hooks, post_hooks):
        for hook in pre_hooks:
            state_dict = dict(state_dict) if isinstance(state_dict, Mapping) else state_dict
            state_dict = hook(optimizer, state_dict) or state_dict
        state_dict = driver.dcp.begin_load(state_dict, optimizer)
        groups, progress = optimizer.param_groups, driver.progress
        owners = {
            optimizer,
            driver,
            driver.auditor,
            *driver.controls.values(),
            *(member_for(optimizer, g) for g in groups),
        }
        dicts = [(live, dict(live)) for live in (*map(vars, owners), *groups)]
        grads = [(param, param.grad) for _, param, _ in entries(optimizer) if param.grad is not None]
        try:
            yield state_dict
        except BaseException:
            has_moved_on = driver.progress != progress
            for live, was in dicts:
                live.update(was)
            if has_moved_on:
                driver.apply_flags(optimizer)
                for param, grad in grads:
                    param.grad = grad
            raise
        for hook in post_hooks:
            hook(optimizer)


def after_class_saved(driver: Driver, optimizer: Optimizer, saved: StateDict) -> None:
    """For a call that passes the driver by, as one on Lightning's wrapper does."""
    if is_torchs_format(saved) and not saved["param_groups"][0].get(HAS_STATE) and not dcp.is_calling():
        add_records(saved, optimizer, driver.setup)


def resume_from_groups(driver: Driver, optimizer: Optimizer) -> None:
    """After the class has loaded a state dict as it was saved, so that the live groups hold our keys."""
    saved_groups = [dict(group) for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group.pop(HAS_STATE, None)
    _resume(driver, optimizer, {"param_groups": saved_groups}, is_exact=True)


def _resume(
    driver: Driver,
    optimizer: Optimizer,
    state_dict: StateDict,
    is_exact: bool,
    takes_rates: bool = False,
    step: int | None = None,
) -> None:
    setup, groups = driver.setup, state_dict["param_groups"]
    saved = SavedProgress.of(groups)._replace(is_exact=is_exact)
    if not saved.counts and driver.counts_steps and step is None:
        warns = (
            setup.timeline.is_scheduled and not is_exact and not _is_unstepped(state_dict, optimizer, driver)
        )
        saved = _with_estimated_count(saved, state_dict, warns)
    for key, control in driver.controls.items():
        control.state = read_control_state(() if step == 0 else groups, key, control.schema)
        control.stats = {}
    if not setup.timeline.is_scheduled:  # The saved schedule's factor must not stay in the learning rate.
        for group in optimizer.param_groups:
            if saved.schedules.get(group.get("name", "")):
                set_rate(group, float(group.get("initial_lr", group["lr"])))
    if takes_rates:
        setup = replace(setup, base_rates=base_rates(optimizer.param_groups))
    progress = saved.applied_to(driver.progress, setup.timeline)
    if step is not None:
        skipped = progress.skipped_steps if step else 0
        progress = setup.timeline.after(step, setup.length)._replace(skipped_steps=skipped)
        saved = SavedProgress()
    driver.go_on_with(optimizer, setup, progress, saved)
    if step is None:
        check_resumed_run(driver, optimizer)


def _is_unstepped(state_dict: StateDict, optimizer: Optimizer, driver: Driver) -> bool:
    """Whether the checkpoint has no state, though a step of its algorithm would have made some."""
    group, algorithms = optimizer.param_groups[0], driver.setup.algorithms
    is_same = state_dict["param_groups"][0].get("optimizer") == algorithms.name(group)
    return is_same and not state_dict["state"] and bool(algorithms.traits(group).first_state(small_tensor()))


def _with_estimated_count(saved: SavedProgress, state_dict: StateDict, warns: bool) -> SavedProgress:
    """A config without a schedule saves no count. Its algorithm's, if it has one, stops while a weight is frozen."""
    found = steps_in_state(state_dict)
    steps = max(found or 0, saved.position.get("stage_step", 0))
    counts = {"steps": steps, "skipped_steps": 0, "skipped_in_a_row": 0}
    if warns and (found is None or saved.position.get("previous_stage")):
        cause = (
            f"it does not tell how many steps its run has taken, so the schedule goes on from step {steps:,}."
        )
        warn(
            CHECKPOINT.say(
                cause, "Give the step to go on from: load_optimizer_state(optimizer, state_dict, step=n)."
            )
        )
        return saved._replace(counts=counts)
    none = {group.get("name", ""): "" for group in state_dict["param_groups"]}
    return saved._replace(counts=counts, schedules=none, curves=none)
