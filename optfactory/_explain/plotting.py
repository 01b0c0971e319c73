"""The picture of `explain --plot`: the groups' rates, and under them each argument that follows a curve."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from optfactory._explain.rates import POINTS_IN_A_PLOT, Curves
from optfactory._plan.decisions import Decisions
from optfactory._problems import printable

_MOST_NAMED = 8
_LONGEST_LABEL = 32

Lines = Mapping[tuple[float, ...], Sequence[str]]
"""The values of each line, and the groups that follow it."""


def plot(decisions: Decisions, figure: Any) -> None:
    """Draw onto matplotlib's `figure`."""
    curves = Curves(decisions)
    steps = list(chain(*curves.sample(POINTS_IN_A_PLOT)))
    factors = [curves.factors(step) for step in steps]
    panels: dict[str, dict[tuple[float, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
    rates = panels["learning rate"]
    for group in curves.groups:
        rate = group.options["lr"]
        rates[tuple((found[group.name] or 0) * rate for found in factors)].append(group.name)
    for (label, curve), names in curves.arguments().items():
        panels[label][tuple(curves.values(curve, steps))] += names

    figure.set_size_inches(9, 1.6 + 2.4 * len(panels))
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (label, lines) in zip(all_axes, panels.items(), strict=True):
        _draw(axes, steps, lines)
        axes.set_ylabel(_as_label(label))
        for start in curves.starts.values():
            axes.axvline(start, color="grey", linestyle=":")
    for name, start in curves.starts.items():
        all_axes[0].annotate(
            _as_label(name),
            (start, 1),
            (3, 3),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
        )
    all_axes[0].set_ylim(0, None)
    all_axes[-1].set_xlabel("step")


def _draw(axes: Any, steps: Sequence[int], lines: Lines) -> None:
    """Of many lines, the legend names a few, from the highest to the lowest. The others are grey."""
    from matplotlib.collections import LineCollection

    ordered = sorted(lines, key=max, reverse=True)
    count = min(len(ordered), _MOST_NAMED)
    named = [ordered[number * (len(ordered) - 1) // max(count - 1, 1)] for number in range(count)]
    for values in named:
        first, *others = lines[values]
        axes.plot(steps, values, label=_as_label(first) + (f" +{len(others)}" if others else ""))
    if rest := [list(zip(steps, values, strict=True)) for values in ordered if values not in named]:
        grey = LineCollection(rest, colors="0.85", linewidths=0.5, zorder=1, label=f" {len(rest):,} more")
        axes.add_collection(grey, autolim=False)
    if named:
        axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _as_label(name: str) -> str:
    """matplotlib reads `$` as the start of a formula, and hides a label that starts with `_`."""
    short = name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 3]}..."
    return " " + printable(short).replace("$", r"\$")
