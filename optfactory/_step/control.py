"""What a control is: one concern of the step, which knows the run and no other control."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from optfactory._plan.timeline import RowRun
from optfactory._step.norms import squared_norms, summed_over_parts
from optfactory._step.run import Run
from optfactory.optim._groups import entries


class Step:
    """One call of `step()`, as the controls see it and shape it."""

    def __init__(self, optimizer: Optimizer, run: Run) -> None:
        self.optimizer = optimizer
        self._run = run
        self.cleanup = ExitStack()
        """Takes whatever must be put back after the update, whether or not that raises."""
        self.when_done: list[Callable[[], None]] = []
        """Called after the cleanup, in reverse order, if the update was made."""
        self.scales: dict[str, float] = {}
        """By parameter name: the factor of its group's rate for this update."""
        self.rows: dict[Tensor, list[RowRun]] = {}
        """For parameters whose rows are not all treated alike: the runs of them on this rank."""
        self.meshes: dict[Tensor, Hashable] = {}
        """For parameters that the class cannot step together with those of another device mesh."""
        self.is_skipped = False
        self.evaluation = 0
        """How many sets of gradients there have been. Only a closure that is called again takes this past 1."""
        self._grad_norms: dict[str, Tensor] | None = None

    def take_gradients(self) -> None:
        self.evaluation += 1
        self.scales, self.rows, self.meshes, self._grad_norms = {}, {}, {}, None

    def scale(self, names: Iterable[str], factor: float) -> None:
        self.scales |= {name: self.scales.get(name, 1.0) * factor for name in names}

    def group_norms(self, tensor_of: Callable[[Tensor], Tensor | None]) -> dict[str, Tensor]:
        """By the group's name, the norm of a tensor for each of its parameters, over all shards and pipeline parts."""
        groups = {
            group.get("name", f"group_{at}"): group for at, group in enumerate(self.optimizer.param_groups)
        }
        copies: dict[Tensor, int] = {}
        if self._run.whole_groups:
            by_name = self._run.copies(self.optimizer)
            copies = {param: by_name.get(name, 1) for name, param, _ in entries(self.optimizer)}
        found = squared_norms(
            ((name, copies.get(p, 1)), p, tensor_of(p))
            for name, group in groups.items()
            for p in group["params"]
            if not is_lazy(p)
        )
        zero = next(iter(found.values()), torch.zeros((), dtype=torch.float64)).new_zeros(())
        names = self._run.whole_groups or list(groups)
        shares = dict.fromkeys(names, zero)
        for (name, count), square in found.items():
            shares[name] = shares.get(name, zero) + square / count
        squares = torch.stack([shares[name] for name in names])
        if self._run.whole_groups:
            squares = summed_over_parts(squares)
        return dict(zip(names, squares.sqrt(), strict=True))

    def group_grad_norms(self) -> dict[str, Tensor]:
        """The gradients are read once, however many controls ask."""
        if self._grad_norms is None:
            self._grad_norms = self.group_norms(lambda param: param.grad if param.requires_grad else None)
            # GradScaler hands a fused optimizer its gradients still scaled, and the scale beside them.
            if isinstance(scale := getattr(self.optimizer, "grad_scale", None), Tensor):
                self._grad_norms = {
                    name: norm / scale.to(norm.device).squeeze() for name, norm in self._grad_norms.items()
                }
        return self._grad_norms

    def grad_norm(self) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(torch.stack([*self.group_grad_norms().values()]))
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
