"""Each group's rate over the run: as a row of bars for the terminal and the notebook, or as a picture."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

from optfactory._explain.drawing import Cell, Piece, Section
from optfactory._plan.decisions import Decisions, GroupDecision
from optfactory._plan.timeline import Position
from optfactory._problems import count, printable, some

_BARS = "\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"
_COLUMNS = 44
_POINTS_IN_A_PLOT = 600
_OPEN_ENDED = 1000
"""How many steps are drawn where the config sets no end."""


class Curves:
    """The rates of a run in which each stage lasts for its `steps`, up to the first that has none."""

    def __init__(self, decisions: Decisions) -> None:
        self._timeline = timeline = decisions.timeline
        self._names = {
            g.name: {decisions.inventory.params[at].name for at in g.members} for g in decisions.groups
        }
        trained = set().union(*(stage.trainable for stage in decisions.stages))
        self.groups = [
            g for g in decisions.groups if g.options.get("lr") and not trained.isdisjoint(g.members)
        ]
        self.starts: dict[str, int] = {}
        end = 0
        for name, stage in timeline.stages.items():
            self.starts[name], end = end, end + (stage.steps or self._open_length(name))
            if not stage.steps:
                break
        self.length = timeline.recipe.total_steps or max(end, 0 if self.starts else self._open_length(None))
        self.starts = {name: start for name, start in self.starts.items() if start < self.length}

    def sample(self, points: int) -> list[list[int]]:
        """About so many steps, in one list for each stage."""
        edges = [*(self.starts.values() or [0]), self.length]
        stretches = [
            (a, b, min(max(round(points * (b - a) / self.length), 2), b - a)) for a, b in pairwise(edges)
        ]
        return [[a + (b - 1 - a) * at // max(n - 1, 1) for at in range(n)] for a, b, n in stretches]

    def factors(self, step: int) -> dict[str, float | None]:
        """For each group, the factor of its fastest parameter in that step, or None if all are frozen."""
        timeline, position = self._timeline, self._position(step)
        found: dict[str, float | None] = {
            g.name: timeline.factor(g.name, step, position) for g in self.groups
        }
        if position:
            warming = timeline.warming(position)
            parts = [
                *warming,
                (timeline.trainable(position).difference(*(names for names, _ in warming)), 1.0),
            ]
            for name, factor in found.items():
                shares = [share for names, share in parts if not names.isdisjoint(self._names[name])]
                found[name] = (factor or 0.0) * max(shares) if shares else None
        return found

    def _position(self, step: int) -> Position | None:
        begun = ["", *(name for name, start in self.starts.items() if start <= step)]
        return Position(begun[-1], step - self.starts[begun[-1]], begun[-2]) if self.starts else None

    def _open_length(self, stage_name: str | None) -> int:
        timeline = self._timeline
        stage = timeline.stages.get(stage_name or "")
        schedules = [timeline.recipe.schedule, stage and stage.schedule, *timeline.group_schedules.values()]
        events = [max((s.warmup, *s.milestones)) for s in schedules if s]
        events += [stage.warmup_steps + (stage.unfreeze_every or 0) * len(stage.turns)] if stage else []
        return 2 * max(events, default=0) or _OPEN_ENDED


def recipe_lines(decisions: Decisions) -> Iterator[str]:
    recipe, schedules = decisions.spec.recipe, defaultdict(list)
    for group in decisions.groups:
        schedules[decisions.timeline.describe(group.name)].append(group.name)
    for words, names in schedules.items():
        if words:
            yield printable(f"schedule{'' if len(schedules) == 1 else f' of {some(names, 2)}'}: {words}")
    unset = type(recipe)()
    keys = [
        key
        for key in ("clip_grad_norm", "on_nonfinite", "monitor_every")
        if getattr(recipe, key) != getattr(unset, key)
    ]
    if keys:
        yield ", ".join(f"{key}: {getattr(recipe, key)}" for key in keys)


def recipe_sections(decisions: Decisions) -> Iterator[Section]:
    lines, stages = tuple(recipe_lines(decisions)), decisions.spec.stages
    if decisions.timeline.is_scheduled or any(
        stage.lr_scale != 1 or stage.unfreeze_every for stage in stages
    ):
        curves = Curves(decisions)
        if curves.starts:
            lines = (
                printable("Stages start at: " + ", ".join(f"{n} {s:,}" for n, s in curves.starts.items())),
                *lines,
            )
        header = ("group", "each row up to its own peak", "peak")
        yield Section(f"Rates over {count(curves.length, 'step')}", header, tuple(_rows(curves)), (2,), lines)
    elif lines:
        yield Section(lines=lines)


def _rows(curves: Curves) -> Iterator[tuple[Cell, ...]]:
    """Groups whose curves have one shape share a row."""
    stretches = [[curves.factors(step) for step in steps] for steps in curves.sample(_COLUMNS)]
    fine = [curves.factors(step) for steps in curves.sample(_POINTS_IN_A_PLOT) for step in steps]
    alike: dict[str, list[tuple[GroupDecision, float]]] = defaultdict(list)
    for group in curves.groups:
        peak = max(factors[group.name] or 0 for factors in (*fine, *chain(*stretches)))
        bars = "|".join(
            "".join(_bar(factors[group.name], peak) for factors in stretch) for stretch in stretches
        )
        alike[bars].append((group, peak * group.options["lr"]))
    for tone, (bars, members) in enumerate(alike.items()):
        first, more = printable(members[0][0].name), f" +{len(members) - 1}" if members[1:] else ""
        yield first + more, (Piece(bars, tone),), f"{max(peak for _, peak in members):.3g}"


def _bar(factor: float | None, peak: float) -> str:
    return "-" if factor is None else _BARS[round(factor / (peak or 1) * (len(_BARS) - 1))]


def plot_rates(decisions: Decisions, axes: Any) -> None:
    """Draw onto matplotlib's `axes`."""
    curves = Curves(decisions)
    steps = list(chain(*curves.sample(_POINTS_IN_A_PLOT)))
    factors = [curves.factors(step) for step in steps]
    for group in curves.groups:
        axes.plot(
            steps,
            [(found[group.name] or 0) * group.options["lr"] for found in factors],
            label=_as_label(group.name),
        )
    for name, start in curves.starts.items():
        axes.axvline(start, color="grey", linestyle=":")
        axes.annotate(
            _as_label(name),
            (start, 1),
            (3, 3),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
        )
    axes.set(xlabel="step", ylabel="learning rate", ylim=(0, None))
    if curves.groups:
        axes.legend(
            fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(curves.groups) // 20
        )


def _as_label(name: str) -> str:
    """matplotlib reads `$` as the start of a formula, and hides a label that starts with `_`."""
    return " " + printable(name).replace("$", r"\$")
