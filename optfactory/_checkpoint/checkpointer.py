"""One save and one load, from the user's hooks to the class's own method and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._algorithms.state import StateSpec, is_amount
from optfactory._checkpoint.dcp import DcpSession, withheld_names
from optfactory._checkpoint.format import HAS_STATE, GroupRecord, Progress, StateRecord
from optfactory._checkpoint.live import LiveRun, factory_of
from optfactory._checkpoint.matching import LoadReport, StateMatcher
from optfactory._checkpoint.settings import added_keys, spell_options
from optfactory._torch_private import Hooks, called_by_dcp, hooks_set_aside
from optfactory.optim._groups import entries, is_named
from optfactory.optim._options import Group, State


class Checkpointer:
    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self.dcp = DcpSession(run)

    def state_dict(self, optimizer: Optimizer) -> StateDict:
        with hooks_set_aside(optimizer, "state_dict") as (pre_hooks, post_hooks):
            for hook in pre_hooks:
                hook(optimizer)
            self._run.refresh_names(optimizer)
            saved = self.dcp.state_dict(optimizer)
            if _is_torchs_format(saved):
                self._add_records(optimizer, saved)
                self.dcp.make_alike_in_all_parts(saved)
            for hook in post_hooks:
                saved = hook(optimizer, saved) or saved
        return saved

    def load_state_dict(self, optimizer: Optimizer, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        with hooks_set_aside(optimizer, "load_state_dict") as (pre_hooks, post_hooks):
            state_dict = _through(pre_hooks, optimizer, state_dict)
            result = self._load(optimizer, state_dict, args, kwargs)
            for hook in post_hooks:
                hook(optimizer)
        return result

    def load_by_name(self, optimizer: Optimizer, state_dict: Any) -> LoadReport:
        self.dcp.end()
        with hooks_set_aside(optimizer, "load_state_dict") as (pre_hooks, post_hooks):
            state_dict = _through(pre_hooks, optimizer, state_dict)
            names = self._run.refresh_names(optimizer)
            fitted, report = StateMatcher(optimizer, self._run, state_dict, names).by_name()
            progress = self._progress(state_dict, is_exact=False)
            _load_fitted(optimizer, fitted)
            self._run.resume(optimizer, progress, took_other_rates=False)
            for hook in post_hooks:
                hook(optimizer)
        return report

    def after_class_saved(self, optimizer: Optimizer, saved: StateDict) -> None:
        """A post-hook for calls that pass the driver by, as those on Lightning's wrapper do."""
        if _is_torchs_format(saved) and not saved["param_groups"][0].get(HAS_STATE) and not called_by_dcp():
            self._add_records(optimizer, saved)

    def after_class_loaded(self, optimizer: Optimizer) -> None:
        if optimizer.param_groups[0].get(HAS_STATE):  # The driver's own load leaves this key empty.
            self._resume_from_groups(optimizer)

    def _resume_from_groups(self, optimizer: Optimizer) -> None:
        progress = self._progress({"param_groups": optimizer.param_groups})
        for group in optimizer.param_groups:
            group.pop(HAS_STATE, None)
        self._run.resume(optimizer, progress, took_other_rates=False)

    def _load(self, optimizer: Optimizer, state_dict: Any, args: Any, kwargs: Any) -> Any:
        names, withheld = self._run.refresh_names(optimizer), withheld_names(optimizer)
        self.dcp.end()
        has_own_format = not _is_torchs_format(state_dict) and not _is_torchs_format(
            type(optimizer).state_dict(optimizer)
        )
        if has_own_format or not all(group["params"] and is_named(group) for group in optimizer.param_groups):
            result = type(optimizer).load_state_dict(optimizer, state_dict, *args, **kwargs)
            self._resume_from_groups(optimizer)
            return result
        matcher = StateMatcher(optimizer, self._run, state_dict, names, withheld)
        fitted, progress = matcher.exactly(), self._progress(state_dict)
        result = _load_fitted(optimizer, fitted, *args, **kwargs)
        self._run.resume(optimizer, progress, matcher.took_other_rates)
        return result

    def _progress(self, state_dict: StateDict, is_exact: bool = True) -> dict[str, Progress]:
        """By the group's name. A checkpoint without a count is taken to be as far as its state has come."""
        found = {group.get("name", ""): Progress.of(group) for group in state_dict["param_groups"]}
        progress = {name: value for name, value in found.items() if value}
        if not progress and self._run.timeline.counts_steps:
            states = [state for state in state_dict.get("state", {}).values() if isinstance(state, Mapping)]
            counts = [int(state["step"]) for state in states if is_amount(state.get("step"))]
            progress = dict.fromkeys(found, Progress(max(counts, default=0), 0, 0, ""))
        self._run.check_schedule(progress, is_exact)
        return progress

    def _add_records(self, optimizer: Optimizer, saved: StateDict) -> None:
        specs: dict[str, StateSpec] = {}
        shared = [key for key in saved["state"] if isinstance(key, str)]
        outside = [str(key) for key in saved if key not in ("state", "param_groups")]
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            # The live state decides what is marked, since the saved one may hold DCP's placeholders.
            pairs = [
                (saved["state"].get(key) if optimizer.state.get(param) else None, param)
                for key, param in zip(saved_group["params"], group["params"], strict=True)
            ]
            is_settled = self._is_settled(optimizer, group, specs)
            states = (
                []
                if is_settled
                else [StateRecord.of(state, param) if state else None for state, param in pairs]
            )
            marks = [bool(state) for state, _ in pairs]
            record = GroupRecord(marks, states if any(marks) else (), shared, outside)
            planned = self._run.planned_options.get(group.get("name", ""))
            if planned and not factory_of(self._run, group).has_known_state:
                kept = {key: value for key, value in planned.items() if key in group}
                record = record._replace(planned=spell_options(kept), added=added_keys(group, planned))
            saved_group[HAS_STATE] = record.as_text()
            shared, outside = [], []

    def _is_settled(self, optimizer: Optimizer, group: Group, specs: dict[str, StateSpec]) -> bool:
        """Whether a load can tell from the algorithm alone what the group's state must hold."""
        factory = factory_of(self._run, group)
        if not factory.has_known_state:
            return False
        # Groups that differ only in their rates keep the same state, and there may be hundreds.
        ignored = ("params", "param_names", "name", "lr", "initial_lr", "weight_decay")
        key = repr({key: value for key, value in group.items() if key not in ignored})
        try:
            spec = specs[key] = specs.get(key) or StateSpec(factory, group)
        except (ValueError, TypeError):  # Someone has put a value there that the constructor would refuse.
            return False
        states = ((optimizer.state[param], param) for param in group["params"] if optimizer.state.get(param))
        return all(
            spec.is_exact(p) and not spec.wrong_keys(s, p) and not spec.wrong_value(s, p) for s, p in states
        )


def _through(pre_hooks: Hooks, optimizer: Optimizer, state_dict: Any) -> Any:
    for hook in pre_hooks:
        state_dict = dict(state_dict) if isinstance(state_dict, Mapping) else state_dict
        state_dict = hook(optimizer, state_dict) or state_dict
    return state_dict


def _is_torchs_format(state_dict: Any) -> bool:
    return isinstance(state_dict, Mapping) and state_dict.keys() >= {"state", "param_groups"}


def _load_fitted(optimizer: Optimizer, fitted: StateDict, *args: Any, **kwargs: Any) -> Any:
    """Have the class load a state dict in its own layout. If it raises halfway, nothing has changed."""
    before = dict(vars(optimizer))
    try:
        result = type(optimizer).load_state_dict(optimizer, fitted, *args, **kwargs)
    except BaseException:
        vars(optimizer).update(before)
        raise
    for key, (_, param, _) in enumerate(entries(optimizer)):
        if key in fitted["state"] and param in optimizer.state:
            _undo_casts(optimizer.state[param], fitted["state"][key], param)
    return result


def _undo_casts(loaded: State, saved: State, param: Tensor) -> None:
    """torch casts all state but `step` to its parameter's dtype, and garbles text.

    Beside bfloat16 weights that rounds running scalars such as NAdam's `mu_product`, and the resumed run
    parts from the unbroken one. Masks and indices would come back as floats.
    """
    for key, value in saved.items():
        cast = loaded.get(key)
        if isinstance(value, str) and isinstance(cast, str):
            loaded[key] = value
        elif isinstance(value, Tensor) and isinstance(cast, Tensor) and key != "step":
            is_real = value.is_floating_point() or value.is_complex()
            is_running_scalar = value.ndim == 0 and param.ndim > 0
            loaded[key] = value.to(cast.device) if is_running_scalar or not is_real else cast
