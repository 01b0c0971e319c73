"""The bytes that weights, gradients and the optimizer's state take in each stage, in all or on one rank."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from optfactory._algorithms.traits import traits_of
from optfactory._plan.decisions import Decisions, GroupDecision


class StageMemory(NamedTuple):
    stage: str
    weights: int
    gradients: int
    state: int | None
    """None if an optimizer does not show its size."""


class Memory:
    """Of the first of `ranks` ranks that share out dimension 0 as FSDP2 does. No other rank has more."""

    def __init__(self, decisions: Decisions, ranks: int = 1) -> None:
        self._decisions, self.ranks = decisions, ranks
        self._kinds = [
            ((-(-info.shape[0] // ranks), *info.shape[1:]) if info.shape else (), info.dtype)
            for info in decisions.inventory.params
        ]

    def by_stage(self) -> list[StageMemory]:
        """A parameter gets its state in the first stage that trains it, and keeps it while it rests."""
        found, weights = [], self._bytes(range(len(self._kinds)))
        trained: set[int] = set()
        for stage in self._decisions.stages:
            trained |= stage.trainable
            state = known_sum(self.state(group, trained) for group in self._decisions.groups)
            found.append(StageMemory(stage.spec.name, weights, self._bytes(stage.trainable), state))
        return found

    def plain(self) -> list[dict[str, Any]]:
        return [stage._asdict() for stage in self.by_stage()]

    def state(self, group: GroupDecision, trained: set[int]) -> int | None:
        traits = traits_of(group.settings.algorithm.cls, group.settings.given, group.settings.extra)
        sizes = []
        kinds = Counter(self._kinds[at] for at in group.members if at in trained)
        for (shape, dtype), copies in kinds.items():
            schema = traits.schema(shape, getattr(torch, dtype), device="meta")
            size = schema.nbytes(shape) if schema else None
            sizes.append(size and size * copies)
        return known_sum(sizes)

    def _bytes(self, members: Iterable[int]) -> int:
        kinds = Counter(self._kinds[at] for at in members)
        return sum(
            math.prod(shape) * getattr(torch, dtype).itemsize * n for (shape, dtype), n in kinds.items()
        )


def known_sum(sizes: Iterable[int | None]) -> int | None:
    """None if one of them is."""
    sizes = list(sizes)
    return None if None in sizes else sum(filter(None, sizes))
