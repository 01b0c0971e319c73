"""Decide what is trainable in each stage."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from optfactory._model.info import ParamInfo
from optfactory._plan.decisions import StageDecision
from optfactory._plan.rows import every_row
from optfactory._plan.selection import ParamIndex
from optfactory._problems import Place, Problems, count, quoted, some
from optfactory._spec.selectors import Selector
from optfactory._spec.spec import Freezing, Spec, StageSpec

_Selection = dict[int, int]
"""For each parameter's index, a bit mask of its rows. -1 has every bit set, and so means all rows."""

SET_BY_EARLIER_BUILD = "set_by_earlier_build"
"""The key in `Inventory.marks` of the parameters whose `requires_grad` is the opposite of the model's own."""


class _Effect(NamedTuple):
    """What one set of freezing keys does."""

    enabled: _Selection
    frozen: dict[str, _Selection]
    """Keyed by the config path of the key that freezes them."""
    wanted: list[tuple[Selector, Set[int]]]
    """Each item of `enable_grad` and `train_only`, with what it selects."""
    warnings: list[str]
    """Warnings about the freezing keys. They become hints if nothing is left to train."""


def decide_stages(
    spec: Spec, param_index: ParamIndex, zero_scales: Mapping[str, _Selection], problems: Problems
) -> tuple[StageDecision, ...]:
    """One decision for each stage, or a single one for a config without stages."""
    params = param_index.inventory.params
    own = {at: -1 for at, info in enumerate(params) if info.requires_grad}
    top = _effect(spec.freezing, spec.place, spec, param_index, problems)
    decisions: list[StageDecision] = []
    inherited = param_index.inventory.marks.get(SET_BY_EARLIER_BUILD, frozenset())
    affected: set[int] = set()
    for stage in spec.stages or (StageSpec(spec.place, "", Freezing()),):
        effect = _effect(stage.freezing, stage.place, spec, param_index, problems)
        trainable, frozen_by = _union([own, top.enabled, effect.enabled]), {}
        afresh = _union([dict.fromkeys(inherited - own.keys(), -1), top.enabled, effect.enabled])
        for path, frozen in (top.frozen | effect.frozen | dict(zero_scales)).items():
            _remove_frozen(afresh, frozen, params)
            if taken := _remove_frozen(trainable, frozen, params):
                frozen_by[path] = taken
        affected.update(at for at in inherited if afresh.get(at) != trainable.get(at))
        some_rows = {at: _existing_rows(rows, params[at]) for at, rows in trainable.items() if rows != -1}
        rows = {at: rows for at, rows in some_rows.items() if rows != _existing_rows(-1, params[at])}
        decisions.append(StageDecision(stage, set(trainable), frozen_by, rows))
        # An earlier error, such as a misspelt train_only, already explains an empty stage.
        if not trainable and not problems.errors and spec.settings and spec.settings.algorithm.trains:
            hints = [*_left_by_earlier_build(affected, param_index), *top.warnings, *effect.warnings]
            problems.error(stage.place, *_why_nothing_trains(frozen_by, len(params) - len(own), hints))
        enabled = _union([top.enabled, effect.enabled])
        if beyond := [
            at for at in enabled if trainable.get(at) == -1 and _existing_rows(~enabled[at], params[at])
        ]:
            problems.warn(
                (stage.place if beyond[0] in effect.enabled else spec.place).child("enable_grad"),
                f"all rows of {some(param_index.names(beyond))} will train, since the model came with them trainable.",
                "To train only some rows, name them in train_only too.",
            )
        _check_wanted(effect.wanted, decisions[-1:], param_index, problems)
    for message in _left_by_earlier_build(affected, param_index):
        problems.warn(spec.place, message[0].lower() + message[1:])
    _check_wanted(top.wanted, decisions, param_index, problems)
    if not problems.errors:
        _check_transitions(spec.stages, decisions, len(params) - len(own), problems)
    return tuple(decisions)


def _existing_rows(rows: int, info: ParamInfo) -> int:
    return rows & every_row(info.shape[0] if info.shape else 1)


def _union(selections: Iterable[_Selection]) -> _Selection:
    union: _Selection = {}
    for selection in selections:
        union |= selection | {at: union[at] | selection[at] for at in union.keys() & selection.keys()}
    return union


def _remove_frozen(trainable: _Selection, frozen: _Selection, params: Sequence[ParamInfo]) -> set[int]:
    """Remove the `frozen` rows from `trainable`, and return the parameters that have no row left."""
    gone = set()
    for at in trainable.keys() & frozen.keys():
        trainable[at] &= ~frozen[at]
        if not trainable[at] or (trainable[at] != -1 and not _existing_rows(trainable[at], params[at])):
            gone.add(at)
            del trainable[at]
    return gone


def _effect(keys: Freezing, place: Place, spec: Spec, param_index: ParamIndex, problems: Problems) -> _Effect:
    def select(selector: Selector) -> _Selection:
        selected = param_index.select([selector], spec.on_empty)
        return dict.fromkeys(selected, -1) | param_index.rows(selector, selected, spec.on_empty)

    params = param_index.inventory.params
    enabling = list(map(select, keys.enable_grad))
    enabled = {at: rows for at, rows in _union(enabling).items() if rows}
    param_index.review(keys.enable_grad, enabled.keys())
    if integers := [at for at in enabled if not params[at].differentiable]:
        problems.error(
            place.child("enable_grad"),
            f"integer weights cannot be trained: {some(param_index.names(integers))}.",
            "Take them out with exclude.",
        )
    frozen, known = {}, len(problems.warning_causes)
    if keeping := list(map(select, keys.train_only)):
        kept = _union(keeping)
        param_index.review(keys.train_only, kept.keys())
        frozen[place.child("train_only").path] = {
            at: ~kept.get(at, 0) for at in range(len(params)) if kept.get(at) != -1
        }
    disabled = {
        place.child(key).path: _union(map(select, selectors))
        for key in ("disable_grad", "frozen_modules")
        if (selectors := getattr(keys, key))
    }
    param_index.review(keys.disable_grad + keys.frozen_modules, _union(disabled.values()).keys())
    items = zip(keys.enable_grad + keys.train_only, enabling + keeping, strict=True)
    wanted: list[tuple[Selector, Set[int]]] = [(selector, selection.keys()) for selector, selection in items]
    return _Effect(enabled, frozen | disabled, wanted, problems.warning_causes[known:])


def _why_nothing_trains(
    frozen_by: Mapping[str, Set[int]], came_frozen: int, warnings: list[str]
) -> tuple[str, ...]:
    causes = [f"{path} freezes {count(len(members), 'tensor')}" for path, members in frozen_by.items()]
    hints = list(warnings)
    if came_frozen:
        causes.append(f"the model came with {count(came_frozen, 'tensor')} frozen")
        hints.append("Only enable_grad unfreezes.")
    return f"nothing is left to train: {', '.join(causes) or 'the model has no parameters'}.", *hints[:3]


def _left_by_earlier_build(affected: Set[int], param_index: ParamIndex) -> Iterator[str]:
    """What to say of the `affected` parameters, which this config would treat otherwise on a new model."""
    params, marks = param_index.inventory.params, param_index.inventory.marks
    if frozen := {at for at in affected if not params[at].requires_grad}:
        # Unfreezing the whole model would also unfreeze what it came with frozen, such as the base under a LoRA.
        came_frozen = any(
            info.requires_grad == (at in marks[SET_BY_EARLIER_BUILD]) for at, info in enumerate(params)
        )
        thaw = "load the model anew" if came_frozen else "call model.requires_grad_(True) before this build"
        yield (
            f"An earlier build on this model has left {count(len(frozen), 'tensor')} frozen that this config would "
            f"train: {some(param_index.names(frozen))}. To train them, select them under enable_grad, or {thaw}. "
            "To keep them frozen, select them under disable_grad."
        )
    if unfrozen := affected - frozen:
        yield (
            f"An earlier build on this model has left {count(len(unfrozen), 'tensor')} unfrozen that this config "
            f"would not unfreeze: {some(param_index.names(unfrozen))}. To freeze them again, call "
            "optfactory.freeze before this build. To go on training them, select them under enable_grad."
        )


def _check_wanted(
    wanted: Sequence[tuple[Selector, Set[int]]],
    stages: Sequence[StageDecision],
    param_index: ParamIndex,
    problems: Problems,
) -> None:
    """Warn if all that an `enable_grad` or `train_only` item selects is frozen in each of `stages`."""
    for selector, selected in wanted:
        if selected and all(selected.isdisjoint(stage.trainable) for stage in stages):
            keys = [
                path for stage in stages for path, members in stage.frozen_by.items() if members & selected
            ]
            problems.warn(
                selector.place,
                f"nothing that {selector} selects will train: {some(param_index.names(selected), 2)}.",
                f"They are frozen by {some(dict.fromkeys(keys))}."
                if keys
                else "They came frozen, and only enable_grad unfreezes.",
            )


def _check_transitions(
    stages: Sequence[StageSpec], decisions: Sequence[StageDecision], came_frozen: int, problems: Problems
) -> None:
    for stage, before, after in zip(stages[1:], decisions, decisions[1:], strict=False):
        if came_frozen and (after.trainable, after.rows) == (before.trainable, before.rows):
            problems.warn(
                stage.place,
                f"{quoted(stage.name)} trains the same parameters as the stage before it.",
                f"The model came with {count(came_frozen, 'tensor')} frozen, perhaps by an earlier build.",
                "Only enable_grad unfreezes those.",
            )
        elif stage.warmup_steps and after.trainable <= before.trainable and not before.spec.unfreeze_every:
            problems.warn(
                stage.place.child("warmup_steps"), "this stage unfreezes nothing, so nothing warms up."
            )
