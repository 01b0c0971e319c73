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
        self._waiting = {
            id(param): (number, at)
            for number, group in enumerate(optimizer.param_groups)
            for at, param in enumerate(group["params"])
        }
        self._changes: dict[int, Group] = {}

    def not_waiting(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Those that an earlier call has had, or that are in no group."""
        return [param for param in params if id(param) not in self._waiting]

    @contextmanager
    def only(self, optimizer: Optimizer, params: Sequence[Tensor]) -> Iterator[None]:
        """In this block the optimizer's groups hold just these parameters, which must be waiting."""
        groups, members = optimizer.param_groups, defaultdict(list)
        for number, at in sorted(map(self._waiting.__getitem__, map(id, params))):
            members[number].append(at)
        whole = list(groups)
        groups[:] = parts = [_part(whole[number], places) for number, places in members.items()]
        try:
            yield
        finally:
            groups[:] = whole
        for number, part in zip(members, parts, strict=True):
            was = whole[number]
            self._changes[number] = {
                k: v for k, v in part.items() if k not in _MEMBERS and v is not was.get(k, was)
            }
        for param in params:
            del self._waiting[id(param)]

    def finish(self, optimizer: Optimizer) -> None:
        for number, changes in self._changes.items():
            optimizer.param_groups[number].update(changes)


def _part(group: Group, places: Sequence[int]) -> Group:
    part = group | {key: [group[key][at] for at in places] for key in _MEMBERS[: 1 + is_named(group)]}
    for key, value in group.items():
        if type(value) not in _CONSTANTS and key not in (*_MEMBERS, "lr"):
            part[key] = copy.deepcopy(value)
    return part
