"""Totals and reasons that follow from the decisions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Set
from functools import cached_property
from typing import NamedTuple

from optfactory._explain.memory import Memory
from optfactory._plan.decisions import Decisions, GroupDecision, StageDecision


class Total(NamedTuple):
    tensors: int
    elements: int
    percent: float


class Reason(NamedTuple):
    """Why a parameter is where it is. Rules and keys are named by their paths, as `param_groups[1]`."""

    group: str | None
    """None when `drop_frozen` leaves it out."""
    rule: str | None
    """The rule that won. None when no rule selects it."""
    lost: tuple[str, ...]
    """Later rules that select it too."""
    frozen_by: str | None
    """The key that freezes it at the start, or `model` if it came frozen. None when it is trainable."""


class Facts:
    def __init__(self, decisions: Decisions) -> None:
        self.decisions = decisions
        self.params = decisions.inventory.params

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(info.shape) for info in self.params]

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.decisions)

    @cached_property
    def groups(self) -> dict[int, GroupDecision]:
        """Each parameter's group, if it has one."""
        return {at: group for group in self.decisions.groups for at in group.members}

    @cached_property
    def trained(self) -> set[int]:
        """What any stage trains."""
        return set().union(*(stage.trainable for stage in self.decisions.stages))

    @cached_property
    def trainable_at_start(self) -> Set[int]:
        return self.decisions.trainable_at_start()

    def all_but(self, members: Set[int]) -> list[int]:
        return [at for at in range(len(self.params)) if at not in members]

    def total(self, members: Iterable[int], more: int = 0) -> Total:
        sizes = [self.sizes[at] for at in members]
        return Total(len(sizes), sum(sizes) + more, 100 * (sum(sizes) + more) / (self._elements or 1))

    def trainable_and_frozen(self, trainable: Set[int], stage: StageDecision) -> dict[str, Total]:
        """A parameter of which some rows are held is a trainable tensor, and those rows are frozen elements."""
        lengths = {at: self.params[at].shape[0] for at in stage.rows.keys() & trainable}
        held = sum(self.sizes[at] // n * (n - stage.rows[at].bit_count()) for at, n in lengths.items())
        return {
            "trainable": self.total(trainable, -held),
            "frozen": self.total(self.all_but(trainable), held),
        }

    def state_bytes(self, group: GroupDecision) -> int | None:
        """Its state's size once every stage has run. None for an optimizer that does not show it."""
        return self.memory.state(group, self.trained)

    def reason(self, at: int) -> Reason:
        decisions, start = self.decisions, self.decisions.stages[0]
        rules = [
            rule.place.path
            for rule, found in zip(decisions.spec.rules, decisions.matches, strict=True)
            if at in found
        ]
        keys = (path for path, members in start.frozen_by.items() if at in members)
        unnamed = start.spec.place.child("unfreeze_every").path if at in start.trainable else "model"
        return Reason(
            group=self.groups[at].name if at in self.groups else None,
            rule=rules[0] if rules else None,
            lost=tuple(rules[1:]),
            frozen_by=None if at in self.trainable_at_start else next(keys, unnamed),
        )

    @cached_property
    def _elements(self) -> int:
        return sum(self.sizes)
