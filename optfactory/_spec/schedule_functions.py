"""A schedule that is the user's own function, named by its import path."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from optfactory._problems import ConfigError, Place, Problems, quoted
from optfactory._spec.durations import Duration, RunLength
from optfactory._spec.importing import import_path

_SIGNATURE = "A schedule is a function of (step, total_steps) that returns the factor of the rate."


@dataclass(frozen=True)
class ScheduleFunction:
    name: str
    """Its import path."""
    place: Place = field(default=Place(), compare=False)

    @cached_property
    def function(self) -> Callable[[int, int | None], Any]:
        function: Callable[..., Any] = import_path(self.name, self.place)
        try:
            if inspect.isclass(function):
                raise TypeError
            with suppress(ValueError):  # Some built-in functions have no signature.
                inspect.signature(function).bind(0, 1)
        except TypeError:
            raise self.place.error(
                f"{quoted(self.name)} is no function of two arguments.", _SIGNATURE
            ) from None
        return function

    @cached_property
    def needs_span(self) -> bool:
        """Whether it fails if `total_steps` is None, at its start or after any warm-up."""
        try:
            for step in (0, 10**9):
                self.function(step, None)
        except Exception:
            return True
        return False

    @property
    def durations(self) -> list[Duration]:
        return []

    def factor(self, taken: int, span: int | None, length: RunLength) -> float:
        if span is None and self.needs_span:
            return 1.0
        call = f"{self.name}({taken}, {span})"
        try:
            factor = float(self.function(taken, span))
        except Exception as error:
            raise self.place.error(
                f"{call} gives no number: {type(error).__name__}: {error}.", _SIGNATURE
            ) from error
        if not 0 <= factor < math.inf:
            raise self.place.error(f"{call} gives {factor:g}, and a factor is finite and not negative.")
        return factor

    def last_change(self, length: RunLength) -> int:
        return 0

    def check(self, span: int | None, spans: str, length: RunLength, problems: Problems) -> None:
        """It is also asked for the step after the last, as by any scheduler."""
        last = span or 1000
        try:
            for step in (0, 1, last // 2, last - 1, last):
                self.factor(step, span, length)
        except ConfigError as error:
            problems.errors.append(str(error))

    def settings(self, length: RunLength) -> dict[str, Any]:
        return {"name": self.name}

    def describe(self, span: int | None, length: RunLength) -> str:
        return f"{self.name} over {span:,} steps" if span and self.needs_span else self.name
