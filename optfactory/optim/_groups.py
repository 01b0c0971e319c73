"""Look parameters up in `param_groups` each time. Trainers rebuild the groups, so a kept reference goes stale."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from optfactory.optim._options import Group


class Entry(NamedTuple):
    name: str
    param: Tensor
    group: Group


def is_named(group: Group) -> bool:
    """False once a trainer has put flat parameters in place of the named ones."""
    return len(group.get("param_names", ())) == len(group["params"])


def algorithm_of(group: Group, algorithms: Iterable[str]) -> str:
    """The group's `optimizer` key. A group that the user added may lack it, and gets the first of `algorithms`."""
    return group.get("optimizer") or next(iter(algorithms))


def group_labels(groups: Sequence[Group]) -> list[str]:
    """Each group's name. One that the user added without a name, or with one in use, gets its index too."""
    labels: dict[str, None] = {}
    for at, group in enumerate(groups):
        label = group.get("name", f"group_{at}")
        while label in labels:
            label = f"{label}_{at}"
        labels[label] = None
    return list(labels)


def entries(optimizer: Optimizer) -> Iterator[Entry]:
    for group in optimizer.param_groups:
        if is_named(group):
            for name, param in zip(group.get("param_names", ()), group["params"], strict=True):
                yield Entry(name, param, group)


class GroupFinder:
    """Finds a parameter's group for a monitor, which asks about every parameter in turn after a step."""

    param_groups: list[Group]
    _group_by_id: dict[int, Group] | None = None

    def _group_of(self, param: Tensor) -> Group | None:
        if self._group_by_id is None:
            self._group_by_id = {id(p): group for group in self.param_groups for p in group["params"]}
        return self._group_by_id.get(id(param))

    def _forget_groups(self) -> None:
        """To be called in each step and each load, since anyone may have changed the groups."""
        self._group_by_id = None


def set_trainable(param: Tensor, trainable: bool) -> None:
    if param.requires_grad != trainable:
        param.requires_grad = trainable  # A lazy parameter refuses requires_grad_().
    if not trainable:
        param.grad = None  # A stale gradient would keep moving it.
