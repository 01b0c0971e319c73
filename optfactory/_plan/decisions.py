"""What planning decides. Parameters are known by their index in the inventory."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from optfactory._model.info import Inventory
from optfactory._problems import Place
from optfactory._spec.argument_curves import map_curves
from optfactory._spec.durations import RunLength
from optfactory._spec.spec import Rule, Settings, Spec, StageSpec
from optfactory._timeline.timeline import Timeline


@dataclass(frozen=True)
class GroupDecision:
    name: str
    rule: Rule | None
    place: Place
    """Where its rule is in the config. For the default group, where the optimizer's config starts."""
    settings: Settings
    scale: float
    scaled: Mapping[str, Any]
    """The options that `scale` changes, such as `lr`, already multiplied by it."""
    members: tuple[int, ...]

    @property
    def options(self) -> dict[str, Any]:
        """Every argument of its optimizer, as it takes effect here."""
        return self.settings.options | dict(self.scaled)

    @property
    def curves(self) -> dict[str, Any]:
        """The arguments that follow a curve, with the scale folded in as it is into `options`."""
        return {
            key: map_curves(value, lambda curve: curve.scaled(self.scale)) if key in self.scaled else value
            for key, value in self.settings.curves.items()
        }

    @property
    def highest_decay(self) -> Any:
        decay = self.curves.get("weight_decay", self.options.get("weight_decay"))
        return map_curves(decay, lambda curve: curve.extremes[1])

    @property
    def overrides(self) -> dict[str, Any]:
        """The options to set in the parameter group itself, whatever the optimizer's defaults are."""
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
    """For the config path of each freezing key, the parameters that it is the first to freeze."""
    rows: Mapping[int, int]
    """For each parameter with some frozen rows, the bit mask of the rows that train."""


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
