"""What each feature needs from its surroundings, and the one place that refuses a feature for the lack of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from optfactory._problems import ConfigError, Place


class Capability(Enum):
    """A plain training loop offers all of these."""

    WHOLE_TENSORS = auto()
    """Each tensor in a group is one parameter or a shard of one, and never several joined."""
    SHAPES = auto()
    """Parameters keep their dimensions."""
    LIVE_FLAGS = auto()
    """The groups hold the model's own parameters, so a change of `requires_grad` takes effect."""
    GLOBAL_NORM = auto()
    """A norm can be summed over the ranks so that each element counts once."""
    ONE_CALL_A_STEP = auto()
    """`step()` is called once for each training step, with all the groups."""
    NO_OTHER_CLIPPING = auto()
    UNCLIPPED_GRADIENTS = auto()
    """No one has clipped the gradients by the time of `step()`."""
    ALL_GRADIENTS = auto()
    """All the gradients of a step exist at the same time."""
    FINAL_GRADIENTS = auto()
    """No one adds to a gradient, or averages, clips or unscales it, after one backward pass has made it."""
    NO_OTHER_SCHEDULE = auto()
    GPU = auto()


class Obstacle(NamedTuple):
    """Why a capability is not on offer, and what the user can do about it."""

    cause: str
    way_out: str


NEEDS: Mapping[str, frozenset[Capability]] = {
    "stages": frozenset({Capability.LIVE_FLAGS}),
    "rows": frozenset({Capability.SHAPES, Capability.LIVE_FLAGS}),
    "schedule": frozenset({Capability.ONE_CALL_A_STEP, Capability.NO_OTHER_SCHEDULE}),
    "a curve for an argument": frozenset({Capability.ONE_CALL_A_STEP}),
    "capturable": frozenset({Capability.GPU}),
    "an algorithm that is not elementwise": frozenset({Capability.WHOLE_TENSORS}),
    "an algorithm that looks across parameters": frozenset({Capability.ALL_GRADIENTS}),
    "an algorithm for matrices": frozenset({Capability.SHAPES}),
}
"""A control brings its own row, in `Control.needs`."""


class UnsupportedError(ConfigError, RuntimeError):
    """Some of these are found in the build and some in the first step, and callers catch either base class."""


def refuse_unmet(needs: Mapping[str, Collection[Capability]], lacks: Mapping[Capability, Obstacle]) -> None:
    """Raise one error that names every feature for which something is lacking."""
    refusals = []
    for feature, capabilities in needs.items():
        if obstacle := next(
            (lacks[each] for each in Capability if each in lacks and each in capabilities), None
        ):
            refusals.append(Place(feature).say(*obstacle))
    if refusals:
        raise UnsupportedError("\n".join(refusals))
