"""Read a saved optimizer state, whoever wrote it, and find the parameters' names in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from optfactory._checkpoint.record import CHECKPOINT, HAS_STATE, GroupRecord
from optfactory._model.wrappers import clean_name, shared_prefixes
from optfactory._problems import count, some, warn
from optfactory.optim._options import Group, State
from optfactory.optim._schema import Schema

_TYPES: dict[str, Any] = {"param_names": list | tuple, HAS_STATE: str, "optimizer": str}


@dataclass
class SavedParam:
    key: Any
    name: str | None
    group: Group
    state: State
    had_state: bool | None
    """What its group's record says, whatever `state` holds now. None without a record."""
    schema: Schema | None


@dataclass
class Checkpoint:
    state_dict: Mapping[str, Any]
    params: list[SavedParam]
    advice_on_lost_state: str = "The checkpoint is incomplete."

    @cached_property
    def by_name(self) -> dict[str, SavedParam]:
        return {param.name: param for param in self.params if param.name}


def read_checkpoint(
    state_dict: Mapping[str, Any], live_names: Collection[str], model_names: Collection[str]
) -> Checkpoint:
    """`state_dict` has passed `check_structure`. Its names come back spelt as in `live_names`."""
    params = []
    for group in state_dict["param_groups"]:
        record = GroupRecord.of(group)
        _check_other_state(state_dict, record)
        # The record goes by position, so it holds where a trainer has stripped the names.
        is_marked = len(record.marks) == len(group["params"])
        for at, (key, name) in enumerate(zip(group["params"], _names_of(group), strict=True)):
            state = state_dict["state"].get(key, {})
            if not isinstance(state, Mapping):
                raise CHECKPOINT.error(
                    f"the state of {name or key} is a {type(state).__name__}, not a mapping."
                )
            schema = record.schemas[at] if is_marked and at < len(record.schemas) else None
            params.append(
                SavedParam(key, name, group, dict(state), record.marks[at] if is_marked else None, schema)
            )
    _align_prefixes(params, live_names, model_names)
    for side in (live_names, [param.name for param in params if param.name]):
        if twice := [name for name, times in Counter(side).items() if times > 1]:
            raise CHECKPOINT.error(f"state goes by name, and several parameters are called {some(twice)}.")
    return Checkpoint(state_dict, params)


def _check_other_state(state_dict: Mapping[str, Any], record: GroupRecord) -> None:
    if missing := [key for key in record.shared if key not in state_dict["state"]]:
        raise CHECKPOINT.error(f"its state lacks {some(missing)}. It is incomplete.")
    if missing := [key for key in record.outside if key not in state_dict]:
        cause = f"it was saved with {some(missing)} beside 'state' and 'param_groups', and that is gone."
        warn(
            CHECKPOINT.say(
                cause, "torch.distributed.checkpoint keeps only those two. The resume is not exact."
            )
        )


def check_structure(state_dict: Any) -> None:
    if not isinstance(state_dict, Mapping):
        raise CHECKPOINT.error(
            f"expected what optimizer.state_dict() returns, found a {type(state_dict).__name__}."
        )
    groups = state_dict.get("param_groups")
    if not isinstance(state_dict.get("state"), Mapping) or not isinstance(groups, list | tuple):
        found = some([str(key) for key in state_dict]) or "nothing"
        raise CHECKPOINT.error(
            f"expected 'state' and 'param_groups', as optimizer.state_dict() has; found {found}."
        )
    for index, group in enumerate(groups):
        keys = group.get("params") if isinstance(group, Mapping) else None
        if not isinstance(keys, list | tuple) or not all(isinstance(key, int | str) for key in keys):
            raise CHECKPOINT.error(f"param_groups[{index}] does not list its parameters.")
        for key, expected in _TYPES.items():
            if key in group and not isinstance(group[key], expected):
                raise CHECKPOINT.error(f"param_groups[{index}].{key} is a {type(group[key]).__name__}.")
    listed = [key for group in groups for key in group["params"]]
    if not listed or len(set(listed)) < len(listed):
        raise CHECKPOINT.error("its groups list a parameter twice." if listed else "it has no parameters.")
    if strays := [key for key in state_dict["state"].keys() - set(listed) if isinstance(key, int)]:
        raise CHECKPOINT.error(
            f"it has state for {count(len(strays), 'parameter')} of no group. It is incomplete."
        )


def _names_of(group: Group) -> Sequence[str | None]:
    keys, names = group["params"], group.get("param_names")
    is_keyed_by_name = all(isinstance(key, str) for key in keys)
    if names is None:
        return list(keys) if is_keyed_by_name else [None] * len(keys)
    if len(names) != len(keys) or not all(isinstance(name, str) for name in names):
        raise CHECKPOINT.error(
            f"group {group.get('name', '')!r} has not one name for each parameter. It is incomplete."
        )
    return list(names)


def _align_prefixes(
    params: Sequence[SavedParam], live_names: Collection[str], model_names: Collection[str]
) -> None:
    """Undo a wrapper that only one side had, such as DDP's `module.` or Composer's `model.`."""
    for param in params:
        param.name = param.name and clean_name(param.name)
    names, live = {param.name for param in params if param.name}, set(live_names)
    # Names that the model has mean those parameters, even if this optimizer holds none of them.
    if not names or not names.isdisjoint([*live, *model_names]):
        return
    options = [(prefix, "") for prefix in shared_prefixes(names)] + [
        ("", prefix) for prefix in shared_prefixes(live)
    ]
    for removed, added in options:
        if live & {added + name.removeprefix(removed) for name in names}:
            for param in params:
                param.name = param.name and added + param.name.removeprefix(removed)
            return
