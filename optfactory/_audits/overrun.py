"""Notice a run that goes on after its schedule has ended at a rate of 0."""

from __future__ import annotations

from collections.abc import Iterator

from optfactory._audits.audit import Audit, Finding, View


class OverrunAudit(Audit):
    def __init__(self) -> None:
        self._age_at_the_end: int | None = None

    def is_due(self, age: int) -> bool:
        return age in (0, self._age_at_the_end)

    def look(self, view: View) -> Iterator[Finding]:
        timeline, length, steps = view.setup.timeline, view.setup.length, view.progress.steps
        end = timeline.end(view.progress, length) if timeline.is_scheduled else None
        self._age_at_the_end = end and view.age + end - steps
        if not end or steps < end:
            return
        plan = timeline.at(view.progress, length)
        names = [group.get("name", "") for group in view.optimizer.param_groups]
        # A rule's own schedule may be meant to end while the others go on.
        followers = [name for name in names if name not in timeline.group_schedules] or names
        if not any(map(plan.lr_factor, followers)):
            ended = (
                "total_steps is"
                if length.total_steps
                else "The config has no total_steps, and its schedule ends at"
            )
            yield Finding(
                "overrun",
                f"{ended} {end:,}, and this is step {steps + 1:,}. From here on the learning rate is 0, so nothing is "
                "learned. Stop the loop, raise total_steps, or let the schedule end above 0. To start the schedule "
                "again after a load, use load_optimizer_state(optimizer, state_dict, step=0).",
            )
