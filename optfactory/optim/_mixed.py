"""Several algorithms behind one optimizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from optfactory._problems import quoted
from optfactory._torch_private import hooks_set_aside, step_without_hooks
from optfactory.optim._base import BaseOptimizer, PicklesByPublicName
from optfactory.optim._groups import GroupFinder, algorithm_of
from optfactory.optim._metrics import Metrics, ReducesMetrics
from optfactory.optim._options import Group

_MEMBERS_KEY = "members"
"""In a state dict: by algorithm, what its own state dict holds beside the state and the groups."""


class MixedOptimizer(PicklesByPublicName, GroupFinder, ReducesMetrics, Optimizer):
    """Steps each group with the algorithm that its `optimizer` key names.

    `build_optimizer` returns one when a config's rules name several algorithms. Only this object keeps
    `param_groups` and `state`. A member optimizer borrows its part for one call, so nothing goes stale when a
    trainer clears the groups or `load_state_dict` replaces them.

    Args:
        groups: The parameter groups, each with the key `optimizer`.
        members: An optimizer for each value of that key.
        lr: The config's top-level learning rate, from which some schedulers compute their minimum.

    Example:
        >>> from torch import nn
        >>> from optfactory import build_optimizer
        >>> config = {"name": "adamw", "param_groups": [{"role": "bias", "optimizer": "sgd"}]}
        >>> optimizer = build_optimizer(nn.Linear(4, 2), config)
        >>> type(optimizer).__name__, [group["optimizer"] for group in optimizer.param_groups]
        ('MixedOptimizer', ['adamw', 'sgd'])
    """

    def __init__(self, groups: list[Group], members: Mapping[str, Optimizer], lr: float) -> None:
        self._members = dict(members)
        # OneCycleLR and CyclicLR cycle one key in every group, and choose it from the defaults.
        # Every algorithm can take "momentum", since `step` passes it on as the first beta.
        super().__init__(groups, {"lr": lr, "momentum": 0.0})
        for name, member in self._members.items():
            self.state.update(self._from_member(name, member.state))
            member.param_groups, member.state = [], defaultdict(dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_members": self._members}

    def add_param_group(self, param_group: Group) -> None:
        name = param_group["optimizer"] = algorithm_of(param_group, self._members)
        if name not in self._members:
            raise ValueError(f"This optimizer has {', '.join(self._members)}, but not {quoted(str(name))}.")
        with self._lent(name, self.param_groups) as member:
            member.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._forget_groups()
        for group in self.param_groups:
            if "max_momentum" in group and "momentum" in group and "betas" in group:
                group["betas"] = (group["momentum"], *group["betas"][1:])
        self._step_members()
        return loss

    def _step_members(self) -> None:
        """Raise before any weight changes, if possible. Our classes are checked up front, so they step last."""
        shares, updates = _by_member(self.param_groups), {}
        for name, groups in shares.items():
            if step_without_hooks(type(self._members[name])) is BaseOptimizer.step:
                with self._lent(name, groups) as member:
                    updates[name] = member._prepare()
        # Other libraries' classes have more reasons to refuse than torch's, above all a missing train().
        needs_train = {name for name in shares if hasattr(self._members[name], "train")}
        for name in sorted(
            shares, key=lambda n: (n in updates, n not in needs_train, not self._is_foreign(n))
        ):
            with self._lent(name, shares[name]) as member:
                if name in updates:
                    member._make(updates[name])
                else:
                    step_without_hooks(type(member))(member)

    def train(self) -> None:
        """Call `train()` on the members that have it, such as the schedule-free optimizers."""
        self._call_members(lambda member: getattr(member, "train", lambda: None)())

    def eval(self) -> None:
        self._call_members(lambda member: getattr(member, "eval", lambda: None)())

    def state_dict(self) -> StateDict:
        """Each member saves its own groups, since a class may convert its state or add to it."""
        with hooks_set_aside(self, "state_dict") as (pre_hooks, post_hooks):
            for hook in pre_hooks:
                hook(self)
            saved = super().state_dict()
            saved_groups = _by_member(saved["param_groups"])
            for name, groups in _by_member(self.param_groups).items():
                if self._is_foreign(name):
                    with self._lent(name, groups) as member:
                        own = dict(member.state_dict())
                    keys = dict(zip(_keys(own.pop("param_groups")), _keys(saved_groups[name]), strict=True))
                    saved["state"] |= {
                        keys[key]: value for key, value in own.pop("state").items() if key in keys
                    }
                    if own:
                        saved.setdefault(_MEMBERS_KEY, {})[name] = own
            for hook in post_hooks:
                saved = hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Each member loads its own groups, since each knows its own formats and dtypes."""
        with hooks_set_aside(self, "load_state_dict") as (pre_hooks, post_hooks):
            saved = dict(state_dict)
            for hook in pre_hooks:
                saved = hook(self, saved) or saved
            saved_groups = _by_member(saved["param_groups"])
            state: defaultdict[Any, Any] = defaultdict(dict)
            loaded = {}
            for name, groups in _by_member(self.param_groups).items():
                share = self._for_member(name, saved["state"], _keys(saved_groups[name]))
                own = {**saved.get(_MEMBERS_KEY, {}).get(name, {}), "state": share}
                with self._lent(name, groups, state) as member:
                    member.load_state_dict({**own, "param_groups": saved_groups[name]})
                    state.update(self._from_member(name, member.state))
                    loaded[name] = iter(member.param_groups)
            for key, value in saved["state"].items():
                if isinstance(key, str):  # An entry that the user added, which no member loads.
                    state.setdefault(key, value)
            self.param_groups = [next(loaded[group["optimizer"]]) for group in self.param_groups]
            self.state = state
            self._forget_groups()
            for hook in post_hooks:
                hook(self)

    def report_per_parameter_metrics(self, param: Tensor, name: str, optimizer_metrics: Metrics) -> Metrics:
        """For Composer's `OptimizerMonitor`: the metrics of the parameter's own algorithm, if it has any."""
        group = self._group_of(param)
        if group and hasattr(self._members[group["optimizer"]], "report_per_parameter_metrics"):
            with self._lent(group["optimizer"], [group | {"params": [param]}]) as member:
                return member.report_per_parameter_metrics(param, name, optimizer_metrics)  # type: ignore[no-any-return]
        return optimizer_metrics

    def _call_members(self, call: Callable[[Optimizer], object]) -> None:
        for name, groups in _by_member(self.param_groups).items():
            with self._lent(name, groups) as member:
                call(member)

    @contextmanager
    def _lent(self, name: str, groups: list[Group], state: Any = None) -> Iterator[Any]:
        """Yield the member with `groups` and its part of the state swapped in. It may add to both."""
        member, state = self._members[name], self.state if state is None else state
        is_shared = not self._is_foreign(name)
        share = state if is_shared else defaultdict(dict, self._for_member(name, state, _keys(groups)))
        kept = member.param_groups, member.state
        member.param_groups, member.state = groups, share
        if isinstance(member, GroupFinder):
            member._forget_groups()
        try:
            yield member
        finally:
            if not is_shared:
                state.update(self._from_member(name, member.state))
            member.param_groups, member.state = kept

    def _for_member(self, name: str, state: Mapping[Any, Any], keys: list[Any]) -> dict[Any, Any]:
        share = {key: state[key] for key in keys if key in state}
        if self._is_foreign(name):
            prefix = self._prefix(name)
            marks = [f"{other}/" for other in self._members]
            for key in state:
                if isinstance(key, str) and next(filter(key.startswith, marks), "") == prefix:
                    share[key.removeprefix(prefix)] = state[key]
        return share

    def _from_member(self, name: str, state: Mapping[Any, Any]) -> dict[Any, Any]:
        prefix = self._prefix(name)
        return {prefix + key if isinstance(key, str) else key: value for key, value in state.items()}

    def _prefix(self, name: str) -> str:
        """Two third-party classes may use the same string key in `state`, so all but the first get a prefix."""
        return "" if name == next(filter(self._is_foreign, self._members), name) else f"{name}/"

    def _is_foreign(self, name: str) -> bool:
        """Whether it is a third-party class, which may iterate over all of `state` or add string keys to it."""
        return not type(self._members[name]).__module__.startswith(("torch.optim", "optfactory."))


def member_for(optimizer: Optimizer, group: Group) -> Optimizer:
    """The optimizer whose class steps this group."""
    return (
        optimizer._members[algorithm_of(group, optimizer._members)]
        if isinstance(optimizer, MixedOptimizer)
        else optimizer
    )


def _by_member(groups: list[Group]) -> dict[str, list[Group]]:
    shares = defaultdict(list)
    for group in groups:
        shares[group["optimizer"]].append(group)
    return shares


def _keys(groups: list[Group]) -> list[Any]:
    return [key for group in groups for key in group["params"]]
