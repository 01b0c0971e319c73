"""Have any class take one step in several calls, each of which sees only some of the parameters."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import NoneType

from torch import Tensor
from torch.optim import Optimizer

from optfactory.optim._groups import is_named
from optfactory.optim._options import Group
from optfactory.optim._schema import leaves

_MEMBERS = ("params", "param_names")
_CONSTANTS = frozenset({bool, float, int, str, tuple, NoneType})


def elements_to_gather(model_elements: int) -> int:
    """In backward, gradients wait until they have this many elements, since each call has a fixed cost.

    `model_elements` includes frozen weights, beside which the gradients of an adapter hardly count.
    """
    return min(model_elements // 16, 1 << 22)


def waits_for_the_end(shape: Sequence[int], is_tied: bool, is_sharded: bool) -> bool:
    """Whether a parameter is updated only at the end of the backward pass.

    Under reentrant checkpointing, a tied weight gets its gradient in several parts. Vectors are small, and with
    eight-bit state they need another kernel than the matrices. But under FSDP2, a vector's gradient would keep
    its whole layer's in memory.
    """
    return is_tied or (not is_sharded and len(shape) < 2 and math.prod(shape) < 1 << 16)


class StepInParts:
    """Some classes count steps in their groups. So each call gets copies, and the groups change once, in `finish`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._places = _places(optimizer)
        self._done: set[int] = set()
        self._changes: dict[int, Group] = {}

    def already_stepped(self, params: Sequence[Tensor]) -> list[Tensor]:
        return [param for param in params if id(param) in self._done]

    @contextmanager
    def only(self, optimizer: Optimizer, params: Sequence[Tensor]) -> Iterator[None]:
        """In this block the optimizer's groups hold just these parameters."""
        ids = set(map(id, params))
        if not ids <= self._places.keys():  # A group has been added since the step began.
            self._places = _places(optimizer)
        groups, members = optimizer.param_groups, defaultdict(list)
        for number, at in sorted(map(self._places.__getitem__, ids & self._places.keys())):
            members[number].append(at)
        whole = list(groups)
        groups[:] = parts = [_part(whole[number], places) for number, places in members.items()]
        try:
            yield
        finally:
            groups[:] = whole
        for number, part in zip(members, parts, strict=True):
            self._changes[number] = _changes(whole[number], part)
        self._done |= ids

    def finish(self, optimizer: Optimizer) -> None:
        for number, changes in self._changes.items():
            optimizer.param_groups[number].update(changes)


def _places(optimizer: Optimizer) -> dict[int, tuple[int, int]]:
    """By a parameter's `id`, the index of its group and its own in there."""
    groups = enumerate(optimizer.param_groups)
    return {id(param): (number, at) for number, group in groups for at, param in enumerate(group["params"])}


def _changes(group: Group, part: Group) -> Group:
    """What the class has written into a part. Tensors always count, since comparing them could wait for the device."""
    changes = {}
    for key, value in part.items():
        if key not in _MEMBERS and (key not in group or value is not group[key]):
            has_tensors = any(hasattr(leaf, "shape") for leaf in leaves([value, group.get(key)]))
            if key not in group or has_tensors or value != group[key]:
                changes[key] = value
    return changes


def _part(group: Group, places: Sequence[int]) -> Group:
    part = group | {key: [group[key][at] for at in places] for key in _MEMBERS[: 1 + is_named(group)]}
    for key, value in group.items():
        if type(value) not in _CONSTANTS and key not in (*_MEMBERS, "lr"):
            part[key] = copy.deepcopy(value)
    return part
