"""What planning decides. Parameters are known by their index in the inventory."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from optfactory._model.info import Inventory
from optfactory._problems import Place
from optfactory._spec.durations import RunLength
from optfactory._spec.spec import Rule, Settings, Spec, StageSpec
from optfactory._timeline.timeline import Timeline


@dataclass(frozen=True)
class GroupDecision:
    name: str
    rule: Rule | None
    place: Place
    """Its rule's, or the block's for the default group."""
    settings: Settings
    scale: float
    scaled: Mapping[str, Any]
    """The options that the scale changes, with it folded in."""
    members: tuple[int, ...]

    @property
    def options(self) -> dict[str, Any]:
        """Every argument of its optimizer, as it takes effect here."""
        return self.settings.options | dict(self.scaled)

    @property
    def overrides(self) -> dict[str, Any]:
        """What the group itself must carry, whatever its optimizer was constructed with."""
        given = dict(self.settings.given) | dict(self.scaled)
        return {key: value for key, value in given.items() if key in self.settings.group_keys} | dict(
            self.settings.extra
        )


@dataclass(frozen=True)
class StageDecision:
    spec: StageSpec
    """A config without `stages` has a single one, whose name is empty."""
    trainable: Set[int]
    frozen_by: Mapping[str, Set[int]]
    """The path of each key that freezes, with the parameters that it is the first to freeze."""
    rows: Mapping[int, int]
    """The rows that train, of those trainable parameters of which some are held."""


@dataclass(frozen=True)
class Decisions:
    spec: Spec
    inventory: Inventory
    groups: tuple[GroupDecision, ...]
    constructors: Mapping[str, Settings]
    """For each algorithm that has a group, what its constructor is given."""
    stages: tuple[StageDecision, ...]
    matches: tuple[Set[int], ...]
    """What each of `spec.rules` selects, whether or not it wins."""
    warnings: tuple[str, ...]
    timeline: Timeline
    length: RunLength

    def trainable_at_start(self) -> Set[int]:
        frozen = self.timeline.at(self.timeline.start(), self.length).frozen
        return {at for at in self.stages[0].trainable if self.inventory.params[at].name not in frozen}
