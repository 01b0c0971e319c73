"""What a trainer's adapter states about the trainer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from optfactory._runtime.needs import Capability, Obstacle
from optfactory._spec.durations import RunLength
from optfactory._timeline.length_checks import LengthReader


@dataclass(frozen=True)
class Runtime:
    """The defaults describe a plain loop. What no one states, `discovery` finds out in the first step."""

    read_length: LengthReader | None = RunLength
    """None while the trainer cannot tell. The config's durations are then not checked."""
    lacks: Mapping[Capability, Obstacle] = field(default_factory=dict)
    takes_over: frozenset[str] = frozenset()
    """The config keys that the trainer applies in the optimizer's place. A `schedule` is taken over only in a
    config without stages, which an `LRScheduler` cannot follow."""
    hands_over: Mapping[str, Any] = field(default_factory=dict)
    """Controls that the optimizer applies in the trainer's place, where the config does not set them."""
    takes_frozen_parameters: bool = True
    """If not, those that never train are left out of the groups."""
    not_ready: str = ""
    """While this is set, a step raises it as a `RuntimeError`."""
    restarts_with: str = ""
    """Where the user cannot call `load_optimizer_state`: the trainer's setting that starts the schedule anew."""

    def without_reader(self) -> Runtime:
        """For keeping once the length has been read, since the reader may hold on to the whole trainer."""
        return replace(self, read_length=self.read_length and RunLength)
