"""Which features a run uses, held against the table of needs."""

from __future__ import annotations

from collections.abc import Mapping

from optfactory._controls.control import control_class
from optfactory._runtime.needs import NEEDS, Capability, Obstacle, refuse_unmet
from optfactory._setup import Setup


def needs_of(setup: Setup) -> dict[str, frozenset[Capability]]:
    """By config key, for those that the optimizer itself applies."""
    timeline = setup.timeline
    used = {
        "stages": timeline.stages,
        "rows": timeline.rows,
        "schedule": timeline.is_scheduled,
        "a curve for an argument": timeline.curves,
    }
    return {key: NEEDS[key] for key in used if used[key]} | {
        key: control_class(key).needs for key in setup.controls
    }


def refuse_what_lacks(setup: Setup, lacks: Mapping[Capability, Obstacle]) -> None:
    needs, of_whole = needs_of(setup), NEEDS["an algorithm that is not elementwise"]
    if not of_whole.isdisjoint(lacks):  # Only then is it worth a trial.
        needs |= dict.fromkeys(setup.algorithms.not_elementwise(), of_whole)
    refuse_unmet(needs, lacks)
