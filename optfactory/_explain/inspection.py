"""What `optfactory inspect` says of a model: its names, roles and depth, with alike blocks folded."""

from __future__ import annotations

import math

from optfactory._explain.drawing import Section
from optfactory._explain.folding import fold, ranges
from optfactory._model.info import Inventory
from optfactory._plan.depth import number_blocks
from optfactory._problems import count, printable


def inspect_sections(inventory: Inventory) -> list[Section]:
    roles: dict[int, list[str]] = {at: [] for at in range(len(inventory.params))}
    for role, members in inventory.roles().items():
        for at in members:
            roles[at].append(role)
    labelled = (
        (name, (info.shape, " ".join(roles[at]), not info.requires_grad, "" if name == info.name else "tied"))
        for at, info in enumerate(inventory.params)
        for name in info.names
    )
    rows = tuple(
        (
            printable(name),
            "x".join(map(str, shape)) or "scalar",
            " ".join(filter(None, (words, "frozen" if is_frozen else "", tie))),
        )
        for name, (shape, words, is_frozen, tie) in fold(labelled)
    )
    elements = sum(math.prod(info.shape) for info in inventory.params)
    total = f"{count(len(inventory.params), 'tensor')}, {count(elements, 'element')}"
    stacks = tuple(
        (printable(path or "(the model)"), ranges(range(length))) for path, length in inventory.stacks.items()
    )
    return [
        Section("Parameters", ("name", "shape", "roles"), rows, lines=(total,)),
        Section(
            "With depth: stacks", ("stack", "layers"), stacks, lines=() if stacks else ("There is no stack.",)
        ),
        _real_blocks(number_blocks(inventory).paths),
    ]


def _real_blocks(paths: list[str]) -> Section:
    """Blocks that follow each other in one container share a row."""
    runs: list[list[int]] = []
    for number, path in enumerate(paths):
        if number and paths[number - 1].rpartition(".")[0] == path.rpartition(".")[0]:
            runs[-1].append(number)
        else:
            runs.append([number])
    rows = tuple(
        (printable(" to ".join(dict.fromkeys((paths[run[0]], paths[run[-1]])))), ranges(run)) for run in runs
    )
    return Section(
        "With depth: blocks", ("blocks", "layers"), rows, lines=() if rows else ("There is no block.",)
    )
