"""Which features a run uses, held against the table of needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from optfactory._algorithms.traits import Traits
from optfactory._controls.control import control_class
from optfactory._runtime import engines
from optfactory._runtime.needs import NEEDS, Capability, Obstacle, refuse_unmet
from optfactory._setup import Setup

_OF_ALGORITHMS: Mapping[str, Callable[[Traits], bool]] = {
    "an algorithm that is not elementwise": lambda traits: traits.is_elementwise,
    "an algorithm that looks across parameters": lambda traits: traits.steps_in_parts,
}
"""Rows of the table, each with the trait that spares an algorithm that need."""


def needs_of(setup: Setup) -> dict[str, frozenset[Capability]]:
    """By config key, for those that the optimizer itself applies."""
    timeline = setup.timeline
    used = {
        "stages": timeline.stages,
        "rows": timeline.rows,
        "schedule": timeline.is_scheduled,
        "a curve for an argument": timeline.curves,
    }
    needs = {key: NEEDS[key] for key in used if used[key]}
    for key in setup.controls:
        control = control_class(key)
        needs[key] = control.needs | ({Capability.ALL_GRADIENTS} if control.needs_all_gradients else set())
    return needs


def refuse_what_lacks(setup: Setup, lacks: Mapping[Capability, Obstacle]) -> None:
    """Beside `lacks`, there is what the run's own features take away from each other."""
    lacks = {**(engines.PIPELINE if setup.pipeline else {}), **lacks}
    for key in setup.controls:
        lacks |= control_class(key).takes_away
    needs = needs_of(setup)
    for row, has_trait in _OF_ALGORITHMS.items():
        if not NEEDS[row].isdisjoint(lacks):  # Only then is it worth a trial.
            for name in setup.algorithms.without(has_trait):
                needs[name] = needs.get(name, frozenset()) | NEEDS[row]
    refuse_unmet(needs, lacks)
