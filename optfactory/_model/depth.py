"""A model's real repeated blocks, through stages, chunks and sibling stacks, in the order of their use.

A block is a numbered module of several weight matrices that repeats. One that mostly consists of further
blocks is a stage, and gives way to them. A model without blocks, such as VGG, counts its numbered layers.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from optfactory._model.flow import in_order_of_use
from optfactory._model.stacks import is_number, join
from optfactory._model.tree import Child, Part, Slot
from optfactory._model.words import name_has
from optfactory._model.wrappers import class_names

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Stretch(NamedTuple):
    """Parameters that stand together in the tree's lists."""

    start: int
    size: int
    block: str | None
    """The path of the block that they make up, or None outside the blocks."""


def stretches(root: Part) -> list[Stretch]:
    """All of a model's parameters, upstream ones first."""
    finder = _BlockFinder(root)
    blocks = {path for path, _ in finder.blocks_in(root, False)} or set(_numbered_layers(root, ""))
    towers = {path for block in blocks for path in accumulate(block.split("."), join)} - blocks

    def visit(part: Part, path: str, start: int) -> Iterator[Stretch]:
        if path in blocks or (path and path not in towers):
            yield Stretch(start, part.size, path if path in blocks else None)
            return
        members: list[Slot | Child] = [*part.slots, *part.children]
        is_chain = isinstance(part.module, nn.ModuleList) or (
            isinstance(part.module, nn.Sequential) and type(part.module).forward is nn.Sequential.forward
        )
        ordered = members if is_chain else in_order_of_use(members, part, path, towers | blocks)
        for prefix, offset, member in _interleaved(ordered, path, towers):
            if isinstance(member, Slot):
                yield Stretch(start + offset + member.offset, 1, None)
            else:
                yield from visit(member.part, join(prefix, member.name), start + offset + member.offset)

    return list(visit(root, "", 0))


def _interleaved(
    members: list[Slot | Child], path: str, towers: set[str]
) -> list[tuple[str, int, Slot | Child]]:
    """Lists of one length beside a list of stages are walked in step with it: a stem, a stage, a norm, and again."""
    lists = [m for m in members if isinstance(m, Child) and isinstance(m.part.module, nn.ModuleList)]
    staged = [
        m for m in lists if any(join(path, f"{m.name}.{child.name}") in towers for child in m.part.children)
    ]
    together = [
        m for m in lists if len(staged) == 1 and len(m.part.children) == len(staged[0].part.children) > 1
    ]
    found: list[tuple[str, int, Slot | Child]] = []
    for member in members:
        if not any(member is one for one in together):
            found.append((path, 0, member))
        elif member is staged[0]:
            rows = zip(*(one.part.children for one in together), strict=True)
            found += [
                (join(path, one.name), one.offset, c)
                for row in rows
                for one, c in zip(together, row, strict=True)
            ]
    return found


class _BlockFinder:
    def __init__(self, root: Part) -> None:
        self._matrices = cache(self._count_matrices)
        self.blocks_in = cache(self._blocks_in)
        parts, pending = {root}, [root]
        while pending:
            new = {child.part for child in pending.pop().children} - parts
            parts |= new
            pending += new
        # A stage with a single block has no repeat to show, so the class counts wherever it repeats.
        self._repeated = {
            names
            for part in parts
            for names, times in Counter(
                class_names(child.part.module) for child in self._candidates(part)
            ).items()
            if times > 1
        } - {class_names(container()) for container in _CONTAINERS}

    def _blocks_in(self, part: Part, is_in_block: bool) -> tuple[tuple[str, Part], ...]:
        """`is_in_block` says that `part` lies in something that is a block unless it proves to be a stage."""
        repeating = self._repeating(part, is_in_block)
        found: dict[str, list[tuple[str, Part]]] = {}
        for child in part.children:
            if child.part.is_layer or _is_accessory(child.name):
                continue
            inner = self.blocks_in(child.part, is_in_block or child.name in repeating)
            is_stage = 2 * sum(self._matrices(block) for _, block in inner) > self._matrices(child.part)
            is_block = child.name in repeating and not is_stage
            found[child.name] = [("", child.part)] if is_block else list(inner)
        # Beside stages of blocks, a stage of units with one convolution each counts too.
        stages = [
            c
            for c in part.children
            if type(c.part.module) in _CONTAINERS and is_number(c.name) and c.name in found
        ]
        if any(path for stage in stages for path, _ in found[stage.name]):
            for stage in stages:
                units = stage.part.children
                if all(not unit.part.is_layer and self._matrices(unit.part) == 1 for unit in units):
                    found[stage.name] = [(unit.name, unit.part) for unit in units]
        return tuple(
            (join(name, path) if path else name, block) for name in found for path, block in found[name]
        )

    def _repeating(self, part: Part, is_in_block: bool) -> set[str]:
        candidates = {child.name: class_names(child.part.module) for child in self._candidates(part)}
        alike = Counter(candidates.values())
        found = {name for name, kind in candidates.items() if alike[kind] > 1 or kind in self._repeated}
        # Any member of a model's own list is a block, and so is the odd one out among the blocks of a stage.
        takes_all = bool(found) if is_in_block else isinstance(part.module, nn.ModuleList | nn.ModuleDict)
        return found | {name for name in candidates if takes_all and is_number(name)}

    def _candidates(self, part: Part) -> list[Child]:
        """A convolution with its norm is one layer, and `attn1` or `branch2` is a part of one block."""
        return [
            child
            for child in part.children
            if re.search(r"[0-9]", child.name) and self._matrices(child.part) > 1
            if not name_has(child.name, "attention")
            and not name_has(child.name, "branch")
            and not _is_accessory(child.name)
        ]

    def _count_matrices(self, part: Part) -> int:
        own = sum(map(_is_matrix, part.base.slots))
        return own + sum(self._matrices(c.part) for c in part.base.children)


def _is_accessory(name: str) -> bool:
    return name_has(name, "accessory") or name_has(name, "stem")


def _is_matrix(slot: Slot) -> bool:
    return len(slot.shape) > 1 and (slot.name.endswith("weight") or sum(size != 1 for size in slot.shape) > 1)


def _numbered_layers(part: Part, path: str) -> Iterator[str]:
    for child in part.children:
        inner = join(path, child.name)
        if _is_accessory(child.name) or isinstance(child.part.base.module, nn.Embedding):
            continue
        deeper = [] if child.part.is_layer else list(_numbered_layers(child.part, inner))
        if is_number(child.name) and len(deeper) < 2 and (deeper or _has_matrix(child.part)):
            yield inner
        else:
            yield from deeper


def _has_matrix(part: Part) -> bool:
    return any(map(_is_matrix, part.slots)) or any(_has_matrix(child.part) for child in part.children)
