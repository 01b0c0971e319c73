"""Put the stages and schedules together into a timeline, and check what only that shows."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

from optfactory._model.info import Inventory
from optfactory._plan.decisions import GroupDecision, StageDecision
from optfactory._plan.rows import every_row, row_runs
from optfactory._plan.timeline import Names, RowRun, Stage, Timeline
from optfactory._problems import Problems
from optfactory._spec.spec import Spec


def decide_timeline(
    spec: Spec,
    inventory: Inventory,
    groups: Sequence[GroupDecision],
    stages: Sequence[StageDecision],
    row_scales: Mapping[int, Mapping[float, int]],
    problems: Problems,
) -> Timeline:
    def stage_of(decided: StageDecision) -> Stage:
        own, names = decided.spec, frozenset(inventory.params[at].name for at in decided.trainable)
        turns = _turns(inventory, decided.trainable) if own.unfreeze_every else ()
        return Stage(
            own.steps, own.warmup_steps, names, own.lr_scale, own.schedule, own.unfreeze_every, turns
        )

    def rows_of(decided: StageDecision) -> dict[str, tuple[RowRun, ...]]:
        infos = {
            at: inventory.params[at] for at in (decided.rows.keys() | row_scales.keys()) & decided.trainable
        }
        return {
            info.name: row_runs(
                info.shape[0], decided.rows.get(at, every_row(info.shape[0])), row_scales.get(at, {})
            )
            for at, info in sorted(infos.items())
            if info.shape
        }

    timeline = Timeline(
        {stage.spec.name: stage_of(stage) for stage in stages if stage.spec.name},
        spec.recipe,
        {group.name: group.rule.schedule for group in groups if group.rule and group.rule.schedule},
        {stage.spec.name: rows for stage in stages if (rows := rows_of(stage))},
    )
    if not problems.errors:
        _check_joins(spec, timeline, problems)
    if timeline.is_scheduled or any(stage.lr_scale != 1 for stage in spec.stages):
        for group in [g for g in groups if g.options.get("lr") is None and g.settings.algorithm.trains][:1]:
            problems.error(
                group.place,
                f"schedules and scales multiply lr, and {group.settings.algorithm.name} has none here.",
            )
    return timeline


def _turns(inventory: Inventory, trainable: Set[int]) -> tuple[Names, ...]:
    """What lies between two blocks goes with the later one. What follows the last has no turn to wait for."""
    places: dict[str, int] = defaultdict(int)
    for info in inventory.params:
        for block in info.blocks:
            places[block.path] = max(places[block.path], info.use_order)
    order = sorted(set(places.values()))
    turns = defaultdict(set)
    for info in (inventory.params[at] for at in trainable):
        feeds_all = order and info.use_order < order[0]
        turns[-1 if feeds_all else bisect_left(order, info.use_order)].add(info.name)
    return tuple(frozenset(turns[turn]) for turn in sorted(turns, reverse=True) if turn < len(order))


def _check_joins(spec: Spec, timeline: Timeline, problems: Problems) -> None:
    previous, start = "", 0
    for stage in spec.stages:
        if stage.unfreeze_every:
            waves, place = timeline.newcomers(stage.name, previous), stage.place.child("unfreeze_every")
            total = spec.recipe.total_steps
            is_last = stage is spec.stages[-1]
            length = (total and total - start) if is_last or not stage.steps else stage.steps
            if len(waves) == 1:
                problems.warn(
                    place, "this stage does not newly train several blocks, so there are no turns to take."
                )
            elif length and (late := [wave for step, wave in waves if step >= length]):
                problems.warn(
                    place,
                    f"the stage ends after {length:,} steps, before {len(late)} of its {len(waves)} parts join.",
                    f"The last would join at its step {waves[-1][0]:,}.",
                )
        previous, start = stage.name, start + (stage.steps or 0)
