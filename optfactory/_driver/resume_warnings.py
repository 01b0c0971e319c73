"""Warn where a run does not go on as it was saved."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import takewhile

from torch.optim import Optimizer

from optfactory._checkpoint.progress import SavedProgress
from optfactory._checkpoint.record import CHECKPOINT
from optfactory._driver.driver import Driver
from optfactory._problems import quoted, some, warn
from optfactory._spec.durations import SIZE_KEYS, RunLength, steps_in_one
from optfactory._timeline.length_checks import durations_of
from optfactory.optim._groups import entries

_CALL = "load_optimizer_state(optimizer, state_dict, step={})"


def check_resumed_run(driver: Driver, optimizer: Optimizer) -> None:
    """That can be told only once the run's length is known."""
    if driver.setup.runtime.read_length is None:
        return
    saved = driver.last_load
    if saved and (
        message := _other_step_size(driver, saved)
        or _other_schedule(driver, optimizer, saved)
        or _is_over(driver, saved)
    ):
        warn(message)
    _check_turns(driver, optimizer)


def _other_step_size(driver: Driver, saved: SavedProgress) -> str:
    """With another batch size, the same count of steps is another place in the data."""
    setup, progress, was, now = driver.setup, driver.progress, saved.length, driver.setup.length
    used = {duration.unit for duration in durations_of(setup.timeline, {})}
    # A loop or a trainer that counts epochs gives another length too.
    has_other_length = was.total_steps != now.total_steps
    for unit in sorted(SIZE_KEYS, key=lambda unit: unit not in used):
        before, after = steps_in_one(unit, was), steps_in_one(unit, now)
        if before and after and before != after and (unit in used or has_other_length):
            steps = progress.steps if saved.counts else _steps_by_stages(driver, was)
            key, amount = SIZE_KEYS[unit], steps / before
            cause = (
                f"it was saved after {amount:,.6g} {unit}, with {key} {getattr(was, key):,}. That is now "
                f"{getattr(now, key):,}, so its {steps:,} steps put the run at {steps / after:,.6g} {unit}."
            )
            way_out = (
                f"To keep its place, resume with the old {key}."
                if setup.runtime.restarts_with
                else f"To keep its place, use {_CALL.format(round(amount * after))}."
            )
            return CHECKPOINT.say(cause, way_out) if steps else ""
    return ""


def _steps_by_stages(driver: Driver, length: RunLength) -> int:
    """For a config that saves only its position in the stages."""
    position = driver.last_load.position if driver.last_load else {}
    starts = {start.stage: start.steps for start in driver.setup.timeline.stage_starts(length)}
    return int(starts[position["stage"]] + position["stage_step"]) if position.get("stage") in starts else 0


def _other_schedule(driver: Driver, optimizer: Optimizer, saved: SavedProgress) -> str:
    setup, steps = driver.setup, driver.progress.steps
    # Where a curve is gone, the saved value wins, and the warning of changed settings says so.
    for what, before, now, warns_of_none in (
        (
            "its schedule was {}, and the config's is {}.",
            saved.schedules,
            setup.schedules_in_words,
            saved.is_exact,
        ),
        ("its curves were {}, and the config's are {}.", saved.curves, setup.curves_in_words, False),
    ):
        changes = [
            (before[name], now[name], name) for name in now if before.get(name, now[name]) != now[name]
        ]
        # A load by name is for a changed config, so there it matters only that a count carries into a new schedule.
        if changes := [
            change for change in changes if (saved.is_exact or steps) and (change[1] or warns_of_none)
        ]:
            old, new, name = changes[0]
            cause = what.format(quoted(old or "none"), quoted(new or "none"))
            total = setup.length.total_steps
            is_over = (
                f" That schedule of {total:,} steps is already over." if total and steps >= total else ""
            )
            going_on = (
                f"The run goes on from step {steps:,} under the config's{_at_rate(optimizer, name)}.{is_over}"
            )
            return CHECKPOINT.say(cause, going_on, f"To start from its beginning, use {_restart(driver)}.")
    return ""


def _is_over(driver: Driver, saved: SavedProgress) -> str:
    steps, total = driver.progress.steps, driver.setup.length.total_steps
    if (
        saved.is_exact
        or not saved.counts
        or not driver.setup.timeline.is_scheduled
        or not total
        or steps < total
    ):
        return ""
    cause = f"it has taken {steps:,} steps, so the config's schedule of {total:,} is already over."
    return CHECKPOINT.say(
        cause, f"Count those steps in total_steps, or start it again with {_restart(driver)}."
    )


def _restart(driver: Driver) -> str:
    return driver.setup.runtime.restarts_with or _CALL.format(0)


def _at_rate(optimizer: Optimizer, name: str) -> str:
    group: Mapping[str, float] = next((g for g in optimizer.param_groups if g.get("name") == name), {})
    return "" if group.get("lr") is None else f", at a rate of {float(group['lr']):.3g}"


def _check_turns(driver: Driver, optimizer: Optimizer) -> None:
    """Layers are frozen again when unfreeze_every is a percentage and total_steps has grown."""
    stages, progress = driver.setup.timeline.stages, driver.progress
    if not stages or not stages[progress.stage].unfreeze_every or progress.went_back:
        return
    earlier = (stages[name].trainable for name in takewhile(progress.stage.__ne__, stages))
    waiting = (driver.plan.frozen & stages[progress.stage].trainable).difference(*earlier)
    again = [name for name, param, _ in entries(optimizer) if name in waiting and optimizer.state.get(param)]
    if again:
        warn(
            f"{some(again)} have trained, and are frozen again until their turn under this config's "
            "unfreeze_every. To keep their turns in a run of another length, give it in steps."
        )
