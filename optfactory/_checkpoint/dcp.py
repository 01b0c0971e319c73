"""All that `torch.distributed.checkpoint` (DCP) needs beyond an ordinary save and load.

DCP loads into a template that a new optimizer makes, and raises when the template and the checkpoint differ
in their keys. So while DCP looks, every parameter that any stage trains has state: placeholders of zeros for
those that have not stepped yet. Loading drops the placeholders again.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._algorithms.state import leaves
from optfactory._checkpoint.format import CHECKPOINT, HAS_STATE, USE_CARRY
from optfactory._checkpoint.live import LiveRun, factory_of, options_of
from optfactory._model.wrappers import clean_name, shared_prefixes
from optfactory._problems import some
from optfactory._torch_private import called_by_dcp, is_dcp_loading, is_fsdp1_shard
from optfactory.optim._base import MOMENT_KEYS
from optfactory.optim._groups import Entry, entries, is_named
from optfactory.optim._moments import by_moment, coded_keys, takes_codes
from optfactory.optim._options import Group, State
from optfactory.optim._shards import local_values

_LIST_MARK = "list:"
_ANY_NAMES = ("*",)


class DcpSession:
    """What must stay in place across the calls of one DCP load: its step, its save and the load itself."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._held = ExitStack()

    def end(self) -> None:
        """Any other call ends it too, since a load that raises inside DCP never reaches the optimizer."""
        self._held.close()

    def takes_step(self, optimizer: Optimizer) -> bool:
        """Stand in for the step that DCP takes to make an optimizer's state. False for any other step."""
        self.end()
        if optimizer.state or not called_by_dcp():
            return False
        optimizer.zero_grad()
        if (
            is_dcp_loading()
        ):  # DCP is about to pick out the saved state of whatever is trainable and has state.
            self._held.enter_context(self._run.all_trainable(optimizer))
            self._held.enter_context(_placeholders(optimizer, self._run))
        return True

    def state_dict(self, optimizer: Optimizer) -> StateDict:
        """The class's own state dict, in the form that DCP needs if DCP is asking."""
        if not is_dcp_loading():
            self.end()
        if not called_by_dcp():
            return type(optimizer).state_dict(optimizer)
        self._held.enter_context(_placeholders(optimizer, self._run))
        try:
            saved = type(optimizer).state_dict(optimizer)
        finally:
            if not is_dcp_loading():
                self.end()
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            if not (factory := factory_of(self._run, group)).has_known_state:
                # Some classes add a count of steps to a group only in their first step.
                saved_group.update(_zeroed(factory.first_group(options_of(self._run, group))) | saved_group)
        return {**saved, "state": {key: _pack_lists(state) for key, state in saved["state"].items()}}

    def make_alike_in_all_parts(self, saved: StateDict) -> None:
        """Under another split, one group holds parameters of several old parts, whose groups must agree."""
        for group in saved["param_groups"] if self._run.whole_groups and called_by_dcp() else ():
            group.update({"param_names": _ANY_NAMES, HAS_STATE: ""})


def withheld_names(optimizer: Optimizer) -> Collection[str]:
    """The parameters whose saved state DCP does not hand over. In its place it gives the live state."""
    return (
        {name for name, param, _ in entries(optimizer) if not param.requires_grad} if is_dcp_loading() else ()
    )


def advice_on_lost_state(param: Tensor) -> str:
    if is_fsdp1_shard(param) and not called_by_dcp():
        return (
            "FSDP1's sharded state is read into a template, and a new optimizer's is empty. Accelerate loads "
            "SHARDED_STATE_DICT that way, so save with FULL_STATE_DICT, or use FSDP2."
        )
    if not called_by_dcp():
        return "The checkpoint is incomplete."
    return (
        "Into an optimizer that already has state or gradients, torch.distributed.checkpoint loads only some. "
        "Call optimizer.state.clear() and optimizer.zero_grad() first."
    )


def names_from_keys(group: Group) -> Sequence[str] | None:
    """The saved names of a group that DCP has put together, in the order of its keys. Else None.

    DCP's keys follow the live groups, while `param_names` are as they were saved. The keys are names too,
    but in the model that DCP was given, which may wrap ours.
    """
    if not all(isinstance(key, str) for key in group["params"]) or not called_by_dcp():
        return None
    names, cleaned = group["param_names"], [clean_name(key) for key in group["params"]]
    if tuple(names) == _ANY_NAMES:
        return cleaned
    for prefix in ("", *shared_prefixes(cleaned)):
        if {key.removeprefix(prefix) for key in cleaned} == set(names):
            return [key.removeprefix(prefix) for key in cleaned]
    raise CHECKPOINT.error(
        f"group {group.get('name', '')!r} was saved with {some(names)}, and now has {some(cleaned)}.",
        USE_CARRY,
    )


# Placeholders.


@contextmanager
def _placeholders(optimizer: Optimizer, run: LiveRun) -> Iterator[None]:
    added = {}
    for group in optimizer.param_groups:
        names = group["param_names"] if is_named(group) else [""] * len(group["params"])
        for name, param in zip(names, group["params"], strict=True):
            if run.is_trained(name, param) and not optimizer.state.get(param):
                added[param] = _zeroed(
                    factory_of(run, group).first_state(options_of(run, group), param) or {}
                )
    optimizer.state.update(added)
    try:
        yield
    finally:
        for param in added:
            optimizer.state.pop(param, None)


def is_placeholder(state: Mapping[str, Any]) -> bool:
    """Whether every number in `state` is zero."""
    values = leaves(state)
    tensors = sorted((local_values(value) for value in values if isinstance(value, Tensor)), key=Tensor.numel)
    return not any(value for value in values if isinstance(value, Number)) and not any(
        map(Tensor.any, tensors)
    )


def kept_its_template(state: State, saved_group: Group, entry: Entry) -> bool:
    """Whether a partial load left the moments at zero, because eight-bit ones have other keys."""
    is_coded, was_coded = (group.get("state_dtype") == "int8" for group in (entry.group, saved_group))
    if is_coded == was_coded or not takes_codes(entry.param) or bool(coded_keys(state)) != is_coded:
        return False
    moments = {key: value for key, value in by_moment(state).items() if key in MOMENT_KEYS}
    return bool(moments) and is_placeholder(moments)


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


def unpack_lists(state: Mapping[str, Any]) -> State:
    def unpacked(value: Any) -> Any:
        if isinstance(value, str) and value.startswith(_LIST_MARK):
            with suppress(ValueError):  # A damaged one stays a string, which loading refuses.
                return json.loads(value.removeprefix(_LIST_MARK))
        return value

    return {key: unpacked(value) for key, value in state.items()}
