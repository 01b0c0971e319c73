"""What a control is: one concern of the step, which knows the run and no other control."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.optim import Optimizer

from optfactory._step.norms import norms
from optfactory._step.run import Run


class Step:
    """One call of `step()`, as the controls see it and shape it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.cleanup = ExitStack()
        """Takes whatever must be put back after the update, whether or not that raises."""
        self.when_done: list[Callable[[], None]] = []
        """Called after the cleanup, in reverse order, if the update was made."""
        self.scales: dict[str, float] = {}
        """By parameter name: the factor of its group's rate for this update."""
        self.is_skipped = False
        self.evaluation = 0
        """How many sets of gradients there have been. Only a closure that is called again takes this past 1."""
        self._grad_norms: list[Tensor] | None = None

    def take_gradients(self) -> None:
        self.evaluation += 1
        self.scales, self._grad_norms = {}, None

    def scale(self, names: Iterable[str], factor: float) -> None:
        self.scales |= {name: self.scales.get(name, 1.0) * factor for name in names}

    def group_grad_norms(self) -> list[Tensor]:
        """The gradients are read once, however many controls ask."""
        if self._grad_norms is None:
            groups = self.optimizer.param_groups
            found = norms(
                (at, p, p.grad) for at, group in enumerate(groups) for p in group["params"] if p.requires_grad
            )
            zero = next(iter(found.values()), torch.zeros(())).new_zeros(())
            # GradScaler hands a fused optimizer its gradients still scaled, and the scale beside them.
            scale = getattr(self.optimizer, "grad_scale", None)
            divisor = scale.to(zero.device).squeeze() if isinstance(scale, Tensor) else None
            self._grad_norms = [found.get(at, zero) for at in range(len(groups))]
            if divisor is not None:
                self._grad_norms = [norm / divisor for norm in self._grad_norms]
        return self._grad_norms

    def grad_norm(self) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(torch.stack(self.group_grad_norms()))
        return norm


class Control:
    def __init__(self, run: Run) -> None:
        self.run = run

    def is_due(self) -> bool:
        """Whether it has work in the coming step. This is asked in every step, so it must be quick."""
        raise NotImplementedError

    def before(self, step: Step) -> None:
        """The gradients exist, and no weight has moved. With a closure, this follows each call of it."""
        raise NotImplementedError
