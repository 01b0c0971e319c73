"""What the build has settled for a run. The driver, its controls, the audits and checkpoints all read it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from optfactory._algorithms.groups import Algorithms
from optfactory._runtime.pipeline import Pipeline
from optfactory._runtime.runtime import Runtime
from optfactory._spec.durations import RunLength
from optfactory._timeline.timeline import Timeline


@dataclass(frozen=True)
class Setup:
    """It knows parameters by name and keeps no group, since trainers rebuild the groups and swap tensors."""

    algorithms: Algorithms
    config_timeline: Timeline
    config_controls: Mapping[str, Any]
    runtime: Runtime
    length: RunLength
    base_rates: Mapping[str, float]
    """Each group's learning rate before any scheduler: the config's, or a checkpoint's where that has won."""
    layers: Mapping[str, Sequence[str]]
    """The path of each repeated layer, with its parameters that train."""
    elsewhere: frozenset[str]
    """Parameters outside the optimizer's scope, or in another part of the pipeline."""
    pipeline: Pipeline | None
    changed_flags: bool
    """Whether the build froze or unfroze anything."""
    holds_norm_statistics: bool

    @cached_property
    def timeline(self) -> Timeline:
        """Without what the trainer has taken over."""
        is_taken = "schedule" in self.runtime.takes_over and not self.config_timeline.stages
        return self.config_timeline.without_schedules() if is_taken else self.config_timeline

    @cached_property
    def controls(self) -> Mapping[str, Any]:
        """Without what the trainer has taken over, and with what it has handed over."""
        own = {
            key: value for key, value in self.config_controls.items() if key not in self.runtime.takes_over
        }
        return {**self.runtime.hands_over, **own}

    @cached_property
    def schedules_in_words(self) -> Mapping[str, str]:
        return {name: self.timeline.describe(name, self.length) for name in self.algorithms.planned_options}

    @cached_property
    def curves_in_words(self) -> Mapping[str, str]:
        return {
            name: self.timeline.describe_curves(name, self.length) for name in self.algorithms.planned_options
        }

    def trains(self, name: str, param: Tensor) -> bool:
        """Whether a parameter is trainable, now or in any stage."""
        return param.requires_grad or name in self.timeline.ever_trainable
