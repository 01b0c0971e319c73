"""A parsed optimizer block: checked, typed, and as yet about no model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from optfactory._problems import Place, Policy
from optfactory._source.nodes import Node
from optfactory._spec.algorithm import Algorithm, Decay, Traits
from optfactory._spec.durations import Duration
from optfactory._spec.scales import BlockPattern, LayerDecay
from optfactory._spec.schedules import AnySchedule
from optfactory._spec.selectors import Selector


@dataclass(frozen=True)
class Settings:
    """An algorithm with its arguments."""

    algorithm: Algorithm
    given: Mapping[str, Any]
    """What the config sets, here or by inheritance."""
    places: Mapping[str, Place]
    """Where each of those was written."""
    group_keys: frozenset[str]
    """The arguments that a group carries. The others go to the constructor alone."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Keys that a group carries and the constructor does not get."""
    curves: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that follow a curve, or are a tuple with one. `given` has their first values."""

    @property
    def options(self) -> dict[str, Any]:
        return self.algorithm.defaults | dict(self.given) | dict(self.extra)

    @property
    def traits(self) -> Traits:
        return self.algorithm.traits(self.given, self.extra)

    @property
    def decay(self) -> Decay | None:
        return self.traits.decay


@dataclass(frozen=True)
class Freezing:
    enable_grad: tuple[Selector, ...] = ()
    train_only: tuple[Selector, ...] = ()
    disable_grad: tuple[Selector, ...] = ()
    frozen_modules: tuple[Selector, ...] = ()


EXTRA_PREFIX = "extra."


class Given(NamedTuple):
    """One setting of a rule."""

    value: Any
    node: Node


@dataclass(frozen=True)
class Rule:
    place: Place
    selector: Selector
    settings: Settings | None
    """None where they were refused, or wait for the rules that this one is merged with."""
    name: str | None = None
    lr_scale: float = 1.0
    allow_empty: bool = False
    allow_overlap: bool = False
    schedule: AnySchedule | None = None
    gives: Mapping[str, Given] = field(default_factory=dict)
    """What it sets itself: arguments, `lr_scale`, `schedule`, `optimizer`, and each key under `extra`."""
    algorithm: Algorithm | None = None
    """The one that its arguments are written for."""
    parts: tuple[Rule, ...] = ()
    """The rules of the config that were merged into this one."""

    @property
    def as_written(self) -> tuple[Rule, ...]:
        return self.parts or (self,)

    def giver_of(self, setting: str) -> Rule:
        return next(rule for rule in self.as_written if setting in rule.gives)


@dataclass(frozen=True)
class StageSpec:
    place: Place
    name: str
    freezing: Freezing
    steps: Duration | None = None
    warmup_steps: Duration | None = None
    lr_scale: float = 1.0
    schedule: AnySchedule | None = None
    unfreeze_every: Duration | None = None


@dataclass(frozen=True)
class Spec:
    """What was refused in parsing is left out, so that planning can still find the other problems."""

    place: Place
    settings: Settings | None
    freezing: Freezing = field(default_factory=Freezing)
    rules: tuple[Rule, ...] = ()
    stages: tuple[StageSpec, ...] = ()
    layer_decay: tuple[LayerDecay, ...] | None = None
    block_pattern: BlockPattern | None = None
    on_empty: Policy = "error"
    on_overlap: Policy | Literal["merge"] = "warn"
    drop_frozen: bool = False
    depth: Literal["blocks", "stacks"] | None = None
    freeze_norm_stats: bool | None = None
    scope: tuple[Selector, ...] = ()
    total_steps: Duration | None = None
    steps_per_epoch: int | None = None
    tokens_per_step: int | None = None
    samples_per_step: int | None = None
    schedule: AnySchedule | None = None
    controls: Mapping[str, Any] = field(default_factory=dict)
    """The value of each of `CONTROL_KEYS` that is switched on."""
    control_places: Mapping[str, Place] = field(default_factory=dict)


class Recipe:
    """Some pickles of 0.2.0 name this class, and never use it. See `_pickles._OldHookOwner`."""

    def __init__(self, *fields: Any) -> None:
        pass
