"""Read a saved optimizer state, whoever wrote it, and find the parameters' names in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_type_hints

from optfactory._checkpoint import dcp
from optfactory._checkpoint.format import CHECKPOINT, HAS_STATE, GroupRecord, StateRecord
from optfactory._model.wrappers import clean_name, shared_prefixes
from optfactory._plan.timeline import Position
from optfactory._problems import count, some, warn
from optfactory.optim._options import Group

_TYPES: dict[str, Any] = {
    "param_names": list | tuple,
    HAS_STATE: str,
    "optimizer": str,
    **get_type_hints(Position),
}


@dataclass
class SavedParam:
    key: Any
    name: str | None
    group: Group
    state: dict[str, Any]
    had_state: bool
    """What its group says, whatever `state` holds now."""
    record: StateRecord | None

    @property
    def is_lost(self) -> bool:
        return self.had_state and not self.state


def read_saved(
    state_dict: Any, live_names: Collection[str], model_names: Collection[str], withheld: Collection[str]
) -> list[SavedParam]:
    """The saved parameters in their order. Names are spelt as in `live_names`.

    The state of the `withheld` ones is ignored.
    """
    saved = []
    for group in _checked_groups(state_dict):
        names = _names_of(group)
        record, saved_names = GroupRecord.of(group), group.get("param_names", ())
        marks = dict(zip(saved_names, record.marks, strict=False))
        records = dict(zip(saved_names, record.states, strict=False))
        _check_other_state(state_dict, record)
        for key, name in zip(group["params"], names, strict=True):
            state = state_dict["state"].get(key, {})
            if not isinstance(state, Mapping):
                raise CHECKPOINT.error(
                    f"the state of {name or key} is a {type(state).__name__}, not a mapping."
                )
            state, had_state = dcp.unpack_lists(state), marks.get(name, False)
            may_be_placeholder = not had_state and (name in marks or isinstance(key, str))
            state = {} if may_be_placeholder and dcp.is_placeholder(state) else state
            saved.append(SavedParam(key, name, group, state, had_state, records.get(name)))
    _align_prefixes(saved, live_names, model_names)
    for side in (live_names, [param.name for param in saved if param.name]):
        if twice := [name for name, times in Counter(side).items() if times > 1]:
            raise CHECKPOINT.error(f"state goes by name, and several parameters are called {some(twice)}.")
    for param in saved:
        if param.name in withheld and isinstance(param.key, str):
            param.state = {}
    return saved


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


def _checked_groups(state_dict: Any) -> Sequence[Group]:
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
        position = [key for key in Position._fields if key in group]
        if position and (len(position) < len(Position._fields) or group["stage_step"] < 0):
            raise CHECKPOINT.error(f"param_groups[{index}] has a damaged position in the stages.")
    listed = [key for group in groups for key in group["params"]]
    if not listed or len(set(listed)) < len(listed):
        raise CHECKPOINT.error("its groups list a parameter twice." if listed else "it has no parameters.")
    if strays := [key for key in state_dict["state"].keys() - set(listed) if isinstance(key, int)]:
        raise CHECKPOINT.error(
            f"it has state for {count(len(strays), 'parameter')} of no group. It is incomplete."
        )
    return groups


def _names_of(group: Group) -> Sequence[str | None]:
    keys, names = group["params"], group.get("param_names")
    is_keyed_by_name = all(isinstance(key, str) for key in keys)
    if names is None:
        return list(keys) if is_keyed_by_name else [None] * len(keys)
    if (reordered := dcp.names_from_keys(group)) is not None:
        return reordered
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
