"""Which features a run uses, held against the table of needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from optfactory._algorithms.traits import Traits, traits_of
from optfactory._controls.control import control_class
from optfactory._plan.decisions import Decisions
from optfactory._runtime import engines
from optfactory._runtime.needs import NEEDS, Capability, Obstacle, refuse_unmet
from optfactory._setup import Setup

_OF_ALGORITHMS: Mapping[str, Callable[[Traits], bool]] = {
    "an algorithm that is not elementwise": lambda traits: traits.is_elementwise,
    "an algorithm that looks across parameters": lambda traits: traits.steps_in_parts,
}
"""Keys of `NEEDS`, each with the trait that exempts an algorithm."""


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
    return needs | {key: _needs_of_control(key) for key in setup.controls}


def _needs_of_control(key: str) -> frozenset[Capability]:
    control = control_class(key)
    return control.needs | ({Capability.ALL_GRADIENTS} if control.needs_all_gradients else set())


def _taken_away(controls: Iterable[str], is_part: bool) -> engines.Lacks:
    lacks = dict(engines.PIPELINE) if is_part else {}
    for key in controls:
        lacks |= control_class(key).takes_away
    return lacks


def refuse_conflicts(decisions: Decisions, is_part: bool) -> None:
    """What the config's own features rule out, which a plan can tell as well as a build."""
    spec = decisions.spec
    lacks = _taken_away(spec.controls, is_part)
    needs = {str(place): _needs_of_control(key) for key, place in spec.control_places.items()}
    for row, has_trait in _OF_ALGORITHMS.items():
        if not NEEDS[row].isdisjoint(lacks):
            for settings in (group.settings for group in decisions.groups):
                if not has_trait(traits_of(settings.algorithm.cls, settings.given, settings.extra)):
                    needs[settings.algorithm.name] = NEEDS[row]
    refuse_unmet(needs, lacks)


def refuse_what_lacks(setup: Setup, lacks: Mapping[Capability, Obstacle]) -> None:
    """Beside `lacks`, there is what the run's own features take away from each other."""
    lacks = {**lacks, **_taken_away(setup.controls, bool(setup.pipeline))}
    needs = needs_of(setup)
    for row, has_trait in _OF_ALGORITHMS.items():
        if not NEEDS[row].isdisjoint(lacks):  # Only then is it worth a trial.
            for name in setup.algorithms.without(has_trait):
                needs[name] = needs.get(name, frozenset()) | NEEDS[row]
    refuse_unmet(needs, lacks)
