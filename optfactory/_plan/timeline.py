"""What trains, and at what share of its rate, at each point of a run. The driver and `explain` both read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from optfactory._spec.schedules import Schedule
from optfactory._spec.spec import Recipe

Names = frozenset[str]
RowRun = tuple[int, int, float]
"""The start and the stop of a run of rows, and the factor of their update. Held rows have 0."""


class Position(NamedTuple):
    stage: str
    stage_step: int
    previous_stage: str
    """From this a stage knows which of its parameters are new."""


class Stage(NamedTuple):
    steps: int | None
    warmup_steps: int
    trainable: Names
    lr_scale: float = 1.0
    schedule: Schedule | None = None
    unfreeze_every: int | None = None
    turns: tuple[Names, ...] = ()
    """With `unfreeze_every`: its blocks from the last to the first, and then what feeds them."""


@dataclass(frozen=True)
class Timeline:
    stages: Mapping[str, Stage] = field(default_factory=dict)
    recipe: Recipe = field(default_factory=Recipe)
    group_schedules: Mapping[str, Schedule] = field(default_factory=dict)
    """By the group's name, for groups whose rule has one."""
    rows: Mapping[str, Mapping[str, tuple[RowRun, ...]]] = field(default_factory=dict)
    """By the stage's name, or "" without stages: the parameters whose rows are not all treated alike."""

    @property
    def is_scheduled(self) -> bool:
        """Whether the block owns the rates, so that no other scheduler may move them."""
        return bool(
            self.recipe.schedule or self.group_schedules or any(s.schedule for s in self.stages.values())
        )

    @property
    def counts_steps(self) -> bool:
        """Whether a checkpoint needs the count of steps."""
        return self.is_scheduled or bool(self.recipe.monitor_every) or self.recipe.on_nonfinite == "skip"

    def settled(self, position: Position) -> Position:
        """`position`, or the next stage's start if it is at its stage's end."""
        steps, names = self.stages[position.stage].steps, self.stages.keys()
        if steps is None or position.stage_step < steps:
            return position
        following = [*names][[*names].index(position.stage) + 1 :]
        return Position(following[0], 0, position.stage) if following else position

    def newcomers(self, name: str, previous: str) -> list[tuple[int, Names]]:
        """What a stage trains and the `previous` one did not, with the step of the stage at which each part joins."""
        stage, before = self.stages[name], self.stages.get(previous)
        new = stage.trainable - before.trainable if before else stage.trainable
        later = [turn & new for turn in stage.turns if not turn.isdisjoint(new)][1:]
        waves = [new.difference(*later), *later]
        return [(number * (stage.unfreeze_every or 0), wave) for number, wave in enumerate(waves)]

    def trainable(self, position: Position) -> Names:
        stage = self.stages[position.stage]
        if not stage.unfreeze_every:
            return stage.trainable
        waves = self.newcomers(position.stage, position.previous_stage)
        return stage.trainable.difference(*(wave for start, wave in waves if start > position.stage_step))

    def warming(self, position: Position) -> list[tuple[Names, float]]:
        """The parameters that are warming up, with the share of their rate that the coming step gets."""
        length = self.stages[position.stage].warmup_steps
        waves = self.newcomers(position.stage, position.previous_stage)
        steps = ((wave, position.stage_step - start + 1) for start, wave in waves)
        return [(wave, step / length) for wave, step in steps if 0 < step < length]

    def factor(self, group: str, steps: int, position: Position | None) -> float:
        """The factor of a group's rate after `steps` steps, from its schedule and the stage's `lr_scale`."""
        total, stage = self.recipe.total_steps, self.stages[position.stage] if position else None
        scale = stage.lr_scale if stage else 1.0
        if group not in self.group_schedules and position and stage and stage.schedule:
            rest_of_run = total and total - (steps - position.stage_step)
            return scale * stage.schedule.factor(position.stage_step, stage.steps or rest_of_run)
        schedule = self.group_schedules.get(group, self.recipe.schedule)
        return scale * schedule.factor(steps, total) if schedule else scale

    def describe(self, group: str) -> str:
        """A group's schedule in words, or nothing."""
        total = self.recipe.total_steps
        if own := self.group_schedules.get(group):
            return own.describe(total)
        parts = [self.recipe.schedule.describe(total)] if self.recipe.schedule else []
        for name, stage in self.stages.items():
            if stage.schedule:
                end = (
                    f", until step {total:,}"
                    if total and stage.schedule.needs_length and not stage.steps
                    else ""
                )
                parts.append(f"in {name}: {stage.schedule.describe(stage.steps)}{end}")
        return "; ".join(parts)

    def plain(self) -> dict[str, Any]:
        """As Python's own types, for a pickle."""

        def fields(record: Stage | Recipe) -> dict[str, Any]:
            return record._asdict() | {"schedule": record.schedule and record.schedule._asdict()}

        return {
            "stages": {name: fields(stage) for name, stage in self.stages.items()},
            "recipe": fields(self.recipe),
            "group_schedules": {name: schedule._asdict() for name, schedule in self.group_schedules.items()},
            "rows": self.rows,
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Timeline:
        def fields(record: dict[str, Any]) -> dict[str, Any]:
            return record | {"schedule": record.get("schedule") and Schedule(**record["schedule"])}

        return cls(
            {name: Stage(**fields(stage)) for name, stage in plain["stages"].items()},
            Recipe(**fields(plain.get("recipe", {}))),
            {name: Schedule(**schedule) for name, schedule in plain.get("group_schedules", {}).items()},
            plain.get("rows", {}),
        )
