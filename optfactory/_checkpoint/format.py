"""What optfactory adds to torch's state dict. All of it stands in the groups, which every checkpoint tool keeps.

Beside `name`, `optimizer` and `param_names`, a group holds the position in the stages and `has_state`. That
is a `1` or a `0` for each parameter, which tells lost state from state never made. Where the algorithm does
not settle what the state holds, a semicolon and a JSON record of it follow.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

from torch import Tensor

from optfactory._plan.timeline import Position
from optfactory._problems import Place
from optfactory._torch_private import is_fsdp1_shard
from optfactory.optim._options import Group, State

CHECKPOINT = Place(file="optimizer checkpoint")
USE_CARRY = "For a changed config or model, use optfactory.load_optimizer_state(optimizer, state_dict)."
HAS_STATE = "has_state"
_LIKE_PARAM, _NUMBER = "param", "number"


class Progress(NamedTuple):
    """In each group of a config that has a schedule, monitors or skips steps."""

    run_step: int
    skipped_steps: int
    skipped_in_a_row: int
    run_schedule: str
    """The group's schedule in words, from which a resume tells that it has changed."""

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> Progress | None:
        if group.keys().isdisjoint(("run_step", "run_schedule")):
            return None
        progress = cls(*map(group.get, cls._fields))  # type: ignore[arg-type]
        if not all(type(n) is int and n >= 0 for n in progress[:-1]) or not isinstance(
            progress.run_schedule, str
        ):
            raise CHECKPOINT.error(f"group {group.get('name', '')!r} has a damaged count of steps.")
        return progress


def position_of(group: Group) -> Position | None:
    return (
        Position(*(group[key] for key in Position._fields)) if group.keys() >= {*Position._fields} else None
    )


OUR_KEYS = ("params", "param_names", "name", "optimizer", HAS_STATE, *Position._fields, *Progress._fields)


class StateRecord(NamedTuple):
    """What one parameter's state held when it was saved."""

    param_shape: list[int] | None
    """None for an FSDP1 shard, whose shape changes with the number of ranks."""
    shapes: dict[str, list[int] | str | None]
    """For each key: its tensor's shape, `"param"` for the parameter's own, `"number"`, or None for anything else."""

    @classmethod
    def of(cls, state: State, param: Tensor) -> StateRecord:
        def describe(value: Any) -> list[int] | str | None:
            if not isinstance(value, Tensor) or not value.ndim:
                return _NUMBER if isinstance(value, Tensor | Number) else None
            return _LIKE_PARAM if value.shape == param.shape else None if is_shard else list(value.shape)

        is_shard = is_fsdp1_shard(param)
        shapes = {str(key): describe(value) for key, value in state.items() if value is not None}
        return cls(None if is_shard else list(param.shape), shapes)

    def missing_keys(self, state: State) -> list[str]:
        return sorted(self.shapes.keys() - {str(key) for key, value in state.items() if value is not None})

    def wrong_value(self, state: State, param: Tensor) -> str:
        for key, value in state.items():
            if (shape := self.shapes.get(str(key))) is None:
                continue
            if shape == _NUMBER and isinstance(value, Tensor | Number):
                continue
            if not isinstance(value, Tensor):
                return f"{key} is a {type(value).__name__}"
            if value.shape != (wanted := tuple(param.shape if shape == _LIKE_PARAM else shape)):
                return f"{key} is {tuple(value.shape)}, where {wanted} is needed"
            if shape != _LIKE_PARAM and self.param_shape != list(param.shape) and not is_fsdp1_shard(param):
                return f"{key} was made for {tuple(self.param_shape or ())}, and the parameter is {tuple(param.shape)}"
        return ""


class GroupRecord(NamedTuple):
    """A group's `has_state`."""

    marks: Sequence[bool]
    states: Sequence[StateRecord | None] = ()
    """One for each parameter, or none at all."""
    shared: Sequence[str] = ()
    """Keys of the state that belong to no parameter."""
    outside: Sequence[str] = ()
    """Keys of the state dict beside `state` and `param_groups`."""
    planned: Mapping[str, str] | None = None
    """The group's values when it was built, as text. A class may have rewritten them since."""
    added: Sequence[str] = ()
    """Keys that the group has gained since."""

    def as_text(self) -> str:
        marks = "".join("1" if mark else "0" for mark in self.marks)
        if not (self.states or self.shared or self.outside or self.planned):
            return marks
        numbers: dict[str, int] = {}
        chosen = [numbers.setdefault(json.dumps(state), len(numbers)) for state in self.states]
        record = {
            "layouts": list(map(json.loads, numbers)),
            "params": chosen,
            "shared": self.shared,
            "outside": self.outside,
            "planned": self.planned,
            "added": self.added,
        }
        return f"{marks};{json.dumps(record, separators=(',', ':'))}"

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> GroupRecord:
        text, _, rest = group.get(HAS_STATE, "").partition(";")
        marks = [mark == "1" for mark in text]
        if not rest:
            return cls(marks)
        try:
            record = json.loads(rest)
            layouts = [layout and StateRecord(layout[0], dict(layout[1])) for layout in record["layouts"]]
            states = [layouts[at] for at in record["params"]]
            planned = record["planned"] and dict(record["planned"])
            return cls(marks, states, [*record["shared"]], [*record["outside"]], planned, [*record["added"]])
        except (ValueError, LookupError, TypeError) as error:
            raise CHECKPOINT.error(
                f"the {HAS_STATE} of group {group.get('name', '')!r} is damaged."
            ) from error
