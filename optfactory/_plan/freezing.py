"""Decide what is trainable in each stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from optfactory._plan.decisions import StageDecision
from optfactory._plan.selection import ParamIndex
from optfactory._problems import Place, Problems, count, quoted, some
from optfactory._spec.selectors import Selector
from optfactory._spec.spec import Freezing, Spec, StageSpec


class _Effect(NamedTuple):
    """What one set of freezing keys does."""

    enabled: set[int]
    frozen: dict[str, set[int]]
    """By the path of the key that freezes them."""
    wanted: list[tuple[Selector, set[int]]]
    """Each item of `enable_grad` and `train_only`, with what it selects."""
    doubts: list[str]
    """What was found odd about the keys that freeze."""


def decide_stages(
    spec: Spec, param_index: ParamIndex, zero_scales: Mapping[str, Set[int]], problems: Problems
) -> tuple[StageDecision, ...]:
    """One decision for each stage, or a single one for a config without stages."""
    params = param_index.inventory.params
    own = {at for at, info in enumerate(params) if info.requires_grad}
    top = _effect(spec.freezing, spec.place, spec, param_index, problems)
    decisions: list[StageDecision] = []
    for stage in spec.stages or (StageSpec(spec.place, "", Freezing()),):
        effect = _effect(stage.freezing, stage.place, spec, param_index, problems)
        trainable = own | top.enabled | effect.enabled
        frozen_by = {}
        for path, members in (top.frozen | effect.frozen | dict(zero_scales)).items():
            if taken := trainable & members:
                frozen_by[path] = taken
                trainable -= taken
        decisions.append(StageDecision(stage, trainable, frozen_by))
        # After another error, such as a misspelt train_only, an empty stage is only its echo.
        if not trainable and not problems.errors and spec.settings and spec.settings.algorithm.trains:
            problems.error(
                stage.place,
                *_why_nothing_trains(frozen_by, len(params) - len(own), top.doubts + effect.doubts),
            )
        _check_wanted(effect.wanted, decisions[-1:], param_index, problems)
    _check_wanted(top.wanted, decisions, param_index, problems)
    if not problems.errors:
        _check_transitions(spec.stages, decisions, len(params) - len(own), problems)
    return tuple(decisions)


def _effect(keys: Freezing, place: Place, spec: Spec, param_index: ParamIndex, problems: Problems) -> _Effect:
    params = param_index.inventory.params
    enabling = [(selector, param_index.select([selector], spec.on_empty)) for selector in keys.enable_grad]
    enabled = set[int]().union(*(selected for _, selected in enabling))
    param_index.review(keys.enable_grad, enabled)
    if integers := [at for at in enabled if not params[at].differentiable]:
        problems.error(
            place.child("enable_grad"),
            f"integer weights cannot be trained: {some(param_index.names(integers))}.",
            "Take them out with exclude.",
        )
    frozen, known = {}, len(problems.warning_causes)
    keeping = [(selector, param_index.select([selector], spec.on_empty)) for selector in keys.train_only]
    if keeping:
        kept = set[int]().union(*(selected for _, selected in keeping))
        param_index.review(keys.train_only, kept)
        frozen[place.child("train_only").path] = set(range(len(params))) - kept
    disabled = {
        place.child(key).path: param_index.select(selectors, spec.on_empty)
        for key in ("disable_grad", "frozen_modules")
        if (selectors := getattr(keys, key))
    }
    param_index.review(keys.disable_grad + keys.frozen_modules, set().union(*disabled.values()))
    return _Effect(enabled, frozen | disabled, enabling + keeping, problems.warning_causes[known:])


def _why_nothing_trains(
    frozen_by: Mapping[str, Set[int]], came_frozen: int, doubts: list[str]
) -> tuple[str, ...]:
    causes = [f"{path} freezes {count(len(members), 'tensor')}" for path, members in frozen_by.items()]
    hints = list(doubts)
    if came_frozen:
        causes.append(f"the model came with {count(came_frozen, 'tensor')} frozen")
        hints.append("Only enable_grad unfreezes.")
    return f"nothing is left to train: {', '.join(causes) or 'the model has no parameters'}.", *hints[:3]


def _check_wanted(
    wanted: Sequence[tuple[Selector, set[int]]],
    stages: Sequence[StageDecision],
    param_index: ParamIndex,
    problems: Problems,
) -> None:
    """Warn of an item that asks for parameters to train, where none of them does in any of these stages."""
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
        if came_frozen and after.trainable == before.trainable:
            problems.warn(
                stage.place,
                f"{quoted(stage.name)} trains the same parameters as the stage before it.",
                f"The model came with {count(came_frozen, 'tensor')} frozen, perhaps by an earlier build.",
                "Only enable_grad unfreezes those.",
            )
        elif stage.warmup_steps and after.trainable <= before.trainable:
            problems.warn(
                stage.place.child("warmup_steps"), "this stage unfreezes nothing, so nothing warms up."
            )
