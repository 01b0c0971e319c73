"""Each group's rate over the run: as a row of bars for the terminal and the notebook, or as a picture."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

from optfactory._explain.drawing import Cell, Piece, Section
from optfactory._plan.decisions import Decisions, GroupDecision
from optfactory._problems import count, printable, some
from optfactory._spec.durations import Duration, in_steps
from optfactory._timeline.progress import Progress

_BARS = "\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"
_COLUMNS = 44
_POINTS_IN_A_PLOT = 600
_OPEN_ENDED = 1000
"""How many steps are drawn where the config sets no end."""


class Curves:
    """The rates of a run in which each stage lasts for its `steps`, up to the first that has none."""

    def __init__(self, decisions: Decisions) -> None:
        self._timeline, self._run = timeline, run = decisions.timeline, decisions.length
        self._names = {
            g.name: {decisions.inventory.params[at].name for at in g.members} for g in decisions.groups
        }
        trained = set().union(*(stage.trainable for stage in decisions.stages))
        self.groups = [
            g for g in decisions.groups if g.options.get("lr") and not trained.isdisjoint(g.members)
        ]
        self._first_steps = timeline.stage_starts(run)
        last = self._first_steps[-1]
        stage = timeline.stages.get(last.stage)
        end = last.steps + (in_steps(stage.steps if stage else None, run) or self._open_length(last.stage))
        self.length = run.total_steps or end
        self.starts = {p.stage: p.steps for p in self._first_steps if p.stage and p.steps < self.length}

    def sample(self, points: int) -> list[list[int]]:
        """About so many steps, in one list for each stage."""
        edges = [*(self.starts.values() or [0]), self.length]
        stretches = [
            (a, b, min(max(round(points * (b - a) / self.length), 2), b - a)) for a, b in pairwise(edges)
        ]
        return [[a + (b - 1 - a) * at // max(n - 1, 1) for at in range(n)] for a, b, n in stretches]

    def factors(self, step: int) -> dict[str, float | None]:
        """For each group, the factor of its fastest parameter in that step, or None if all are frozen."""
        now = self._timeline.at(self._progress(step), self._run)
        scales = {g.name: now.highest_scale(self._names[g.name]) for g in self.groups}
        return {name: None if s is None else now.lr_factor(name) * s for name, s in scales.items()}

    def _progress(self, step: int) -> Progress:
        start = next(start for start in reversed(self._first_steps) if start.steps <= step)
        return start._replace(steps=step, stage_step=step - start.steps)

    def _open_length(self, stage_name: str) -> int:
        """Twice as far as the last thing that happens."""
        timeline, stage = self._timeline, self._timeline.stages.get(stage_name)
        schedules = [timeline.schedule, stage.schedule if stage else None, *timeline.group_schedules.values()]
        events = [in_steps(at, self._run) or 0 for s in schedules if s for at in (s.warmup, *s.milestones)]
        if stage:
            warmup, every = (in_steps(d, self._run) or 0 for d in (stage.warmup_steps, stage.unfreeze_every))
            events.append(warmup + every * len(stage.turns))
        return 2 * max(events, default=0) or _OPEN_ENDED


def controls_in_steps(decisions: Decisions) -> dict[str, Any]:
    return {
        key: in_steps(value, decisions.length) if isinstance(value, Duration) else value
        for key, value in decisions.spec.controls.items()
    }


def recipe_lines(decisions: Decisions) -> Iterator[str]:
    schedules = defaultdict(list)
    for group in decisions.groups:
        schedules[decisions.timeline.describe(group.name, decisions.length)].append(group.name)
    for words, names in schedules.items():
        if words:
            yield printable(f"schedule{'' if len(schedules) == 1 else f' of {some(names, 2)}'}: {words}")
    if controls := controls_in_steps(decisions):
        yield ", ".join(f"{key}: {value}" for key, value in controls.items())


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
