"""Which numbered containers are a model's block stacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from torch import nn

from optfactory._model.tree import Part
from optfactory._model.words import name_has
from optfactory._model.wrappers import class_names


class _Grade(IntEnum):
    """How much a numbered container looks like a stack. Only a model's best grade counts."""

    ACCESSORY = 0
    """Single heads, embeddings, projections or experts, which are never a stack."""
    SIDE_BLOCKS = 1
    """The same made of several layers each, which count only in a model that has nothing better."""
    STEPS = 2
    """A chain of single layers or of unlike members, as in `Sequential(Linear, GELU, Linear)`."""
    LAYERS = 3
    """A list of single layers."""
    BLOCKS = 4
    """Members that are made of several layers."""


class _Run(NamedTuple):
    path: str
    numbers: range
    grade: _Grade


def find_stacks(root: Part) -> dict[str, range]:
    """The path of each stack and the numbers that its blocks have in their names, in model order."""
    runs = _outermost_runs(root, "")
    best = max([_Grade.SIDE_BLOCKS, *(run.grade for run in runs)])
    return {run.path: run.numbers for run in runs if run.grade == best}


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_number(name: str) -> bool:
    return name.isdecimal() and name == str(int(name))


def _outermost_runs(part: Part, path: str) -> list[_Run]:
    grade = _grade(part, path.rpartition(".")[2])
    inner = [] if grade == _Grade.BLOCKS else list(_inner_runs(part, path))
    if grade is None or any(run.grade == _Grade.BLOCKS for run in inner):
        return inner
    return [_Run(path, _numbers(part, grade), grade)]


def _numbers(part: Part, grade: _Grade) -> range:
    # Members without parameters count too: a pipeline part keeps placeholders for the other parts' blocks.
    start, stop = 0, 1 + max(int(name) for name in part.member_names if is_number(name))
    if grade == _Grade.BLOCKS and isinstance(part.module, nn.Sequential):
        # A whole model may be one chain: an embedding, the blocks, and then a norm and a head.
        members = [child for child in part.children if is_number(child.name)]
        blocks = [int(child.name) for child in members if not child.part.is_layer]
        start = blocks[0] if members[0].part.is_layer else start
        stop = blocks[-1] + 1 if members[-1].part.is_layer else stop
    return range(start, stop)


def _inner_runs(part: Part, path: str) -> Iterator[_Run]:
    kinds = Counter(child.part for child in part.children)
    for child in part.children:
        if child.part.is_layer:
            continue
        inner = join(path, child.name)
        for run in _outermost_runs(child.part, inner):
            # A module that repeats is a block, even without a number, and a chain inside it is no stack.
            if run.grade > _Grade.STEPS or run.path == inner or kinds[child.part] == 1:
                yield run


def _grade(part: Part, name: str) -> _Grade | None:
    members = [child.part.base for child in part.children if is_number(child.name)]
    if not members:
        return None
    blocks = Counter(class_names(member.module) for member in members if member.children)
    if name_has(name, "accessory") or all(isinstance(member.module, nn.Embedding) for member in members):
        return _Grade.SIDE_BLOCKS if blocks and not name_has(name, "experts") else _Grade.ACCESSORY
    if not isinstance(part.module, nn.Sequential):
        return _Grade.BLOCKS if blocks else _Grade.LAYERS
    # A Sequential may as well be a chain of unlike things: an embedding, a whole encoder and a head.
    if max(blocks.values(), default=0) > 1 or blocks.total() == len(members) == 1:
        return _Grade.BLOCKS
    return _Grade.STEPS
