"""What a control is: one concern of the step, which knows the run and no other control."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field

from torch.optim import Optimizer

from optfactory._step.run import Run


@dataclass
class Step:
    """One update, as the controls see it and shape it."""

    optimizer: Optimizer
    cleanup: ExitStack
    """Takes whatever must be put back after the update, whether or not that raises."""
    scales: dict[str, float] = field(default_factory=dict)
    """By parameter name: the factor of its group's rate for this update."""

    def scale(self, names: Iterable[str], factor: float) -> None:
        self.scales |= {name: self.scales.get(name, 1.0) * factor for name in names}


class Control:
    def __init__(self, run: Run) -> None:
        self.run = run

    def is_due(self) -> bool:
        """Whether `before` has work in the coming step. This is asked in every step, so it must be quick."""
        return False

    def before(self, step: Step) -> None:
        """The gradients exist, and no weight has moved. With a closure, this follows each call of it."""

    def after(self, optimizer: Optimizer) -> None:
        """The step is complete, and all that was changed for it has been put back."""
