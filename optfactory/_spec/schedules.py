"""The `schedule` key: a named shape, a curve or a function. Each gives the factor of a rate at each step."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from optfactory._problems import Place, Problems
from optfactory._source.nodes import Node
from optfactory._spec import curves, values
from optfactory._spec.curves import Curve, read_curve
from optfactory._spec.durations import Duration, RunLength, duration, in_steps
from optfactory._spec.importing import PATH
from optfactory._spec.schedule_functions import ScheduleFunction
from optfactory._spec.values import ValueType

SHAPES = ("constant", "linear", "cosine", "wsd", "inverse_sqrt", "step")
_NEED_SPAN = ("linear", "cosine", "wsd")
_ONLY_FOR = {"decay": "wsd", "milestones": "step", "gamma": "step"}
_OF_NAMED_SHAPES = ("warmup", "floor", *_ONLY_FOR)
_AS_PHASES = "Write each part as a phase: [{from: 0, to: 1, steps: 2%}, {name: cosine, to: 0.1}]."
_NO_COMMAS = "Write thousands as 30_000, with no comma."


@dataclass(frozen=True)
class Schedule:
    """A named shape with a warm-up. As for a curve, `span` is the number of steps that it covers."""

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

    def last_change(self, length: RunLength) -> int:
        return max((in_steps(self.warmup, length) or 0, *self.milestones_in_steps(length)))

    def check(self, span: int | None, spans: str, length: RunLength, problems: Problems) -> None:
        """`spans` says what the span is: the run, or a stage."""
        plain = [int(milestone.amount) for milestone in self.milestones if milestone.unit == "steps"]
        if plain != sorted(plain) and 100 <= max(plain[1:]) < 1000:
            cause = f"they are read as {', '.join(map(str, plain))}, which are not in order."
            problems.warn(self.place.child("milestones"), cause, _NO_COMMAS)
        if span is None:
            return
        taken = 0
        for key, own in (("warmup", self.warmup), ("decay", self.decay)):
            if own and (steps := in_steps(own, length)):
                taken += steps
                if steps > span:
                    cause = f"{key} takes {steps:,} steps, and {spans} has only {span:,}."
                    problems.error(own.place, cause, "Shorten it, or give a share such as 5%.")
        if taken > span:
            problems.warn(
                self.place, "the decay starts before the warm-up ends, so the rate drops at that point."
            )
        if max(self.milestones_in_steps(length), default=0) >= span:
            problems.warn(
                self.place.child("milestones"), f"{spans} ends at step {span:,}, before the last milestone."
            )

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


AnySchedule = Schedule | Curve | ScheduleFunction


def _read_any(node: Node) -> AnySchedule:
    written = node.read()
    if isinstance(written, str) and re.fullmatch(PATH, written.strip()) and not written.strip()[0].isdigit():
        function = ScheduleFunction(written.strip(), node.place)
        function.function  # noqa: B018  # It is imported here.
        return function
    if isinstance(written, str) and written.strip().lower() in {*curves.SHAPES} - {*SHAPES}:
        raise node.place.error(f"{written} is the shape of a phase, and no whole schedule.", _AS_PHASES)
    if isinstance(written, list) or (isinstance(written, dict) and _is_phase(written)):
        for entries in (item.value for item in values.items_of(node) if isinstance(item.value, dict)):
            for key in (key for key in entries if key in _OF_NAMED_SHAPES):
                raise entries[key].place.error(
                    f"{key} is for a named schedule, and this is a phase of a curve.", _AS_PHASES
                )
        return read_curve(node, values.number(0), start=1.0)
    return _read_schedule(node)


def _is_phase(entries: Mapping[str, Node]) -> bool:
    name = str(entries["name"].value).strip().lower() if "name" in entries else ""
    return not entries.keys().isdisjoint(("from", "to", "steps", "power")) or name in {*curves.SHAPES} - {
        *SHAPES
    }


def is_another_schedule(inherited: Node, layer: Node) -> bool:
    """Whether a later file's mapping replaces the inherited one. A phase and a named schedule must not be merged."""
    if not isinstance(inherited.value, dict) or not isinstance(layer.value, dict):
        return False
    return "name" in layer.value and _is_phase(inherited.value) != _is_phase(layer.value)


def _read_milestones(node: Node) -> tuple[Duration, ...]:
    for item in values.items_of(node)[1:]:
        if re.fullmatch(r"0[0-9]{2}[A-Za-z]*", item.text or ""):
            raise item.place.error(f"the comma before {item.text} ends a number.", _NO_COMMAS)
    return _MILESTONES.read(node)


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
_MILESTONES = values.one_or_more(duration(0))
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
        "milestones": ValueType(_read_milestones, _MILESTONES.schema).described(
            "For step: when the rate is multiplied by gamma."
        ),
        "gamma": values.number(0, 1).described("For step. Default: 0.1."),
    },
    "{name: cosine, warmup: 2%, floor: 0.1}",
    ["name"],
)
_FUNCTION = {"type": "string", "pattern": f"^{PATH}$"}
SCHEDULE = values.optional(
    ValueType(_read_any, {"anyOf": [_NAME.schema, _FIELDS.schema, {"$ref": "#/$defs/curve"}, _FUNCTION]})
)
