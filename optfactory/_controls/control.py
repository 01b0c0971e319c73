"""What a control is, and what it sees of a step."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from optfactory._controls.norms import group_norms
from optfactory._runtime.needs import Capability
from optfactory._setup import Setup
from optfactory._timeline.progress import Progress
from optfactory._timeline.timeline import StepPlan
from optfactory.optim._schema import Schema


class SkipStep(Exception):
    """A control raises this to leave the step out. With a `cause`, which is asked only for an error, it is counted."""

    def __init__(self, cause: Callable[[], str] | None = None) -> None:
        self.cause = cause


@dataclass
class Step:
    """One call of `step()`."""

    optimizer: Optimizer
    setup: Setup
    progress: Progress
    plan: StepPlan
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Takes whatever must be put back after the update, whether or not that raises."""
    kept: dict[Control, Any] = field(default_factory=dict)
    """What a control keeps from `before` for `after`."""
    loss: Any = None
    evaluation: int = 0
    """How many sets of gradients there have been. Only a closure that is called again takes this past 1."""
    grad_factor: Tensor | None = None
    """A control sets this to have all gradients multiplied by it."""
    _grad_norms: dict[str, Tensor] | None = None

    def take_gradients(self, loss: Any) -> None:
        self.evaluation += 1
        self.loss, self.grad_factor, self._grad_norms = loss, None, None

    def group_norms(self, tensor_of: Callable[[Tensor], Tensor | None]) -> dict[str, Tensor]:
        return group_norms(self.optimizer, tensor_of, self.setup.pipeline)

    def group_grad_norms(self) -> dict[str, Tensor]:
        """Before clipping. The gradients are read once, however many controls ask."""
        if self._grad_norms is None:
            norms = self.group_norms(lambda param: param.grad if param.requires_grad else None)
            # GradScaler hands a fused optimizer its gradients still scaled, and the scale beside them.
            if isinstance(scale := getattr(self.optimizer, "grad_scale", None), Tensor):
                norms = {name: norm / scale.to(norm.device).squeeze() for name, norm in norms.items()}
            self._grad_norms = norms
        return self._grad_norms

    def grad_norm(self) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(torch.stack([*self.group_grad_norms().values()]))
        return norm


class Control:
    """One concern of the step. It owns its state, and knows no other control."""

    needs: ClassVar[frozenset[Capability]] = frozenset()
    schema: ClassVar[Schema] = Schema({})
    """Of `state`, which checkpoints and pickles hold: numbers, and lists of them."""
    counts_steps = False
    """Whether a checkpoint needs the counts of steps and skips."""
    may_skip = False

    def __init__(self, value: Any) -> None:
        self.value = value
        """What the config gives its key."""
        self.state = self.schema.new_state()
        self.stats: dict[str, float] = {}
        """For `step_stats`."""

    def before(self, step: Step) -> None:
        """The gradients exist, and no weight has moved. With a closure, this follows each call of it."""

    def after(self, step: Step) -> None:
        """The weights have moved, and the step has not been counted yet."""


def control_class(key: str) -> type[Control]:
    """The subclass of `Control` in the file that is named after the key."""
    module = importlib.import_module(f"{__package__}.{key}")
    return next(cls for cls in reversed(Control.__subclasses__()) if cls.__module__ == module.__name__)
