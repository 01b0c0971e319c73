"""Put the stages, schedules and rows together into a timeline."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

from optfactory._model.info import Inventory
from optfactory._plan.decisions import GroupDecision, StageDecision
from optfactory._plan.rows import every_row, row_runs
from optfactory._problems import Problems
from optfactory._spec.durations import RunLength
from optfactory._spec.spec import Spec
from optfactory._timeline.timeline import Names, RowRun, Stage, Timeline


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
        turns = _unfreeze_order(inventory, decided.trainable) if own.unfreeze_every else ()
        return Stage(
            names,
            own.steps,
            own.warmup_steps,
            own.lr_scale,
            own.schedule,
            own.unfreeze_every,
            turns,
            own.place,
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

    trained = set().union(*(stage.trainable for stage in stages))
    timeline = Timeline(
        stages={stage.spec.name: stage_of(stage) for stage in stages if stage.spec.name},
        never_trained=frozenset(info.name for at, info in enumerate(inventory.params) if at not in trained),
        rows={stage.spec.name: rows for stage in stages if (rows := rows_of(stage))},
        schedule=spec.schedule,
        group_schedules={g.name: g.rule.schedule for g in groups if g.rule and g.rule.schedule},
        total_steps=spec.total_steps,
        sizes=RunLength(None, spec.steps_per_epoch, spec.tokens_per_step, spec.samples_per_step),
        curves={group.name: group.curves for group in groups if group.settings.curves},
    )
    if timeline.is_scheduled or any(stage.lr_scale != 1 for stage in spec.stages):
        for group in groups:
            if group.options.get("lr") is None and group.settings.algorithm.trains:
                cause = (
                    f"schedules and scales multiply lr, and {group.settings.algorithm.name} has none here."
                )
                problems.error(group.place, cause)
                break
    return timeline


def _unfreeze_order(inventory: Inventory, trainable: Set[int]) -> tuple[Names, ...]:
    """The parameters in the order in which `unfreeze_every` unfreezes them: last layer first, embeddings last.

    What lies between two layers goes with the later one. What follows the last layer trains at once, and is left out.
    """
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
