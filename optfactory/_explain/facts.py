"""Totals and reasons that follow from the decisions."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from optfactory._explain.memory import Memory
from optfactory._plan.decisions import Decisions, GroupDecision, StageDecision
from optfactory._spec.spec import Rule


class Total(NamedTuple):
    tensors: int
    elements: int
    percent: float


class _ReasonFields(NamedTuple):
    group: str | None
    """None when `drop_frozen` leaves it out."""
    rule: str | None
    """The first rule that selects it, if any does."""
    lost: tuple[str, ...]
    """Later rules that select it too, and give it nothing."""
    frozen_by: str | None
    """The key that freezes it at the start, or `model` if it came frozen. None when it is trainable."""


class Reason(_ReasonFields):
    """Why a parameter is where it is. Rules and keys are named by their paths, as `param_groups[1]`."""

    given_by: Mapping[str, str] = MappingProxyType({})
    """Under `on_overlap: merge`, the rule that gave each setting. It is an attribute, and no item of the tuple."""

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Reason:
        reason = cls(fields["group"], fields["rule"], tuple(fields["lost"]), fields["frozen_by"])
        if fields.get("given_by"):
            reason.given_by = dict(fields["given_by"])
        return reason

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | ({"given_by": dict(self.given_by)} if self.given_by else {})

    def __repr__(self) -> str:
        return f"Reason({', '.join(f'{key}={value!r}' for key, value in self._asdict().items())})"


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
        rules = self._rules_of.get(at, [])
        given_by: dict[str, str] = {}
        if decisions.spec.on_overlap == "merge":
            for rule in rules:
                given_by |= {setting: rule.place.path for setting in rule.gives if setting not in given_by}
        paths = [rule.place.path for rule in rules]
        keys = (path for path, members in start.frozen_by.items() if at in members)
        unnamed = start.spec.place.child("unfreeze_every").path if at in start.trainable else "model"
        return Reason.from_dict(
            {
                "group": self.groups[at].name if at in self.groups else None,
                "rule": paths[0] if paths else None,
                "lost": [path for path in paths[1:] if path not in given_by.values()],
                "frozen_by": None if at in self.trainable_at_start else next(keys, unnamed),
                "given_by": given_by,
            }
        )

    @cached_property
    def _rules_of(self) -> dict[int, list[Rule]]:
        """The rules that select each parameter."""
        rules = defaultdict(list)
        for rule, matched in zip(self.decisions.spec.rules, self.decisions.matches, strict=True):
            for at in matched:
                rules[at].append(rule)
        return rules

    @cached_property
    def _elements(self) -> int:
        return sum(self.sizes)
