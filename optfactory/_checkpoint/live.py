"""What saving and loading ask of the run that an optimizer belongs to."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor
from torch.optim import Optimizer

from optfactory._algorithms.factory import OptimizerFactory
from optfactory._checkpoint.format import Progress
from optfactory._plan.timeline import Position, Timeline
from optfactory._problems import Place, did_you_mean, nearest, quoted
from optfactory.optim._groups import algorithm_of
from optfactory.optim._options import Group


class LiveRun(Protocol):
    timeline: Timeline
    whole_groups: Sequence[str]
    """Empty, unless the optimizer holds one part of a pipeline."""
    factories: Mapping[str, OptimizerFactory]
    """By the algorithm's name."""
    planned_options: Mapping[str, Group]
    """By the group's name: what it held when it was built."""

    @property
    def stage_names(self) -> Collection[str]: ...

    @property
    def position(self) -> Position | None: ...

    def is_trained(self, name: str, param: Tensor) -> bool:
        """Whether a parameter is trainable, now or in any stage."""

    def refresh_names(self, optimizer: Optimizer) -> Collection[str]:
        """Bring the groups' `param_names` up to date, and return all the model's names."""

    def all_trainable(self, optimizer: Optimizer) -> AbstractContextManager[None]: ...

    def resume(self, optimizer: Optimizer, progress: Mapping[str, Progress], took_other_rates: bool) -> None:
        """Go on from the groups that have just been loaded. `progress` is what the saved ones held, by name."""

    def check_schedule(self, progress: Mapping[str, Progress], is_exact: bool) -> None:
        """Warn, before anything is loaded, if the schedule will not go on as it was saved."""


def factory_of(run: LiveRun, group: Group) -> OptimizerFactory:
    return run.factories[algorithm_of(group, run.factories)]


def options_of(run: LiveRun, group: Group) -> Group:
    """A group's options, without the counters and flags that a class of unknown habits may keep beside them."""
    planned = run.planned_options.get(group.get("name", ""))
    if planned is None or factory_of(run, group).has_known_state:
        return group
    arguments = factory_of(run, group).argument_names
    return planned | {key: group[key] for key in planned if key in group and key in arguments}


def require_stage(run: LiveRun, name: str, place: Place) -> None:
    if name not in run.stage_names:
        hint = did_you_mean(nearest(str(name), run.stage_names))
        raise place.error(
            f"there is no stage {quoted(str(name))}.", hint, f"The stages are: {', '.join(run.stage_names)}."
        )
