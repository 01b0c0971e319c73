"""The `schedule` key, and the factor that a schedule gives to a rate at each step."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from optfactory._problems import Place
from optfactory._source.nodes import Node
from optfactory._spec import values
from optfactory._spec.durations import Duration, RunLength, duration, in_steps
from optfactory._spec.values import ValueType

SHAPES = ("constant", "linear", "cosine", "wsd", "inverse_sqrt", "step")
_NEED_SPAN = ("linear", "cosine", "wsd")
_ONLY_FOR = {"decay": "wsd", "milestones": "step", "gamma": "step"}


@dataclass(frozen=True)
class Schedule:
    """In its methods, `span` is the number of steps that it covers: those of the run, or of a stage."""

    name: str
    warmup: Duration | None = None
    floor: float = 0.0
    decay: Duration | None = None
    """None for a tenth of the span."""
    milestones: tuple[Duration, ...] = ()
    gamma: float = 0.1
    place: Place = field(default=Place(), compare=False)

    @property
    def needs_span(self) -> bool:
        return self.name in _NEED_SPAN

    @property
    def durations(self) -> list[Duration]:
        return [duration for duration in (self.warmup, self.decay, *self.milestones) if duration is not None]

    def factor(self, taken: int, span: int | None, length: RunLength) -> float:
        """The factor of the learning rate after `taken` steps. It is 1 while a span that it needs is unknown."""
        if span is None and self.needs_span:
            return 1.0
        warmup = in_steps(self.warmup, length) or 0
        if taken < warmup:
            return (taken + 1) / warmup
        return self.floor + (1 - self.floor) * self._shape(taken, warmup, span or 0, length)

    def _shape(self, taken: int, warmup: int, span: int, length: RunLength) -> float:
        done = min(1.0, (taken - warmup) / (span - warmup)) if span > warmup else 1.0
        match self.name:
            case "linear":
                return 1 - done
            case "cosine":
                return (1 + math.cos(math.pi * done)) / 2
            case "wsd":
                return min(
                    1.0, max(0.0, (span - taken) / (in_steps(self.decay, length) or max(span // 10, 1)))
                )
            case "inverse_sqrt":
                return math.sqrt(max(warmup, 1) / (taken + 1))
            case "step":
                return self.gamma ** bisect_right(self.milestones_in_steps(length), taken)
        return 1.0

    def milestones_in_steps(self, length: RunLength) -> tuple[int, ...]:
        steps = (in_steps(milestone, length) for milestone in self.milestones)
        return tuple(sorted(step for step in steps if step is not None))

    def settings(self, length: RunLength) -> dict[str, Any]:
        """The keys that its shape uses, with durations in steps."""
        settings = {
            "name": self.name,
            "warmup": in_steps(self.warmup, length) or 0,
            "floor": self.floor,
            "decay": in_steps(self.decay, length),
            "milestones": self.milestones_in_steps(length),
            "gamma": self.gamma,
        }
        return {key: value for key, value in settings.items() if _ONLY_FOR.get(key, self.name) == self.name}

    def describe(self, span: int | None, length: RunLength) -> str:
        """Checkpoints hold this text, and a resume warns if it differs."""
        words = [f"{self.name} over {span:,} steps" if span and self.needs_span else self.name]
        for key, value in self.settings(length).items():
            if key != "name" and value:
                words.append(f"{key} {' '.join(map(str, value)) if isinstance(value, tuple) else value}")
        return ", ".join(words)


def _read_schedule(node: Node) -> Schedule:
    fields = _FIELDS.read(node) if isinstance(node.read(), dict) else {"name": _NAME.read(node)}
    for key in fields:
        if key in _ONLY_FOR and _ONLY_FOR[key] != fields["name"]:
            raise node.read()[key].place.error(
                f"{key} is for the {_ONLY_FOR[key]} schedule, and this one is {fields['name']}."
            )
    if fields["name"] == "step" and "milestones" not in fields:
        raise node.place.error(
            "the step schedule needs milestones.", "Write {name: step, milestones: [60%, 90%]}."
        )
    return Schedule(**fields, place=node.place)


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
