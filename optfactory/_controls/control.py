"""What a control is, and what it sees of a step."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from optfactory._controls.norms import Squares, group_norms, measure
from optfactory._runtime.needs import Capability, Obstacle
from optfactory._runtime.ranks import Unshared, is_distributed
from optfactory._setup import Setup
from optfactory._timeline.progress import Progress
from optfactory._timeline.timeline import StepPlan
from optfactory.optim._memory import any_freed, require_memory
from optfactory.optim._schema import Schema
from optfactory.optim._shards import local_part

Update = Callable[[Optimizer, Sequence[Tensor]], None]
"""Moves these of the optimizer's parameters now, as the coming step would."""


class SkipStep(Exception):
    """A control raises this to leave the step out. With a `cause`, which is asked only for an error, it is counted."""

    def __init__(self, cause: Callable[[], str] | None = None) -> None:
        self.cause = cause


@dataclass
class Step:
    """One call of `step()`, or one update of some of the parameters ahead of it. The groups then hold only those."""

    optimizer: Optimizer
    setup: Setup
    progress: Progress
    plan: StepPlan
    unshared: Unshared | None = None
    kept: dict[Control, Any] = field(default_factory=dict)
    """What a control keeps until the step is finished."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Takes whatever must be put back after the update, whether or not that raises."""
    loss: Any = None
    evaluation: int = 0
    """How many sets of gradients there have been. Only a closure that is called again takes this past 1."""
    grad_factor: Tensor | None = None
    """A control sets this to have all gradients multiplied by it."""
    _grad_squares: list[Squares] | None = None
    _grad_norm: Tensor | None = None

    def take_gradients(self, loss: Any) -> None:
        self.evaluation += 1
        self.loss, self.grad_factor, self._grad_squares, self._grad_norm = loss, None, None, None

    def measure_gradients(self) -> list[Squares]:
        """Before clipping. They are read once, however many controls ask."""
        if self._grad_squares is None:
            params = [
                param
                for group in self.optimizer.param_groups
                for param in group["params"]
                if param.requires_grad and (type(param) is nn.Parameter or not is_lazy(param))
                if param.grad is not None
            ]
            grads: list[Any] = [param.grad for param in params]
            grads = list(map(local_part, grads, params)) if is_distributed() else grads
            if any_freed(grads):
                require_memory(self.optimizer)
            self._grad_squares = measure(params, grads)
            # GradScaler hands a fused optimizer its gradients still scaled, and the scale beside them.
            if isinstance(scale := getattr(self.optimizer, "grad_scale", None), Tensor):
                for _, values in self._grad_squares:
                    values /= scale.to(values).squeeze().square()
        return self._grad_squares

    def group_norms(self, measured: Sequence[Squares]) -> dict[str, Tensor]:
        return group_norms(self.optimizer, measured, self.setup.pipeline, self.unshared)

    def grad_norm(self) -> Tensor:
        if self._grad_norm is None:
            norms = self.group_norms(self.measure_gradients())
            self._grad_norm = torch.linalg.vector_norm(torch.stack([*norms.values()]))
        return self._grad_norm


class Control:
    """One concern of the step. It owns its state, and knows no other control."""

    needs: ClassVar[frozenset[Capability]] = frozenset()
    needs_all_gradients = True
    """If not, `before` and `after` may be called several times in a step, each time for some of the parameters."""
    takes_away: ClassVar[Mapping[Capability, Obstacle]] = {}
    """What other features cannot have beside it."""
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

    def attach(self, optimizer: Optimizer, model: nn.Module | None, update: Update) -> None:
        """Called after the build, and whenever the parameters that train may have changed."""

    def before(self, step: Step) -> None:
        """The gradients exist, and no weight has moved. With a closure, this follows each call of it."""

    def after(self, step: Step) -> None:
        """The weights have moved."""

    def finish(self, step: Step) -> None:
        """All the weights have moved, and the step has not been counted yet."""


def control_class(key: str) -> type[Control]:
    """The subclass of `Control` in the file that is named after the key."""
    module = importlib.import_module(f"{__package__}.{key}")
    return next(cls for cls in reversed(Control.__subclasses__()) if cls.__module__ == module.__name__)
