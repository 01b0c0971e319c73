"""Sets of rows along a parameter's first dimension, and the scale of each row's update.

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
    """The `(start, stop)` of each range of consecutive rows."""
    return [run.span() for run in re.finditer("1+", f"{rows:b}"[::-1])]


def spell_rows(runs: Iterable[Sequence[float]]) -> str:
    """Format ranges of rows for a message, as in `0-3,7`."""
    return ",".join(f"{run[0]}" if run[1] - run[0] == 1 else f"{run[0]}-{run[1] - 1}" for run in runs)


def row_runs(length: int, trained: int, scales: Mapping[float, int]) -> tuple[RowRun, ...]:
    """Cover all rows, in order, with ranges of one scale each. `scales` maps each scale to rows; none overlap."""
    by_scale = {scale: rows & trained for scale, rows in scales.items() if scale not in (0, 1)}
    unscaled = trained & ~sum(by_scale.values())
    parts = {0.0: every_row(length) & ~trained, 1.0: unscaled, **by_scale}
    return tuple(
        sorted((start, stop, scale) for scale, rows in parts.items() for start, stop in runs_of(rows))
    )
