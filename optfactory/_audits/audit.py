"""What an audit is, and what it sees."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from torch import nn
from torch.optim import Optimizer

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
        """The gradients exist, and no weight has moved."""
        raise NotImplementedError

    def look_after_update(self, optimizer: Optimizer) -> None:
        """Follows each `look`, if the update was made."""
