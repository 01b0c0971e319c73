"""The values that the optimizers' arguments may take."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

from torch import Tensor

Backend = Literal["auto", "reference", "fused"]
Rounding = Literal["stochastic", "nearest"]
StateDtype = Literal["float32", "bfloat16", "int8"]

Group = dict[str, Any]
State = dict[str, Any]


class Allowed(NamedTuple):
    """A set of values, in words and as a test."""

    words: str
    holds: Callable[[Any], bool]

    def check(self, name: str, value: object) -> None:
        if not self.holds(value):
            raise ValueError(f"{name} must be {self.words}, not {value!r}")


def number(words: str, holds: Callable[[Any], bool], kind: type = Real) -> Allowed:
    return Allowed(words, lambda value: isinstance(value, kind) and type(value) is not bool and holds(value))


def pair(each: Allowed) -> Allowed:
    return Allowed(
        f"two values, each {each.words}",
        lambda value: isinstance(value, Sequence) and len(value) == 2 and all(map(each.holds, value)),
    )


def one_of(*choices: str | None) -> Allowed:
    return Allowed("one of " + ", ".join(map(repr, choices)), lambda value: value in choices)


def or_tensor(plain: Allowed) -> Allowed:
    return Allowed(
        plain.words,
        lambda value: plain.holds(
            value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        ),
    )


BACKEND = one_of(*get_args(Backend))
FLAG = Allowed("true or false", lambda value: isinstance(value, bool))
COUNT = number("a whole number, 0 or more", lambda value: value >= 0, Integral)
POSITIVE = number("a number above 0", lambda value: value > 0)
NON_NEGATIVE = number("a finite number, 0 or more", lambda value: 0 <= value < math.inf)
FRACTION = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
PROPER_FRACTION = number("a number from 0 to below 1", lambda value: 0 <= value < 1)

COMMON: Mapping[str, Allowed] = {
    "lr": or_tensor(NON_NEGATIVE),
    "weight_decay": NON_NEGATIVE,
    "state_dtype": one_of(None, *get_args(StateDtype)),
    "rounding": one_of(*get_args(Rounding)),
}
