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
        names = (
            [group.get("name", "") for group in view.optimizer.param_groups] if timeline.is_scheduled else []
        )
        # A rule's own schedule may be meant to end while the others go on.
        followers = [name for name in names if name not in timeline.group_schedules] or names
        ends = [timeline.schedule_end(name, view.progress, length) for name in followers]
        end = max(filter(None, ends)) if ends and all(ends) else None
        self._age_at_the_end = end and view.age + end - steps
        if end and steps >= end and not any(map(timeline.at(view.progress, length).lr_factor, followers)):
            total = "not set" if length.total_steps is None else f"{length.total_steps:,}"
            yield Finding(
                "overrun",
                f"total_steps is {total}, and this is step {steps + 1:,}. The schedule has ended at step {end:,} "
                "with a learning rate of 0, so nothing more is learned. Stop the loop, make the schedule longer or let "
                "it end above 0. After a load, step= in load_optimizer_state goes on from an earlier step.",
            )
