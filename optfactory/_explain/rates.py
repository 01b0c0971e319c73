"""Each group's rate and curves over the run, as rows of bars for the terminal and the notebook."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any

from optfactory._explain.drawing import Cell, Piece, Section
from optfactory._plan.decisions import Decisions, GroupDecision
from optfactory._problems import count, printable, some
from optfactory._spec.argument_curves import labelled
from optfactory._spec.curves import Curve
from optfactory._spec.durations import Duration, in_steps
from optfactory._timeline.progress import Progress

_BARS = "\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"
_COLUMNS = 44
POINTS_IN_A_PLOT = 600
_MOST_LINES = 6
_OPEN_ENDED = 1000
"""How many steps are drawn where the config sets no end."""


class Curves:
    """The rates of a run in which each stage lasts for its `steps`, up to the first that has none."""

    def __init__(self, decisions: Decisions) -> None:
        self._timeline, self._run = timeline, run = decisions.timeline, decisions.length
        self._rates = replace(timeline, curves={})
        self._scales: dict[Hashable, dict[str, float | None]] = {}
        self._names = {
            g.name: {decisions.inventory.params[at].name for at in g.members} for g in decisions.groups
        }
        trained = set().union(*(stage.trainable for stage in decisions.stages))
        self.groups = [
            g for g in decisions.groups if g.options.get("lr") and not trained.isdisjoint(g.members)
        ]
        self._first_steps = timeline.stage_starts(run)
        last = self._first_steps[-1]
        self._training = [g for g in decisions.groups if not trained.isdisjoint(g.members)]
        stage = timeline.stages.get(last.stage)
        end = last.steps + (in_steps(stage.steps if stage else None, run) or self._open_length(last.stage))
        self.columns = _COLUMNS - (12 if timeline.curves else 0)  # Their rows have longer labels.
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
        now = self._rates.at(self._progress(step), self._run)
        # The scales stay the same between a few steps of the run, and they are slow to find for many groups.
        if (key := (now.frozen, now.scale, tuple(now.warming_up))) not in self._scales:
            self._scales[key] = {g.name: now.highest_scale(self._names[g.name]) for g in self.groups}
        return {name: None if s is None else now.lr_factor(name) * s for name, s in self._scales[key].items()}

    def arguments(self) -> dict[tuple[str, Curve], list[str]]:
        """Each distinct curve of an argument, with its label, and the groups that follow it."""
        followers = defaultdict(list)
        for group in self._training:
            for label, curve in labelled(self._timeline.curves.get(group.name, {})):
                if isinstance(curve, Curve):
                    followers[label, curve].append(group.name)
        return followers

    def values(self, curve: Curve, steps: Iterable[int]) -> list[float]:
        return [curve.factor(step, self._run.total_steps, self._run) for step in steps]

    def _progress(self, step: int) -> Progress:
        start = next(start for start in reversed(self._first_steps) if start.steps <= step)
        return start._replace(steps=step, stage_step=step - start.steps)

    def _open_length(self, stage_name: str) -> int:
        """Twice as far as the last thing that happens."""
        timeline, stage = self._timeline, self._timeline.stages.get(stage_name)
        schedules = [timeline.schedule, stage.schedule if stage else None, *timeline.group_schedules.values()]
        schedules += [curve for _, curve in self.arguments()]
        events = [schedule.last_change(self._run) for schedule in schedules if schedule]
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
    curves = defaultdict(list)
    for name in decisions.timeline.curves:
        curves[decisions.timeline.describe_curves(name, decisions.length)].append(name)
    for words, names in islice(curves.items(), _MOST_LINES):
        yield printable(f"in {some(names, 2)}, {words}")
    if controls := controls_in_steps(decisions):
        yield ", ".join(f"{key}: {value}".replace("'", "").lower() for key, value in controls.items())


def recipe_sections(decisions: Decisions) -> Iterator[Section]:
    lines, stages = tuple(recipe_lines(decisions)), decisions.spec.stages
    if (
        decisions.timeline.is_scheduled
        or decisions.timeline.curves
        or any(stage.lr_scale != 1 or stage.unfreeze_every for stage in stages)
    ):
        curves = Curves(decisions)
        if curves.starts:
            lines = (
                printable("Stages start at: " + ", ".join(f"{n} {s:,}" for n, s in curves.starts.items())),
                *lines,
            )
        header = ("group", "each row up to its own peak", "peak")
        yield Section(
            f"Rates over {count(curves.length, 'step')}",
            header,
            (*_rows(curves), *_argument_rows(curves)),
            (2,),
            lines,
        )
    elif lines:
        yield Section(lines=lines)


def _rows(curves: Curves) -> Iterator[tuple[Cell, ...]]:
    """Groups whose curves have one shape share a row."""
    stretches = [[curves.factors(step) for step in steps] for steps in curves.sample(curves.columns)]
    fine = [curves.factors(step) for steps in curves.sample(POINTS_IN_A_PLOT) for step in steps]
    alike: dict[str, list[tuple[GroupDecision, float]]] = defaultdict(list)
    for group in curves.groups:
        peak = max(factors[group.name] or 0 for factors in (*fine, *chain(*stretches)))
        bars = "|".join(
            "".join(_bar(factors[group.name], peak) for factors in stretch) for stretch in stretches
        )
        alike[bars].append((group, peak * group.options["lr"]))
    for tone, (bars, members) in enumerate(alike.items()):
        first, more = printable(members[0][0].name), f" +{len(members) - 1}" if members[1:] else ""
        ends = dict.fromkeys(f"{end(peak for _, peak in members):.3g}" for end in (min, max))
        yield first + more, (Piece(bars, tone),), " to ".join(ends)


def _argument_rows(curves: Curves) -> Iterator[tuple[Cell, ...]]:
    """These go from a curve's lowest value to its highest. Curves that differ only in their scale share a row."""
    alike: dict[tuple[str, str], list[tuple[str, Curve]]] = defaultdict(list)
    for (label, curve), names in curves.arguments().items():
        low, high = curve.extremes
        stretches = (curves.values(curve, steps) for steps in curves.sample(curves.columns))
        bars = "|".join("".join(_bar(value - low, high - low) for value in stretch) for stretch in stretches)
        alike[label, bars] += [(name, curve) for name in names]
    for tone, ((label, bars), ((first, curve), *others)) in enumerate(alike.items()):
        name = printable(f"{first}{f' +{len(others)}' if others else ''}: {label}")
        yield name, (Piece(bars, tone),), "{:.3g}-{:.3g}".format(*curve.extremes)


def _bar(factor: float | None, peak: float) -> str:
    return "-" if factor is None else _BARS[round(factor / (peak or 1) * (len(_BARS) - 1))]
