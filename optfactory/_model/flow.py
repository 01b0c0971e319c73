"""The order in which data passes through a model, down to its blocks but not into them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from optfactory._model.forward import DottedName, references
from optfactory._model.info import Block
from optfactory._model.stacks import is_number, join
from optfactory._model.tree import Child, Part, Slot
from optfactory._model.words import name_has
from optfactory._torch_private import members


class Site(NamedTuple):
    """One step on the data's way: a block, a layer outside the blocks, or a bare parameter."""

    path: str
    start: int
    """The position of its first parameter in the tree's lists."""
    part: Part
    slot: Slot | None = None
    """The parameter, if it is a bare one. `part` is its owner then."""
    block: Block | None = None

    @property
    def span(self) -> slice:
        """Where its parameters are in the tree's lists."""
        return slice(self.start, self.start + (1 if self.slot else self.part.size))


def trace(root: Part, stacks: Mapping[str, range]) -> list[Site]:
    """Every site of a model, upstream ones first."""
    towers = {path for stack in stacks for path in accumulate(stack.split("."), join)}

    def visit(part: Part, path: str, start: int, block: Block | None) -> Iterator[Site]:
        if part.is_layer:
            yield Site(path, start, part, block=block)
            return
        is_stack = path in stacks
        members: list[Slot | Child] = [*part.slots, *part.children]
        in_order = members if is_stack else in_order_of_use(members, part, path, towers)
        for member in in_order:
            inner, offset = join(path, member.name), start + member.offset
            if isinstance(member, Slot):
                yield Site(inner, offset, part, member, block)
            elif not is_stack or not is_number(member.name) or int(member.name) not in stacks[path]:
                yield from visit(member.part, inner, offset, block)
            else:
                own = Block(path, stacks[path].index(int(member.name)), inner)
                if _is_appendix(member, part):
                    yield from visit(member.part, inner, offset, own)
                else:
                    yield Site(inner, offset, member.part, block=own)

    return list(visit(root, "", 0, None))


def _is_appendix(member: Child, stack: Part) -> bool:
    """Whether a stack's member is the odd one at its end, as in `Sequential(*blocks, Sequential(norm, head))`."""
    if member is not stack.children[-1] or len(stack.children) < 2:
        return False
    return _is_chain_of_layers(member.part) and not _is_chain_of_layers(stack.children[-2].part)


def _is_chain_of_layers(part: Part) -> bool:
    return isinstance(part.module, nn.Sequential) and all(child.part.is_layer for child in part.children)


def in_order_of_use(
    members: list[Slot | Child], part: Part, path: str, towers: set[str]
) -> list[Slot | Child]:
    """`towers` holds the paths of the stacks and of the modules that they lie in."""
    deep = {child.name for child in part.children if join(path, child.name) in towers}
    used: dict[str, int] = {}
    for time, reference in enumerate(references(part.module)):
        if _uses_member(part.module, reference):
            # A tower is often asked for its length or its embedding before it runs, so its last use counts.
            name = reference[1]
            used[name] = time if name in deep else used.get(name, time)

    # A member that `forward` does not name stays behind the one registered before it.
    times, time = {}, -1
    for member in members:
        name = member.name.partition(".")[0]
        time = used.get(name, time)
        hint = 0 if name in used or name in deep else name_has(name, "final") - name_has(name, "token")
        times[member.name] = (hint, time)
    return sorted(members, key=lambda member: times[member.name])


def _uses_member(module: nn.Module, reference: DottedName) -> bool:
    """`self.encoder` and `self.encoder.embed` are uses. `self.encoder.config` only asks about it."""
    if reference[0] != "self" or len(reference) < 2:
        return False
    if len(reference) == 2:
        return True
    params, children = members(module)
    member = children.get(reference[1], params.get(reference[1]))
    inner = reference[2]
    return callable(getattr(type(member), inner, None)) or inner in getattr(member, "_modules", ())
