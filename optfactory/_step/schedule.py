"""The control that keeps a second scheduler from changing the rates that the block's schedule has set."""

from __future__ import annotations

import math

from optfactory._problems import printable
from optfactory._step.control import Control, Step
from optfactory.optim._groups import set_rate


class Schedule(Control):
    """The run writes the coming step's rates whenever it moves, so that loggers show them between steps."""

    def is_due(self) -> bool:
        return self.run.is_scheduled

    def before(self, step: Step) -> None:
        for group in step.optimizer.param_groups:
            found, written = float(group["lr"]), self.run.scheduled_rates.get(group.get("name"))
            # A scheduler that holds the rate constant, as trainers have by default, puts back initial_lr.
            allowed = written, group.get("initial_lr")
            if written is not None and not any(
                rate is not None and math.isclose(found, rate, rel_tol=1e-5) for rate in allowed
            ):
                raise RuntimeError(
                    f"The schedule gave group {printable(group['name'])} the rate {written:.6g}, and other code "
                    f"has changed that to {found:.6g}. A run has one schedule: remove the scheduler, or the block's "
                    "schedule. To change the rate that the schedule multiplies, set group['initial_lr']."
                )
        for group in step.optimizer.param_groups:
            set_rate(group, self.run.scheduled_rate(group))
