"""Lengths of time in a config: steps, a share of the run, epochs, tokens or samples."""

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
    **dict.fromkeys(("tok", "token", "tokens"), "tokens"),
    **dict.fromkeys(("sp", "sample", "samples"), "samples"),
    "dur": "runs",
    "%": "percent",
}
SIZE_KEYS = {"epochs": "steps_per_epoch", "tokens": "tokens_per_step", "samples": "samples_per_step"}
"""The key that relates each unit of data to steps."""
_MOST = 1e19


class RunLength(NamedTuple):
    total_steps: int | None = None
    steps_per_epoch: int | None = None
    tokens_per_step: int | None = None
    samples_per_step: int | None = None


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
            key = SIZE_KEYS.get(self.unit, "total_steps")
            raise self.place.error(f"{quoted(self.text)} needs {key}.", how_to_give(key))


def in_steps(duration: Duration | None, length: RunLength) -> int | None:
    """Round to the nearest step, but never down to 0. None without a duration, or where `length` cannot tell."""
    steps = None if duration is None else exact_steps(duration, length)
    return None if steps is None else max(math.floor(steps + 0.5), math.ceil(min(steps, 1)))


def exact_steps(duration: Duration, length: RunLength) -> float | None:
    if duration.unit == "steps":
        return duration.amount
    size: int | None = getattr(length, SIZE_KEYS.get(duration.unit, "total_steps"))
    if size is None:
        return None
    if duration.unit in ("tokens", "samples"):
        return duration.amount / size
    return duration.amount * size / (100 if duration.unit == "percent" else 1)


def steps_in_one(unit: str, length: RunLength) -> float | None:
    return exact_steps(Duration(1, unit), length)


def count_of(minimum: int) -> ValueType[int]:
    """A whole number of steps, tokens or samples."""
    whole = values.number(minimum, whole=True)

    def read(node: Node) -> int:
        count: int = whole.read(node)
        if count > _MOST:
            raise values.expected(node, f"a whole number up to {_MOST:g}")
        return count

    return ValueType(read, whole.schema)


def how_to_give(key: str) -> str:
    return (
        f"Set {key} in the block, pass it to build_optimizer, or use the adapter of a trainer that knows it."
    )


def duration(minimum: int) -> ValueType[Duration]:
    """`minimum` is 0 or 1 step."""
    steps = count_of(minimum)

    def read(node: Node) -> Duration:
        text = str(node.read()).strip() if node.text is None else node.text
        written = _WITH_UNIT.fullmatch(text)
        if not written:
            if isinstance(node.value, float) and 0 < node.value < 1:
                raise values.expected(
                    node, "a whole number of steps", f"For a share of the run, write {node.value * 100:g}%."
                )
            if re.fullmatch(r"[0-9.]+ *[kKMBT]", text):
                raise values.expected(node, "a whole number of steps", "Write it out, as in 10_000 or 1e4.")
            return Duration(steps.read(node), "steps", text, node.place)
        if (unit := _UNITS.get(written["unit"].lower())) is None:
            raise values.expected(
                node,
                "a duration",
                "Give steps (200, 200ba), a share (2%, 0.02dur), epochs (2ep), tokens (3e12tok) or samples (1e6sp).",
            )
        number = {"steps": steps, "tokens": steps, "samples": steps}.get(unit) or values.number(0, 1e9)
        amount = number.read(Node(written["amount"], node.place, written["amount"]))
        if minimum and not amount:
            raise values.expected(node, "a duration above 0")
        return Duration(amount, unit, text, node.place)

    with_unit = {"type": "string", "pattern": rf"^[0-9.][0-9._/eE+-]* *({values.any_case(_UNITS)})$"}
    return ValueType(read, {"anyOf": [steps.schema, with_unit]})
