"""Curves: a number that moves through phases, as a schedule's factor or as an optimizer's argument."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

from optfactory._problems import Place, Problems, read_all
from optfactory._source.nodes import Node
from optfactory._spec import values
from optfactory._spec.durations import Duration, RunLength, duration, exact_steps, in_steps
from optfactory._spec.values import ValueType

SHAPES = ("linear", "cosine", "sqrt", "power", "constant", "exponential")
_EXAMPLE = "{from: 0, to: 1, steps: 2%}"


@dataclass(frozen=True)
class Phase:
    name: str
    start: float
    end: float
    steps: Duration | None = None
    """None for the phase that takes what the others leave."""
    power: float = 1.0
    place: Place = field(default=Place(), compare=False)
    doubt: str = field(default="", compare=False)
    """What was written for it, but has no effect."""

    def at(self, share: float) -> float:
        """Its value once that share of its steps has been taken."""
        if share == 0 or self.start == self.end:
            return self.start
        match self.name:
            case "exponential":
                return float(self.start * (self.end / self.start) ** share)
            case "cosine":
                left = (1 + math.cos(math.pi * share)) / 2
            case "sqrt":
                left = 1 - math.sqrt(share)
            case _:
                left = (1 - share) ** self.power
        return self.end + (self.start - self.end) * left


@dataclass(frozen=True)
class Curve:
    """In its methods, `span` is the number of steps that it covers: those of the run, or of a stage."""

    phases: tuple[Phase, ...]
    place: Place = field(default=Place(), compare=False)

    name = "a phase without steps"

    @property
    def needs_span(self) -> bool:
        """An open phase does, unless it is the last one and holds its value."""
        *others, last = self.phases
        return any(phase.steps is None for phase in others) or (last.steps is None and last.start != last.end)

    @property
    def durations(self) -> list[Duration]:
        return [phase.steps for phase in self.phases if phase.steps is not None]

    @property
    def extremes(self) -> tuple[float, float]:
        """Each phase moves one way, so no value lies outside these."""
        ends = [value for phase in self.phases for value in (phase.start, phase.end)]
        return min(ends), max(ends)

    def factor(self, taken: int, span: int | None, length: RunLength) -> float:
        """Its value after `taken` steps. A phase whose length is unknown stays at its start."""
        for phase, steps in zip(self.phases, self._lengths(span, length), strict=True):
            if steps is None or taken < steps:
                return phase.at(taken / steps if steps else 0)
            taken -= steps
        return self.phases[-1].end

    def _lengths(self, span: int | None, length: RunLength) -> list[int | None]:
        given = [in_steps(phase.steps, length) for phase in self.phases]
        rest = None if span is None else max(span - sum(filter(None, given)), 0)
        return [
            rest if phase.steps is None else steps for phase, steps in zip(self.phases, given, strict=True)
        ]

    def last_change(self, length: RunLength) -> int:
        """The step from which it holds its value, if it needs no span."""
        return sum(in_steps(steps, length) or 0 for steps in self.durations)

    def scaled(self, scale: float) -> Curve:
        phases = (replace(phase, start=phase.start * scale, end=phase.end * scale) for phase in self.phases)
        return replace(self, phases=tuple(phases))

    def check(self, span: int | None, spans: str, length: RunLength, problems: Problems) -> None:
        for phase in self.phases:
            if phase.doubt:
                problems.warn(phase.place, phase.doubt)
        if span is None:
            return
        # Shares that add up to the whole may each round up.
        if (taken := sum(exact_steps(steps, length) or 0 for steps in self.durations)) >= span + 0.5:
            problems.error(
                self.place,
                f"its phases take {taken:,.0f} steps, and {spans} has only {span:,}.",
                "Shorten them, give shares such as steps: 5%, or leave steps out of one so that it takes the rest.",
            )
            return
        for phase, steps in zip(self.phases, self._lengths(span, length), strict=True):
            if phase.steps is None and not steps and phase.start != phase.end:
                problems.warn(
                    phase.place, f"the other phases take all {span:,} steps, and leave none for this one."
                )

    def settings(self, length: RunLength) -> dict[str, Any]:
        """With durations in steps."""
        phases = [
            {"name": phase.name, "from": phase.start, "to": phase.end, "steps": in_steps(phase.steps, length)}
            | ({"power": phase.power} if phase.name == "power" else {})
            for phase in self.phases
        ]
        return {"name": "curve", "phases": phases}

    def describe(self, span: int | None, length: RunLength) -> str:
        """Checkpoints hold this text, and a resume warns if it differs."""
        words = []
        for phase, steps in zip(
            self.phases, self._lengths(span if self.needs_span else None, length), strict=True
        ):
            shape = f"power {phase.power:.10g}" if phase.name == "power" else phase.name
            move = f"{shape} from {phase.start:.10g} to {phase.end:.10g}"
            over = "" if steps is None else f" over {steps:,} steps"
            words.append((f"constant {phase.start:.10g}" if phase.start == phase.end else move) + over)
        return ", then ".join(words)


def read_curve(node: Node, number: ValueType[float], start: float | None) -> Curve:
    """`number` reads `from` and `to`. `start` is where the first phase begins if it does not say."""
    items = values.limited(node, values.items_of(node))
    if not items:
        raise values.expected(node, f"at least one phase, such as {_EXAMPLE}")
    phases = []
    for item, fields in zip(items, read_all(_fields(number).read, items), strict=True):
        phases.append(_phase(fields, start, item.place))
        start = phases[-1].end
    if len(without_steps := [phase for phase in phases if phase.steps is None]) > 1:
        raise without_steps[1].place.error(
            f"only one phase can take what the others leave, and {without_steps[0].place.path} has no steps either.",
            "Give one of them a length, such as steps: 10%.",
        )
    return Curve(tuple(phases), node.place)


def _phase(fields: dict[str, Any], last_end: float | None, place: Place) -> Phase:
    name, start = fields.get("name", "linear"), fields.get("from", last_end)
    if start is None:
        raise place.error("the first phase must say where it starts.", "Write {from: 0.04, to: 0.4}.")
    end, doubt = fields.get("to", start), ""
    if ("power" in fields) != (name == "power"):
        raise place.error(
            "name: power and the key power go together.", "Write {name: power, power: 2, to: 0}."
        )
    if name == "exponential" and start != end and start * end <= 0:
        raise place.error(
            f"an exponential phase cannot go from {start:g} to {end:g}.",
            "Give two numbers above 0, such as to: 1e-3.",
        )
    if name == "constant" and end != start:
        end, doubt = start, f"a constant phase stays at {start:g}. To hold another value, give it as from."
    elif name != "constant" and "name" in fields and "to" not in fields:
        doubt = f"this {name} phase has no to, so it stays at {start:g}. Say where it ends, as in to: 0."
    return Phase(name, start, end, fields.get("steps"), fields.get("power", 1.0), place, doubt)


def _read_power(node: Node) -> float:
    if not (power := values.number(0).read(node)):
        raise values.expected(node, "a number above 0")
    return float(power)


def _fields(number: ValueType[float]) -> ValueType[dict[str, Any]]:
    return values.record(
        {
            "name": values.choice(SHAPES).described("The shape. Default: linear."),
            "from": number.described(
                "Default: where the last phase ended, and 1 at the start of a schedule."
            ),
            "to": number.described("Default: the same as from."),
            "steps": values.optional(duration(0)).described(
                "One phase may leave it out, and takes the rest."
            ),
            "power": ValueType(_read_power, values.number(0).schema).described("For name: power."),
        },
        _EXAMPLE,
    )


CURVE_SCHEMA = values.list_schema(_fields(values.number()).schema)
