"""Number a model's layers as `depth: blocks` does, in the whole model or in one tower."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from optfactory._model.info import Block, Inventory

DEPTH_HINT = (
    "Set depth: blocks to count the real blocks in the order of use, or depth: stacks to keep this reading."
)


class Numbering(NamedTuple):
    paths: list[str]
    members: list[set[int]]
    """Each layer's parameters, including those between it and the layer before."""


def number_blocks(inventory: Inventory, tower: Set[int] | None = None) -> Numbering:
    chain = inventory.chain
    places = dict(enumerate(chain.places)) if tower is None else {at: chain.places[at] for at in tower}
    blocks = sorted({place for place in places.values() if place % 2})
    members = defaultdict(set)
    for at, place in places.items():
        if blocks and place >= blocks[0]:
            members[bisect_left(blocks, place)].add(at)
    return Numbering([chain.paths[place // 2] for place in blocks], [members[n] for n in range(len(blocks))])


def holds_whole_blocks(inventory: Inventory, named: Set[int]) -> bool:
    """Whether `named` covers every layer that it touches, as a tower does and `*.attn` does not."""
    places = inventory.chain.places
    touched = {places[at] for at in named if places[at] % 2}
    return all(at in named for at, place in enumerate(places) if place in touched)


def with_real_blocks(inventory: Inventory) -> Inventory:
    """The inventory for `depth: blocks`: all layers form one stack, in the order of use."""
    numbering = number_blocks(inventory)
    blocks = {
        at: (block,)
        for number, (path, members) in enumerate(zip(numbering.paths, numbering.members, strict=True))
        for block in [Block("", number, path)]
        for at in members
    }
    params = tuple(
        info._replace(blocks=blocks.get(at, ()), use_order=inventory.chain.places[at])
        for at, info in enumerate(inventory.params)
    )
    return replace(inventory, params=params, stacks={"": len(numbering.paths)} if blocks else {})
