"""The one place that writes a schedule's learning rates into the groups."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from optfactory._problems import printable
from optfactory._runtime.discovery import calls_from
from optfactory._timeline.timeline import StepPlan
from optfactory.optim._groups import group_labels
from optfactory.optim._options import Group


def write_rates(groups: Sequence[Group], plan: StepPlan) -> dict[str, float]:
    """Returns what it wrote, by the group's label."""
    written = {}
    for label, group in zip(group_labels(groups), groups, strict=True):
        base = float(group.setdefault("initial_lr", float(group["lr"])))
        rate = written[label] = base * plan.lr_factor(group.get("name", ""))
        set_rate(group, rate)
    return written


def base_rates(groups: Sequence[Group]) -> dict[str, float]:
    """Each named group's learning rate before any schedule."""
    rates = {group.get("name"): group.get("initial_lr", group.get("lr")) for group in reversed(groups)}
    return {name: float(rate) for name, rate in reversed(rates.items()) if name and rate is not None}


def set_rate(group: Group, rate: float) -> None:
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)  # A compiled step holds on to this tensor.
    else:
        group["lr"] = rate


def refuse_second_scheduler(groups: Sequence[Group], written: dict[str, float]) -> None:
    for label, group in zip(group_labels(groups), groups, strict=True):
        if label not in written or "name" not in group:
            continue
        # A scheduler that holds the rate constant, as trainers have by default, puts back initial_lr.
        found, allowed = float(group["lr"]), (written[label], group.get("initial_lr", written[label]))
        if not any(math.isclose(found, rate, rel_tol=1e-5) for rate in allowed):
            raise RuntimeError(
                f"The schedule gave group {printable(label)} the rate {written[label]:.6g}, and other code "
                f"has changed that to {found:.6g}. A run has one schedule: {_how_to_keep_one()} "
                "To change the rate that the schedule multiplies, set group['initial_lr']."
            )


def _how_to_keep_one() -> str:
    """transformers' Trainer makes a scheduler unasked, so its user may have none to remove."""
    if calls_from("transformers.trainer"):
        return (
            "transformers' Trainer steps a scheduler too, and makes one if it is given none. Make the Trainer "
            "without optimizers=, and call optfactory.integrations.transformers.configure_optimizer(trainer, cfg), "
            "which leaves the rates to the block."
        )
    return "remove the scheduler, or the block's schedule."
