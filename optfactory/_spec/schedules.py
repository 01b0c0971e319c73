"""The `schedule` key, and the factor that a schedule gives to a rate at each step."""

from __future__ import annotations

import math
from bisect import bisect_right
from typing import Any, NamedTuple

from optfactory._problems import Place, Problems
from optfactory._source.nodes import Node
from optfactory._spec import values
from optfactory._spec.durations import RunLength, duration, how_to_give
from optfactory._spec.values import ValueType

SHAPES = ("constant", "linear", "cosine", "wsd", "inverse_sqrt", "step")
_NEED_LENGTH = ("linear", "cosine", "wsd")
_ONLY_FOR = {"decay": "wsd", "milestones": "step", "gamma": "step"}


class Schedule(NamedTuple):
    """All its durations are in steps."""

    name: str
    warmup: int = 0
    floor: float = 0.0
    decay: int | None = None
    """None for a tenth of the length."""
    milestones: tuple[int, ...] = ()
    gamma: float = 0.1

    @property
    def needs_length(self) -> bool:
        return self.name in _NEED_LENGTH

    def factor(self, taken: int, length: int | None) -> float:
        """For the step that follows `taken` others."""
        if taken < self.warmup:
            return (taken + 1) / self.warmup
        return self.floor + (1 - self.floor) * self._shape(taken, length or 0)

    def _shape(self, taken: int, length: int) -> float:
        progress = min(1.0, (taken - self.warmup) / (length - self.warmup)) if length > self.warmup else 1.0
        match self.name:
            case "linear":
                return 1 - progress
            case "cosine":
                return (1 + math.cos(math.pi * progress)) / 2
            case "wsd":
                return min(1.0, max(0.0, (length - taken) / (self.decay or max(length // 10, 1))))
            case "inverse_sqrt":
                return math.sqrt(max(self.warmup, 1) / (taken + 1))
            case "step":
                return self.gamma ** bisect_right(self.milestones, taken)
        return 1.0

    def settings(self) -> dict[str, Any]:
        """The fields that its shape uses."""
        return {
            key: value for key, value in self._asdict().items() if _ONLY_FOR.get(key, self.name) == self.name
        }

    def describe(self, length: int | None) -> str:
        words = [f"{self.name} over {length:,} steps" if length and self.needs_length else self.name]
        for key, value in self.settings().items():
            if key != "name" and value:
                words.append(f"{key} {' '.join(map(str, value)) if isinstance(value, tuple) else value}")
        return ", ".join(words)


class WrittenSchedule(NamedTuple):
    """A schedule as the config has it, before the length of the run is applied."""

    place: Place
    fields: dict[str, Any]

    def resolved(self, run: RunLength, length: int | None, spans: str, problems: Problems) -> Schedule:
        """`length` is that of what it `spans`: the run, or a stage."""
        fields = dict(self.fields)
        for key in fields.keys() & {"warmup", "decay"}:
            fields[key] = self.fields[key].in_steps(run)
            if length is not None and fields[key] > length:
                raise self.fields[key].place.error(
                    f"{key} takes {fields[key]:,} steps, and {spans} has only {length:,}.",
                    "Shorten it, or give a share such as 5%.",
                )
        fields["milestones"] = tuple(
            sorted(milestone.in_steps(run) for milestone in fields.get("milestones", ()))
        )
        schedule = Schedule(**fields)
        if schedule.needs_length and length is None and run.total_steps is None:
            raise self.place.error(
                f"{schedule.name} needs total_steps, to know where it ends.", how_to_give("total_steps")
            )
        if length is not None and schedule.warmup + (schedule.decay or 0) > length:
            problems.warn(
                self.place, "the decay starts before the warm-up ends, so the rate drops at that point."
            )
        if length is not None and max(schedule.milestones, default=0) >= length:
            problems.warn(
                self.place.child("milestones"), f"{spans} ends at step {length:,}, before the last milestone."
            )
        return schedule


def _read_schedule(node: Node) -> WrittenSchedule:
    fields = _FIELDS.read(node) if isinstance(node.read(), dict) else {"name": _NAME.read(node)}
    for key in [key for key in fields if _ONLY_FOR.get(key, fields["name"]) != fields["name"]]:
        raise node.read()[key].place.error(
            f"{key} is for the {_ONLY_FOR[key]} schedule, and this one is {fields['name']}."
        )
    if fields["name"] == "step" and "milestones" not in fields:
        raise node.place.error(
            "the step schedule needs milestones.", "Write {name: step, milestones: [60%, 90%]}."
        )
    return WrittenSchedule(node.place, fields)


def _read_floor(node: Node) -> float:
    floor: float = _SHARE.read(node)
    if floor > 1:
        raise values.expected(
            node, "a number from 0 to 1", "The floor is a share of each group's rate: 0.1 is a tenth."
        )
    return floor


_NAME = values.choice(SHAPES)
_SHARE = values.number(0)
_FIELDS = values.record(
    {
        "name": _NAME,
        "warmup": duration(0).described("The rate rises linearly for so long."),
        "floor": ValueType(_read_floor, values.number(0, 1).schema).described(
            "The least share of each group's rate."
        ),
        "decay": duration(1).described(
            "For wsd: how long the final fall takes. Default: a tenth of the length."
        ),
        "milestones": values.one_or_more(duration(0)).described(
            "For step: when the rate is multiplied by gamma."
        ),
        "gamma": values.number(0, 1).described("For step. Default: 0.1."),
    },
    "{name: cosine, warmup: 2%, floor: 0.1}",
    ["name"],
)
SCHEDULE = values.optional(ValueType(_read_schedule, {"anyOf": [_NAME.schema, _FIELDS.schema]}))
