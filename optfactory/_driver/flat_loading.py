"""Load a flat state dict for a trainer whose users cannot choose how it is loaded. The config's settings win."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from optfactory._checkpoint.per_parameter import unflatten
from optfactory._checkpoint.progress import SavedProgress
from optfactory._checkpoint.record import CHECKPOINT
from optfactory._driver.checkpointing import load_by_name, load_exactly
from optfactory._driver.driver import Driver
from optfactory._problems import some, warn
from optfactory.optim._groups import entries


def load_flat(driver: Driver, optimizer: Optimizer, flat: Mapping[str, Any], takes_progress: bool) -> bool:
    """Returns whether the run goes on from the checkpoint's own progress. If not, it is at step 0."""
    state_dict = unflatten(flat)
    groups = state_dict["param_groups"]
    takes_progress = takes_progress and _is_enough(SavedProgress.of(groups), driver)
    if not any(entries(optimizer)):
        if takes_progress:
            group = optimizer.param_groups[0] | groups[0] | {"params": []}
            load_exactly(driver, optimizer, {"state": {}, "param_groups": [group]})
    elif groups:
        report = load_by_name(driver, optimizer, state_dict, None if takes_progress else 0)
        fresh = set(report.fresh)
        if lost := [name for name in report.dropped if name in fresh]:
            cause = (
                f"the state of {some(lost)} does not fit the config's optimizer, so they start without any."
            )
            warn(CHECKPOINT.say(cause, "To keep it, resume with the optimizer that saved it."))
    return takes_progress


def _is_enough(saved: SavedProgress, driver: Driver) -> bool:
    """Whether it has all that the config's schedule and stages go by."""
    stages = driver.setup.timeline.stages
    if stages and saved.position.get("stage") not in stages:
        return False
    return bool(saved.counts) if driver.counts_steps else bool(stages)
