"""The map of a model: a row for each run of alike layers, a column for each submodule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from itertools import groupby
from string import ascii_uppercase
from typing import NamedTuple

from optfactory._explain.drawing import WIDTH, Cell, Piece, Section, width_of
from optfactory._explain.facts import Facts
from optfactory._explain.folding import fold, ranges
from optfactory._plan.decisions import GroupDecision
from optfactory._problems import printable

LEGEND = "A letter is a group above, x0.5 scales its update, and - is frozen."
_MOST_PARTS = 8


class Mark(NamedTuple):
    owner: int
    """The default group is 0 and each rule has the next number. Frozen is -1."""
    scale: float = 1.0


_FROZEN = Mark(-1)
Path = tuple[str, ...]


def owner_numbers(groups: Iterable[GroupDecision]) -> dict[str, int]:
    """A number for each group's name. Groups that one rule was split into by their scales share one."""
    numbers: dict[int, int] = {}
    return {group.name: numbers.setdefault(id(group.rule), len(numbers)) for group in groups}


def letter(owner: int) -> Piece:
    cycles, index = divmod(owner, len(ascii_uppercase))
    return Piece(ascii_uppercase[index] + (str(cycles) if cycles else ""), owner)


def map_sections(facts: Facts, trainable: Set[int]) -> Iterator[Section]:
    """A table for each stack, and one for each stretch of the model between them."""
    owners = owner_numbers(facts.decisions.groups)
    marks = {group.name: Mark(owners[group.name], group.scale) for group in facts.decisions.groups}
    stacks: dict[str, dict[int, dict[Path, set[Mark]]]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(set))
    )
    order: list[tuple[str | None, str, Mark]] = []
    tied: list[tuple[str | None, str, Mark]] = []
    for at, info in enumerate(facts.params):
        mark = marks[facts.groups[at].name] if at in trainable else _FROZEN
        for name in info.names:
            block = next((block for block in info.blocks if name.startswith(f"{block.path}.")), None)
            if block is None:
                (order if name == info.name else tied).append((None, name.rpartition(".")[0] or name, mark))
                continue
            if block.stack not in stacks:
                order.append((block.stack, "", mark))
            inside = name.removeprefix(f"{block.path}.").split(".")
            stacks[block.stack][block.number][tuple(inside[:-1][:2] or inside)].add(mark)
    order += [(None, f"{module} (tied)", mark) for _, module, mark in tied]
    for stack, stretch in groupby(order, lambda item: item[0]):
        if stack is not None:
            yield from _stack_sections(stack, stacks[stack])
            continue
        modules: dict[str, set[Mark]] = defaultdict(set)
        for _, module, mark in stretch:
            modules[printable(module)].add(mark)
        yield Section(rows=tuple(fold((module, _cell(found)) for module, found in modules.items())))


def _stack_sections(stack: str, blocks: dict[int, dict[Path, set[Mark]]]) -> Iterator[Section]:
    paths = list(dict.fromkeys(path for parts in blocks.values() for path in parts))
    columns: dict[Path, list[Path]] = {}
    for first in dict.fromkeys(path[0] for path in paths):
        parts = [path for path in paths if path[0] == first]
        # A submodule is opened up where its parts are treated differently.
        is_mixed = any(
            len({frozenset(block[p]) for p in parts if p in block}) > 1 for block in blocks.values()
        )
        columns |= (
            {part: [part] for part in parts} if is_mixed and len(parts) <= _MOST_PARTS else {(first,): parts}
        )

    alike: dict[tuple[Cell, ...], list[int]] = defaultdict(list)
    for number, block in sorted(blocks.items()):
        row = tuple(
            _cell({mark for part in parts for mark in block.get(part, ())}) for parts in columns.values()
        )
        alike[row].append(number)
    labels = [
        printable(stack) or "layer",
        *(ranges(numbers).replace(",", ", ") for numbers in alike.values()),
    ]
    table: list[tuple[Cell, ...]] = [tuple("\n".join(map(printable, column)) for column in columns), *alike]

    # Columns that do not fit go on in a further table.
    room = WIDTH - min(max(map(len, labels)), WIDTH // 2)
    chunks: list[list[int]] = [[]]
    used = 0
    for index in range(len(columns)):
        needed = max(width_of(row[index]) for row in table) + 2
        if chunks[-1] and used + needed > room:
            chunks.append([])
            used = 0
        chunks[-1].append(index)
        used += needed
    for chunk in chunks:
        header, *rows = (
            (label, *(row[index] for index in chunk)) for label, row in zip(labels, table, strict=True)
        )
        yield Section(header=tuple(map(str, header)), rows=tuple(rows))


def _cell(marks: Set[Mark]) -> tuple[Piece, ...]:
    """`A B x0.5` where the groups share a scale, and `A Bx0.5` where they do not."""
    trained = sorted(marks - {_FROZEN})
    scales = {mark.scale for mark in trained}
    pieces = [
        Piece(
            letter(mark.owner).text + (f"x{mark.scale:.3g}" if len(scales) > 1 and mark.scale != 1 else ""),
            mark.owner,
        )
        for mark in trained
    ]
    if len(scales) == 1 and scales != {1}:
        pieces.append(Piece(f"x{scales.pop():.3g}"))
    if _FROZEN in marks:
        pieces.append(Piece("-", -1))
    return tuple(part for piece in pieces for part in (Piece(" "), piece))[1:]
