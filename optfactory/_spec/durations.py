"""Lengths of time in a config: steps, a share of the run, or epochs."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from optfactory._problems import Place, quoted
from optfactory._source.nodes import Node
from optfactory._spec import values
from optfactory._spec.values import ValueType

_WITH_UNIT = re.compile(r"(?P<amount>[0-9.][0-9._/eE+-]*) *(?P<unit>%|[A-Za-z]{2,})")
# Composer's units, and the words that people write for them.
_UNITS = {
    "ba": "steps",
    "step": "steps",
    "steps": "steps",
    "ep": "epochs",
    "epoch": "epochs",
    "epochs": "epochs",
    "dur": "runs",
    "%": "percent",
}


class RunLength(NamedTuple):
    total_steps: int | None = None
    steps_per_epoch: int | None = None


@dataclass(frozen=True)
class Duration:
    """A length of time as the config has it. It becomes steps only when the run's length is given."""

    amount: float
    unit: str = "steps"
    text: str = field(default="", compare=False)
    place: Place = field(default=Place(), compare=False)

    def __bool__(self) -> bool:
        return bool(self.amount)

    def check(self, length: RunLength) -> None:
        """Raise `ConfigError` unless `length` has what this is measured in."""
        if in_steps(self, length) is None:
            key = "steps_per_epoch" if self.unit == "epochs" else "total_steps"
            raise self.place.error(f"{quoted(self.text)} needs {key}.", how_to_give(key))


def in_steps(duration: Duration | None, length: RunLength) -> int | None:
    """Round to the nearest step, but never down to 0. None without a duration, or where `length` cannot tell."""
    if duration is None or duration.unit == "steps":
        return None if duration is None else int(duration.amount)
    size = length.steps_per_epoch if duration.unit == "epochs" else length.total_steps
    if size is None:
        return None
    steps = duration.amount * size / (100 if duration.unit == "percent" else 1)
    return max(math.floor(steps + 0.5), math.ceil(min(steps, 1)))


def how_to_give(key: str) -> str:
    return (
        f"Set {key} in the block, pass it to build_optimizer, or use the adapter of a trainer that knows it."
    )


def duration(minimum: int) -> ValueType[Duration]:
    """`minimum` is 0 or 1 step."""
    steps = values.number(minimum, whole=True)

    def read(node: Node) -> Duration:
        text = str(node.read()).strip() if node.text is None else node.text
        written = _WITH_UNIT.fullmatch(text)
        if not written:
            if isinstance(node.value, float) and 0 < node.value < 1:
                raise values.expected(
                    node, "a whole number of steps", f"For a share of the run, write {node.value * 100:g}%."
                )
            if re.fullmatch(r"[0-9]+ *[kKM]", text):
                raise values.expected(node, "a whole number of steps", "Write it out, as in 10_000 or 1e4.")
            return Duration(steps.read(node), "steps", text, node.place)
        if (unit := _UNITS.get(written["unit"].lower())) is None:
            raise values.expected(
                node, "a duration", "Give steps (200, 200ba), a share (2%, 0.02dur) or epochs (2ep)."
            )
        amount = (steps if unit == "steps" else values.number(0, 1e9)).read(node.holding(written["amount"]))
        if minimum and not amount:
            raise values.expected(node, "a duration above 0")
        return Duration(amount, unit, text, node.place)

    with_unit = {"type": "string", "pattern": rf"^[0-9.][0-9._/eE+-]* *({values.any_case(_UNITS)})$"}
    return ValueType(read, {"anyOf": [steps.schema, with_unit]})
