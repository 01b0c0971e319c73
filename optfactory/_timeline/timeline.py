"""The timeline: the only source of learning rates, curves' values, scales and `requires_grad` flags over a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from optfactory._problems import Place
from optfactory._spec.argument_curves import labelled, map_curves
from optfactory._spec.curves import Curve
from optfactory._spec.durations import Duration, RunLength, in_steps
from optfactory._spec.schedules import AnySchedule
from optfactory._timeline.progress import Progress

Names = frozenset[str]
RowRun = tuple[int, int, float]
"""The start and the stop of consecutive rows, and the scale of their update. Frozen rows have 0."""


class Stage(NamedTuple):
    trainable: Names
    steps: Duration | None = None
    warmup_steps: Duration | None = None
    lr_scale: float = 1.0
    schedule: AnySchedule | None = None
    unfreeze_every: Duration | None = None
    turns: tuple[Names, ...] = ()
    """With `unfreeze_every`: its layers from the last to the first, and then what feeds them."""
    place: Place = Place()


class StepPlan(NamedTuple):
    """What the timeline says of one step.

    A *factor* comes from a schedule, and shows in `group["lr"]`. A *scale* acts only inside `step()`, so it
    multiplies whatever learning rate the group has, an outside scheduler's too.
    """

    frozen: Names
    """The parameters that train at other times, but not in this step."""
    rows: Mapping[str, Sequence[RowRun]]
    default_factor: float
    group_factors: Mapping[str, float]
    scale: float
    warming_up: Sequence[tuple[Names, float]]
    options: Mapping[str, Mapping[str, Any]]
    """By the group's name: the values of its arguments that follow a curve."""

    def lr_factor(self, group: str) -> float:
        return self.group_factors.get(group, self.default_factor)

    def scale_of(self, name: str) -> float:
        return self.scale * next((scale for names, scale in self.warming_up if name in names), 1.0)

    def highest_scale(self, names: Set[str]) -> float | None:
        """Among those of these parameters that train in this step. None if all are frozen."""
        rest = set(names - self.frozen)
        scales = [scale for warming, scale in self.warming_up if not warming.isdisjoint(rest)]
        if rest.difference(*(warming for warming, _ in self.warming_up)):
            scales.append(1.0)
        return self.scale * max(scales) if scales else None


@dataclass(frozen=True)
class Timeline:
    """Durations stay as they were written. One that `length` cannot turn into steps is never over."""

    stages: Mapping[str, Stage] = field(default_factory=dict)
    never_trained: Names = frozenset()
    rows: Mapping[str, Mapping[str, tuple[RowRun, ...]]] = field(default_factory=dict)
    """By the stage's name, or "" without stages: the parameters whose rows are not all treated alike."""
    schedule: AnySchedule | None = None
    group_schedules: Mapping[str, AnySchedule] = field(default_factory=dict)
    """By the group's name, for groups whose rule has one."""
    total_steps: Duration | None = None
    sizes: RunLength = RunLength()  # noqa: RUF009  # It is immutable.
    """What the config says of the size of a step."""
    curves: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By the group's name: its arguments that follow a curve."""

    def at(self, progress: Progress, length: RunLength) -> StepPlan:
        """The plan for the step that follows `progress`."""
        total, stage = length.total_steps, self.stages.get(progress.stage)
        factor = self.schedule.factor(progress.steps, total, length) if self.schedule else 1.0
        factors = {
            name: own.factor(progress.steps, total, length) for name, own in self.group_schedules.items()
        }
        rows, options = self.rows.get(progress.stage, {}), self._options(progress.steps, length)
        if stage is None:
            return StepPlan(frozenset(), rows, factor, factors, 1.0, (), options)
        if stage.schedule:
            rest_of_run = total and total - (progress.steps - progress.stage_step)
            factor = stage.schedule.factor(
                progress.stage_step, in_steps(stage.steps, length) or rest_of_run, length
            )
        waves, every = self.waves(progress), in_steps(stage.unfreeze_every, length)
        joined = min(progress.stage_step // every + 1, len(waves)) if every else 1
        frozen = _frozen(self.ever_trainable, stage.trainable, waves[joined:])
        warmup = in_steps(stage.warmup_steps, length) or 0
        ages = ((wave, progress.stage_step - at * (every or 0) + 1) for at, wave in enumerate(waves[:joined]))
        warming_up = [(wave, age / warmup) for wave, age in ages if age < warmup]
        if not self.is_scheduled:
            return StepPlan(frozen, rows, 1.0, {}, stage.lr_scale, warming_up, options)
        factors = {name: stage.lr_scale * own for name, own in factors.items()}
        return StepPlan(frozen, rows, stage.lr_scale * factor, factors, 1.0, warming_up, options)

    def _options(self, steps: int, length: RunLength) -> dict[str, dict[str, Any]]:
        return {
            name: {
                key: map_curves(value, lambda curve: curve.factor(steps, length.total_steps, length))
                for key, value in own.items()
            }
            for name, own in self.curves.items()
        }

    def waves(self, progress: Progress) -> tuple[Names, ...]:
        """What is new to the current stage, in the parts that join one after another."""
        stage, previous = self.stages[progress.stage], self.stages.get(progress.previous_stage)
        before = previous.trainable if previous else frozenset()
        return _waves(stage.trainable, stage.turns, before, progress.never_joined)

    # Moving on.

    def start(self) -> Progress:
        return Progress(stage=next(iter(self.stages), ""))

    def advance(self, progress: Progress, length: RunLength) -> Progress:
        stage_step = progress.stage_step + 1 if self.stages else 0
        moved = progress._replace(steps=progress.steps + 1, skipped_in_a_row=0, stage_step=stage_step)
        return self.settle(moved, length)

    def settle(self, progress: Progress, length: RunLength) -> Progress:
        """Go on to the next stage if the current one has had its steps."""
        steps = in_steps(self.stages[progress.stage].steps, length) if self.stages else None
        if steps is None or progress.stage_step < steps:
            return progress
        names = list(self.stages)
        following = names[names.index(progress.stage) + 1 :]
        return self.enter(progress, following[0], length) if following else progress

    def enter(self, progress: Progress, name: str, length: RunLength) -> Progress:
        names, takes_turns = list(self.stages), any(stage.unfreeze_every for stage in self.stages.values())
        last_step = self.at(progress._replace(stage_step=max(progress.stage_step - 1, 0)), length)
        return progress._replace(
            stage=name,
            stage_step=0,
            previous_stage=progress.stage,
            never_joined=last_step.frozen & self.stages[progress.stage].trainable,
            went_back=progress.went_back or (takes_turns and names.index(name) < names.index(progress.stage)),
        )

    def stage_starts(self, length: RunLength) -> list[Progress]:
        """Where each stage begins in a run without `set_stage`, up to the first that has no `steps`."""
        starts = [self.start()]
        for stage in list(self.stages.values())[:-1]:
            if not (steps := in_steps(stage.steps, length)):
                break
            starts.append(
                self.settle(starts[-1]._replace(steps=starts[-1].steps + steps, stage_step=steps), length)
            )
        return starts

    def after(self, steps: int, length: RunLength) -> Progress:
        """Where a run without `set_stage` is after so many steps."""
        start = next(start for start in reversed(self.stage_starts(length)) if start.steps <= steps)
        return start._replace(steps=steps, stage_step=steps - start.steps if self.stages else 0)

    def schedule_end(self, group: str, progress: Progress, length: RunLength) -> int | None:
        """The step from which a group's schedule holds its last value. None if that is unknown."""
        schedule, start, span = self.group_schedules.get(group), 0, length.total_steps
        if not schedule and (stage := self.stages.get(progress.stage)):
            later = list(self.stages.values())[list(self.stages).index(progress.stage) + 1 :]
            if any(stage.schedule or other.schedule for other in later):
                return length.total_steps
            if schedule := stage.schedule:
                start = progress.steps - progress.stage_step
                span = in_steps(stage.steps, length) or (span and span - start)
        schedule = schedule or self.schedule
        if isinstance(schedule, Curve) and not schedule.needs_span:
            span = schedule.last_change(length)
        return None if span is None else start + span

    def at_full_strength(self, group: str) -> dict[str, Any]:
        """A group's arguments that follow a curve, each at its highest. A momentum of 0 would need less state."""
        own = self.curves.get(group, {})
        return {key: map_curves(value, lambda curve: curve.extremes[1]) for key, value in own.items()}

    # What holds for the whole run.

    @cached_property
    def is_scheduled(self) -> bool:
        """Whether the config sets the groups' learning rates, so that no other scheduler may move them."""
        return bool(self.schedule or self.group_schedules or any(s.schedule for s in self.stages.values()))

    @cached_property
    def ever_trainable(self) -> Names:
        return frozenset[str]().union(*(stage.trainable for stage in self.stages.values()))

    @cached_property
    def sometimes_frozen(self) -> Names:
        """The parameters whose `requires_grad` the stages switch."""
        return self.frozen_from(self.start(), RunLength())

    def frozen_from(self, progress: Progress, length: RunLength) -> Names:
        """What is frozen in the next step, or at the start of any later stage."""
        names = list(self.stages)
        later = names[names.index(progress.stage) :] if names else []
        starts = (Progress(stage=name, previous_stage=before) for before, name in pairwise(later))
        return frozenset[str]().union(*(self.at(start, length).frozen for start in (progress, *starts)))

    def without_schedules(self) -> Timeline:
        return replace(self, schedule=None, group_schedules={})

    def describe(self, group: str, length: RunLength) -> str:
        """A group's schedule in words, or nothing."""
        total = length.total_steps
        if own := self.group_schedules.get(group):
            return own.describe(total, length)
        parts = [self.schedule.describe(total, length)] if self.schedule else []
        for name, stage in self.stages.items():
            if stage.schedule:
                ends_with_run = total and stage.schedule.needs_span and not stage.steps
                end = f", until step {total:,}" if ends_with_run else ""
                parts.append(
                    f"in {name}: {stage.schedule.describe(in_steps(stage.steps, length), length)}{end}"
                )
        return "; ".join(parts)

    def describe_curves(self, group: str, length: RunLength) -> str:
        """A group's curves in words, or nothing."""
        return "; ".join(
            f"{label}: {curve.describe(length.total_steps, length)}"
            for label, curve in labelled(self.curves.get(group, {}))
            if isinstance(curve, Curve)
        )


# These two would walk all names in every step. Their results change only when a stage or a wave begins.


@lru_cache(maxsize=64)
def _waves(
    trainable: Names, turns: tuple[Names, ...], before: Names, never_joined: Names
) -> tuple[Names, ...]:
    new = trainable - (before - never_joined)
    later = [turn & new for turn in turns if not turn.isdisjoint(new)][1:]
    return new.difference(*later), *later


@lru_cache(maxsize=64)
def _frozen(ever_trainable: Names, trainable: Names, waiting: tuple[Names, ...]) -> Names:
    return (ever_trainable - trainable).union(*waiting)
