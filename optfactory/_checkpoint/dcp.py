"""Saving and loading through `torch.distributed.checkpoint` (DCP). `dcp_planner` reads other libraries' checkpoints.

DCP loads into a template that a new optimizer makes, and raises when the template and the checkpoint differ
in their keys. So while DCP looks, every parameter that any stage trains has state: placeholders of zeros for
those that have not stepped yet. Loading drops the placeholders again, so the rest of the package sees an ordinary
state dict.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from copy import deepcopy
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._checkpoint.reading import Checkpoint, SavedParam, check_structure, read_checkpoint
from optfactory._checkpoint.record import CHECKPOINT, HAS_STATE, USE_CARRY, GroupRecord
from optfactory._checkpoint.saving import add_records, is_torchs_format, run_record
from optfactory._checkpoint.settings import SCHEDULER_KEYS
from optfactory._model.wrappers import clean_name, shared_prefixes
from optfactory._problems import some
from optfactory._runtime.discovery import checkpoint_calls
from optfactory._runtime.ranks import is_flat_shard
from optfactory._setup import Setup
from optfactory._spec.keys import RESERVED_GROUP_KEYS
from optfactory.optim._groups import Entry, entries, is_named
from optfactory.optim._moments import by_moment, coded_keys, takes_codes
from optfactory.optim._options import Group, State
from optfactory.optim._schema import MOMENT_KEYS, leaves
from optfactory.optim._shards import local_values

_LIST_MARK = "list:"
_ANY_NAMES = ("*",)

KEYS_IN_LIVE_GROUPS = {HAS_STATE: ""}
"""DCP's flat format hands back only the keys that it finds in the live groups."""


def is_calling() -> bool:
    return bool(checkpoint_calls())


def _is_loading() -> bool:
    return not {"set_optimizer_state_dict", "set_state_dict"}.isdisjoint(checkpoint_calls())


class DcpSession:
    """What must stay in place across the calls that DCP makes: a step, then a save or a load, or both."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self._held = ExitStack()
        self._withheld: Collection[str] = ()

    def end(self) -> None:
        """Any other call ends it too, since a load that raises inside DCP never reaches the optimizer."""
        self._held.close()

    def takes_step(
        self,
        optimizer: Optimizer,
        setup: Setup,
        all_stages_trainable: Callable[[Optimizer], AbstractContextManager[None]],
    ) -> bool:
        """Stand in for the step that DCP takes to make an optimizer's state. False for any other step."""
        self.end()
        if optimizer.state or not is_calling():
            return False
        optimizer.zero_grad()
        if _is_loading():  # DCP is about to pick out the saved state of whatever is trainable and has state.
            self._held.enter_context(all_stages_trainable(optimizer))
            self._held.enter_context(placeholders(optimizer, setup))
            self._add_stand_in(optimizer)
            self._add_counters(optimizer, setup)
        return True

    def _add_counters(self, optimizer: Optimizer, setup: Setup) -> None:
        """The flat format hands back only the live groups' keys, to which some classes add in their first step."""
        for group in optimizer.param_groups:
            for key, value in keys_to_come(group, setup).items():
                group[key] = value
                self._held.callback(group.pop, key, None)

    def _add_stand_in(self, optimizer: Optimizer) -> None:
        """The flat format keeps a group under its parameters' names, so a part that trains nothing needs one."""
        group, part = optimizer.param_groups[0], self._model
        if (
            part is not None
            and not group["params"]
            and (stand_in := next(part.parameters(), None)) is not None
        ):
            self._held.callback(group.update, params=[], param_names=[])
            group.update(params=[stand_in], param_names=[""])

    def begin_load(self, state_dict: Any, optimizer: Optimizer) -> Any:
        """Put the optimizer back as it was before DCP's calls."""
        # For a frozen parameter, DCP hands over the live state in place of the saved one.
        self._withheld = (
            {name for name, p, _ in entries(optimizer) if not p.requires_grad} if _is_loading() else ()
        )
        self.end()
        if is_calling() and not any(group["params"] for group in optimizer.param_groups):
            return {
                "state": {},
                "param_groups": [state_dict["param_groups"][0] | {"params": [], "param_names": []}],
            }
        return state_dict

    def state_dict(self, optimizer: Optimizer, setup: Setup) -> StateDict:
        """The class's own state dict with our records, in the form that DCP needs if DCP is asking."""
        if not _is_loading():
            self.end()
        with ExitStack() as during_save:
            if is_calling():
                self._add_stand_in(optimizer)
                (self._held if _is_loading() else during_save).enter_context(placeholders(optimizer, setup))
            saved = type(optimizer).state_dict(optimizer)
        if is_calling():
            saved = {**saved, "state": {key: _pack_lists(state) for key, state in saved["state"].items()}}
        if is_torchs_format(saved):
            add_records(saved, optimizer, setup)
        if is_calling():
            for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
                saved_group.update(keys_to_come(group, setup) | saved_group)
                if setup.pipeline:
                    # Under another split, one group holds parameters of several old parts, whose groups must agree.
                    record = GroupRecord((), run=run_record(group, setup))
                    saved_group.update({"param_names": _ANY_NAMES, HAS_STATE: record.as_text()})
        return saved

    def read(self, state_dict: Any, optimizer: Optimizer, model_names: Collection[str]) -> Checkpoint:
        """Read any checkpoint, and take out what was put into it for DCP."""
        check_structure(state_dict)
        state_dict = {**state_dict, "param_groups": list(map(_ordinary_group, state_dict["param_groups"]))}
        live = {entry.name: entry for entry in entries(optimizer)}
        checkpoint = read_checkpoint(state_dict, [entry.name for entry in entries(optimizer)], model_names)
        for saved in checkpoint.params:
            is_keyed_by_name = isinstance(saved.key, str)
            saved.state = (
                {} if is_keyed_by_name and saved.name in self._withheld else _unpack_lists(saved.state)
            )
            may_be_placeholder = saved.had_state is False or (saved.had_state is None and is_keyed_by_name)
            if may_be_placeholder and _is_placeholder(saved.state):
                saved.state = {}
            if saved.had_state and saved.name in live:
                _check_moments_were_read(saved, live[saved.name])
        if is_calling():
            checkpoint.advice_on_lost_state = (
                "Into an optimizer that already has state or gradients, torch.distributed.checkpoint loads only some. "
                "Call optimizer.state.clear() and optimizer.zero_grad() first."
            )
        elif any(is_flat_shard(entry.param) for entry in live.values()):
            checkpoint.advice_on_lost_state = (
                "FSDP1's sharded state is read into a template, and a new optimizer's is empty. Accelerate loads "
                "SHARDED_STATE_DICT that way, so save with FULL_STATE_DICT, or use FSDP2."
            )
        return checkpoint


def _ordinary_group(group: Group) -> Group:
    record = GroupRecord.of(group)
    if record.planned is not None:  # What the record does not name is a placeholder.
        known = {*RESERVED_GROUP_KEYS, *SCHEDULER_KEYS, *record.planned, *record.added}
        group = {key: value for key, value in group.items() if key in known}
    keys, names = group["params"], group.get("param_names")
    if names is None or not all(isinstance(key, str) for key in keys) or not is_calling():
        return group
    # DCP's keys follow the live groups, while `param_names` are as they were saved. The keys are names too,
    # but in the model that DCP was given, which may wrap ours.
    cleaned = [clean_name(key) for key in keys]
    if tuple(names) == _ANY_NAMES:
        return group | {"param_names": cleaned}
    for prefix in ("", *shared_prefixes(cleaned)):
        key_of = {name.removeprefix(prefix): key for name, key in zip(cleaned, keys, strict=True)}
        if key_of.keys() == set(names):
            return group | {"params": [key_of[name] for name in names]}
    raise CHECKPOINT.error(
        f"group {group.get('name', '')!r} was saved with {some(names)}, and now has {some(cleaned)}.",
        USE_CARRY,
    )


# Placeholders.


@contextmanager
def placeholders(optimizer: Optimizer, setup: Setup) -> Iterator[None]:
    added, state = {}, optimizer.state
    for group in optimizer.param_groups:
        names = group["param_names"] if is_named(group) else [""] * len(group["params"])
        traits = setup.algorithms.traits(group | setup.timeline.at_full_strength(group.get("name", "")))
        for name, param in zip(names, group["params"], strict=True):
            if setup.trains(name, param) and not state.get(param):
                added[param] = _zeroed(traits.first_state(param) or {})
    state.update(added)
    try:
        yield
    finally:
        for param in added:
            state.pop(param, None)


def keys_to_come(group: Group, setup: Setup) -> Group:
    """Placeholders for the keys that the class's first step will add to the group."""
    traits = setup.algorithms.traits(group)
    later = traits.keys_after_a_step if traits.writes_into_groups else {}
    return {key: _zeroed(deepcopy(value)) for key, value in later.items() if key not in group}


def _is_placeholder(state: Mapping[str, Any]) -> bool:
    """Whether every number in `state` is zero."""
    values = leaves(state)
    tensors = sorted((local_values(value) for value in values if isinstance(value, Tensor)), key=Tensor.numel)
    return not any(value for value in values if isinstance(value, Number)) and not any(
        map(Tensor.any, tensors)
    )


def _check_moments_were_read(saved: SavedParam, entry: Entry) -> None:
    """Eight-bit moments have other keys than ordinary ones, so a partial load leaves the template's zeros."""
    is_coded, was_coded = (group.get("state_dtype") == "int8" for group in (entry.group, saved.group))
    if is_coded == was_coded or not takes_codes(entry.param) or bool(coded_keys(saved.state)) != is_coded:
        return
    moments = {key: value for key, value in by_moment(saved.state).items() if key in MOMENT_KEYS}
    if moments and _is_placeholder(moments):
        raise CHECKPOINT.error(
            f"the moments of {entry.name} were not read, since it was saved with another state_dtype.",
            "Load it into an optimizer of the old config, and give its state_dict() to load_optimizer_state.",
        )


@torch.no_grad()
def _zeroed(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.zero_()
    if isinstance(value, dict):
        return {key: _zeroed(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_zeroed, value))
    return type(value)() if isinstance(value, int | float) else value


# Lists of numbers, such as a history of norms, go through DCP as one string. With `full_state_dict`, it
# merges a saved list into the live one item by item, and fails if the saved one is longer.


def _pack_lists(state: Any) -> Any:
    def packed(value: Any) -> Any:
        is_numbers = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
        return _LIST_MARK + json.dumps(value) if is_numbers else value

    return {key: packed(value) for key, value in state.items()} if isinstance(state, Mapping) else state


def _unpack_lists(state: Mapping[str, Any]) -> State:
    def unpacked(value: Any) -> Any:
        if isinstance(value, str) and value.startswith(_LIST_MARK):
            with suppress(ValueError):  # A damaged one stays a string, which loading refuses.
                return json.loads(value.removeprefix(_LIST_MARK))
        return value

    return {key: unpacked(value) for key, value in state.items()}
