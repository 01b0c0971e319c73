"""Sets of rows along a parameter's first dimension, and the factor that each row's update gets.

A set of rows is an integer with one bit for each, so that sets combine with `&`, `|` and `~`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from optfactory._timeline.timeline import RowRun


def every_row(length: int) -> int:
    return (1 << length) - 1


def rows_from_to(first: int, last: int) -> int:
    return every_row(last + 1) & ~every_row(first)


def runs_of(rows: int) -> list[tuple[int, int]]:
    """The start and the stop of each unbroken run."""
    return [run.span() for run in re.finditer("1+", f"{rows:b}"[::-1])]


def spell_rows(runs: Iterable[Sequence[float]]) -> str:
    """`0-3,7`"""
    return ",".join(f"{run[0]}" if run[1] - run[0] == 1 else f"{run[0]}-{run[1] - 1}" for run in runs)


def row_runs(length: int, trained: int, scales: Mapping[float, int]) -> tuple[RowRun, ...]:
    """All the rows in order, in runs of one factor. `scales` has the rows of each factor, which do not overlap."""
    by_factor = {factor: rows & trained for factor, rows in scales.items() if factor not in (0, 1)}
    unscaled = trained & ~sum(by_factor.values())
    parts = {0.0: every_row(length) & ~trained, 1.0: unscaled, **by_factor}
    return tuple(
        sorted((start, stop, factor) for factor, rows in parts.items() for start, stop in runs_of(rows))
    )
