"""The public, read-only face of a plan."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, NoReturn

from rich.console import RenderableType

from optfactory._explain import report
from optfactory._explain.drawing import Section, as_html, as_text, for_terminal
from optfactory._explain.facts import Facts, Reason
from optfactory._explain.memory import Memory
from optfactory._explain.plotting import plot
from optfactory._explain.rates import controls_in_steps
from optfactory._plan.decisions import Decisions, GroupDecision
from optfactory._problems import did_you_mean, nearest, printable
from optfactory._spec.argument_curves import map_curves
from optfactory._spec.durations import RunLength, in_steps
from optfactory._spec.schedules import AnySchedule


@dataclass(frozen=True)
class PlannedGroup:
    """One parameter group of a `Plan`."""

    name: str
    """The group's name, as in the optimizer's `param_groups`."""
    optimizer: str
    """The name of its algorithm."""
    options: Mapping[str, Any]
    """Every argument of the optimizer as it takes effect here, with scales folded in."""
    param_names: tuple[str, ...]
    """Its parameters, frozen ones included, in the model's order."""
    schedule: Mapping[str, Any] | None = None
    """The schedule that its rule gives it, if any, with durations in steps."""
    curves: Mapping[str, Any] | None = None
    """The arguments that follow a curve, with durations in steps. `options` has their first values."""


@dataclass(frozen=True)
class PlannedStage:
    """One stage of a `Plan`: its keys, with durations in steps, and the names that are `trainable` in it."""

    name: str
    steps: int | None
    warmup_steps: int
    trainable: tuple[str, ...]
    lr_scale: float = 1.0
    schedule: Mapping[str, Any] | None = None
    unfreeze_every: int | None = None


class Plan:
    """What a config does to a model, as `plan_optimizer` returns it.

    `print(plan)` shows what `optfactory explain` does, and a notebook shows it as tables. A plan is immutable,
    keeps no reference to the model, and can be pickled.

    Example:
        >>> from torch import nn
        >>> from optfactory import plan_optimizer
        >>> config = {"name": "adamw", "lr": 0.1, "param_groups": [{"role": "bias", "lr_scale": 2}]}
        >>> plan = plan_optimizer(nn.Linear(4, 2), config)
        >>> plan.group_of("bias").options["lr"]
        0.2
        >>> plan.why("bias").rule
        'param_groups[0]'
    """

    _facts: Facts

    def __init__(self, decisions: Decisions) -> None:
        vars(self)["_facts"] = Facts(decisions)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("A Plan is immutable.")

    __delattr__ = __setattr__

    @cached_property
    def groups(self) -> tuple[PlannedGroup, ...]:
        """The groups, in the order of the optimizer's `param_groups`."""
        return tuple(
            PlannedGroup(
                g.name,
                g.settings.algorithm.name,
                MappingProxyType(copy.deepcopy(g.options)),
                self._names(g.members),
                self._settings(g.rule.schedule if g.rule else None),
                self._curves(g),
            )
            for g in self._facts.decisions.groups
        )

    @cached_property
    def trainable(self) -> tuple[str, ...]:
        """The names of the parameters that train in the first step."""
        return self._names(self._facts.trainable_at_start)

    @cached_property
    def frozen(self) -> tuple[str, ...]:
        """The names of the parameters that are frozen in the first step."""
        return self._names(self._facts.all_but(self._facts.trainable_at_start))

    @cached_property
    def stages(self) -> tuple[PlannedStage, ...]:
        """The stages in order. Empty if the config has none."""
        length = self._facts.decisions.length
        return tuple(
            PlannedStage(
                s.name,
                in_steps(s.steps, length),
                in_steps(s.warmup_steps, length) or 0,
                self._names(decided.trainable),
                s.lr_scale,
                self._settings(s.schedule),
                in_steps(s.unfreeze_every, length),
            )
            for decided in self._facts.decisions.stages
            if (s := decided.spec).name
        )

    @cached_property
    def recipe(self) -> Mapping[str, Any]:
        """The run's length, schedule, clipping and monitoring, where set, with durations in steps."""
        decisions = self._facts.decisions
        recipe = decisions.length._asdict() | {"schedule": self._settings(decisions.spec.schedule)}
        return MappingProxyType(_set_only(recipe) | _read_only(controls_in_steps(decisions)))

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """The warnings that a build would issue for this plan."""
        return self._facts.decisions.warnings

    def group_of(self, param_name: str) -> PlannedGroup | None:
        """Find a parameter's group.

        Args:
            param_name: The parameter's name. For a tied one, any of its names.

        Returns:
            The group, or None if `drop_frozen` leaves the parameter out.

        Raises:
            KeyError: The model has no such parameter.
        """
        name = self.why(param_name).group
        return next((group for group in self.groups if group.name == name), None)

    def why(self, param_name: str) -> Reason:
        """Tell why a parameter is in its group, and why it is frozen.

        Args:
            param_name: The parameter's name. For a tied one, any of its names.

        Returns:
            A named tuple. `group` is the group's name, `rule` the rule that won, and `lost` the later rules that
            select it too. `frozen_by` is the key that freezes it, `"model"` if it came frozen, or None. Under
            `on_overlap: merge`, the attribute `given_by` maps each setting to the rule that gave it.

        Raises:
            KeyError: The model has no such parameter.
        """
        if param_name not in self._reasons:
            raise KeyError(
                f"The model has no parameter {param_name!r}. {did_you_mean(nearest(param_name, self._reasons))}".strip()
            )
        return self._reasons[param_name]

    def to_dict(self) -> dict[str, Any]:
        """Return the whole plan, with sizes, in values that JSON can hold."""
        return copy.deepcopy(self._as_dict)

    @cached_property
    def _as_dict(self) -> dict[str, Any]:
        facts, decisions = self._facts, self._facts.decisions
        return {
            "groups": [
                {
                    "name": group.name,
                    "optimizer": group.optimizer,
                    "options": _jsonable(group.options),
                    "lr_scale": decided.scale,
                    **facts.total(decided.members)._asdict(),
                    "state_bytes": facts.state_bytes(decided),
                    "param_names": list(group.param_names),
                    **_jsonable(_set_only({"schedule": group.schedule, "curves": group.curves})),
                }
                for group, decided in zip(self.groups, decisions.groups, strict=True)
            ],
            "trainable": list(self.trainable),
            "frozen": list(self.frozen),
            "totals": {
                kind: total._asdict()
                for kind, total in facts.trainable_and_frozen(
                    facts.trainable_at_start, decisions.stages[0]
                ).items()
            },
            "memory": facts.memory.plain(),
            **({"rows": _jsonable(decisions.timeline.rows)} if decisions.timeline.rows else {}),
            "stages": [_jsonable(_set_only(vars(stage))) for stage in self.stages],
            **({"recipe": _jsonable(self.recipe)} if self.recipe else {}),
            "params": {
                info.name: _jsonable(facts.reason(at)._asdict()) for at, info in enumerate(facts.params)
            },
            "warnings": list(self.warnings),
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._outcome() == other._outcome()

    def __deepcopy__(self, memo: object) -> Plan:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return sys.modules["optfactory"]._new_public_object, ("optfactory", "Plan"), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds every answer as plain data, and nothing of how the plan was made."""
        return {
            "whole": self._as_dict,
            "options": [dict(group.options) for group in self.groups],
            "reasons": {name: reason._asdict() for name, reason in self._reasons.items()},
            "sections": [section.plain() for section in self._sections],
            "sections_with_params": [section.plain() for section in self._sections_with_params],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        whole = state["whole"]
        vars(self).update(
            {key: tuple(whole[key]) for key in ("trainable", "frozen", "warnings")},
            groups=tuple(
                PlannedGroup(
                    g["name"],
                    g["optimizer"],
                    MappingProxyType(options),
                    tuple(g["param_names"]),
                    _read_only(g.get("schedule")),
                    _read_only(g.get("curves")),
                )
                for g, options in zip(whole["groups"], state["options"], strict=True)
            ),
            stages=tuple(PlannedStage(**_read_only(s)) for s in whole["stages"]),
            recipe=_read_only(whole.get("recipe", {})),
            _as_dict=whole,
            _rows=whole.get("rows", {}),
            _reasons={
                name: Reason.from_dict(reason if isinstance(reason, dict) else Reason(*reason)._asdict())
                for name, reason in state["reasons"].items()
            },
            _sections=list(map(Section.from_plain, state["sections"])),
            _sections_with_params=list(map(Section.from_plain, state["sections_with_params"])),
        )

    def __hash__(self) -> int:
        return hash(self.trainable)

    def __repr__(self) -> str:
        names = printable(", ".join(group.name for group in self.groups))
        return (
            f"<Plan: groups {names}; {len(self.trainable):,} tensors trainable, {len(self.frozen):,} frozen>"
        )

    def __str__(self) -> str:
        return as_text(self._sections)

    def __rich__(self, with_params: bool = False) -> RenderableType:
        return for_terminal(self._sections_with_params if with_params else self._sections)

    def _repr_html_(self) -> str:
        return as_html(self._sections)

    def _memory(self, ranks: int) -> Memory:
        return Memory(self._facts.decisions, ranks)

    def _plot(self, figure: Any) -> None:
        plot(self._facts.decisions, figure)

    @cached_property
    def _rows(self) -> Any:
        return _jsonable(self._facts.decisions.timeline.rows)

    def _outcome(self) -> tuple[Any, ...]:
        return self.groups, self.trainable, self.stages, self.recipe, self._rows

    def _settings(self, schedule: AnySchedule | None) -> Any:
        return _read_only(schedule.settings(self._facts.decisions.length)) if schedule else None

    def _curves(self, group: GroupDecision) -> Any:
        return _read_only(
            {key: map_curves(value, self._settings) for key, value in group.curves.items()} or None
        )

    def _names(self, members: Iterable[int]) -> tuple[str, ...]:
        return tuple(self._facts.params[at].name for at in sorted(members))

    @cached_property
    def _reasons(self) -> dict[str, Reason]:
        return {
            name: self._facts.reason(at) for at, info in enumerate(self._facts.params) for name in info.names
        }

    @cached_property
    def _sections(self) -> list[Section]:
        return report.sections(self._facts)

    @cached_property
    def _sections_with_params(self) -> list[Section]:
        return report.sections(self._facts, with_params=True)


def _set_only(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without the optional keys that are unset, so that a config which does not use one never shows it."""
    unset = dict.fromkeys((*RunLength._fields, "schedule", "curves", "unfreeze_every")) | {"lr_scale": 1}
    return {key: value for key, value in fields.items() if key not in unset or value != unset[key]}


def _read_only(value: Any) -> Any:
    if isinstance(value, dict):
        return MappingProxyType({key: _read_only(item) for key, item in value.items()})
    return tuple(map(_read_only, value)) if isinstance(value, list) else value


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_jsonable(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__qualname__", None) or str(value)
