"""What an audit is, and what it sees."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from torch import nn
from torch.optim import Optimizer

from optfactory._runtime.ranks import Unshared
from optfactory._setup import Setup
from optfactory._timeline.progress import Progress

FIRST_STEPS = 5


class View(NamedTuple):
    optimizer: Optimizer
    model: nn.Module | None
    """A copy of an optimizer does not know its model."""
    setup: Setup
    progress: Progress
    age: int
    """The steps since the build, a load, or the last change of `requires_grad`."""
    unshared: Unshared | None = None


class Finding(NamedTuple):
    topic: str
    """Only the first finding of a topic becomes a warning."""
    message: str


class Audit:
    interval: ClassVar[int]
    """It looks at the first steps of a stage, and then at one in so many."""

    def is_due(self, age: int) -> bool:
        return age < FIRST_STEPS or age % self.interval == 0

    def look(self, view: View) -> Iterator[Finding]:
        """No weight has moved in this step. Under `step_in_backward`, most gradients do not exist yet."""
        return iter(())

    def look_at_gradients(self, view: View) -> None:
        """Before each update. A step may have several, and the groups then hold only that update's parameters."""

    def look_after_step(self, view: View) -> Iterator[Finding]:
        """All weights have moved. This is left out if the step was skipped."""
        return iter(())
