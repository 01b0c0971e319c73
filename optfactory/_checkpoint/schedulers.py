"""A scheduler's saved state, which knows the groups only by their position."""

from __future__ import annotations

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optfactory._checkpoint.record import CHECKPOINT
from optfactory._problems import count
from optfactory._runtime.discovery import live_instances


def realign_schedulers(optimizer: Optimizer) -> None:
    """After a load: take out of each scheduler the base rates of groups that the optimizer does not have.

    llm-foundry keeps empty groups and we do not, so its scheduler's list would give each later group its
    neighbour's rate. The loaded groups hold the right ones.
    """
    groups = optimizer.param_groups
    for scheduler in live_instances(LRScheduler):
        saved = getattr(scheduler, "base_lrs", ())
        # Through a wrapper of the optimizer, the list of groups is still the same object.
        its_groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        if its_groups is not groups or len(saved) <= len(groups):
            continue
        rates = [group.get("initial_lr") for group in groups]
        remaining = iter(saved)
        if not all(rate in remaining for rate in rates):
            raise CHECKPOINT.error(
                f"its scheduler has the base rates {saved}, which do not fit the optimizer's "
                f"{count(len(groups), 'group')} with {rates}.",
                "Make the scheduler anew, and do not load its state.",
            )
        scheduler.base_lrs = rates
