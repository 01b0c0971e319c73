"""Try an optimizer class on throwaway tensors, without a trace in this process or on any other rank."""

from __future__ import annotations

import copy
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optfactory._runtime.ranks import is_distributed
from optfactory._torch_private import collectives_skipped, step_without_hooks
from optfactory.optim._options import Group
from optfactory.optim._parts import StepInParts

# Sizes that differ, so that each dimension of a state tensor shows which of the parameter's it is.
_SIZES = (2, 3, 5, 7, 11, 13)

Gradients = float | Sequence[Tensor]
"""For one step: a value that fills every gradient, or a gradient for each weight."""


def small_tensor(ndim: int = 2, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros((*_SIZES, *[1] * ndim)[:ndim], dtype=dtype, device="cpu")


class Trial(NamedTuple):
    cls: type[Optimizer]
    arguments: Mapping[str, Any]
    """For the constructor."""
    options: Mapping[str, Any] = {}
    """For each group."""

    def run(
        self,
        weights: Sequence[Tensor | list[Tensor]],
        steps: Sequence[Gradients] = (),
        before_step: Callable[[int, list[Group]], None] = lambda step, groups: None,
        closure: Callable[[], float] | None = None,
        in_parts: bool = False,
        around_step: Callable[[int], AbstractContextManager[Any]] = nullcontext,
    ) -> Optimizer:
        """An optimizer with a group for each weight, after these steps. Raises whatever the class raises.

        A list in `weights` is one group. With `in_parts`, each step takes one call for each weight, the last first.
        """
        members = [weight if isinstance(weight, list) else [weight] for weight in weights]
        groups = [
            copy.deepcopy(dict(self.options)) | {"params": [weight.requires_grad_() for weight in own]}
            for own in members
        ]
        with _without_trace():
            optimizer = self.cls(groups, **self.arguments)
            if steps:
                getattr(optimizer, "train", lambda: None)()
            for step, gradients in enumerate(steps):
                before_step(step, optimizer.param_groups)
                params = [param for group in optimizer.param_groups for param in group["params"]]
                for at, param in enumerate(params):
                    param.grad = (
                        gradients[at] if isinstance(gradients, Sequence) else self._filled(param, gradients)
                    )
                with around_step(step):
                    if in_parts:
                        _step_each_alone(optimizer, params[::-1])
                    else:
                        step_without_hooks(self.cls)(optimizer, *filter(None, [closure]))
        return optimizer

    def _filled(self, param: Tensor, value: float) -> Tensor:
        grad = torch.full_like(param, value)
        return grad.to_sparse() if issubclass(self.cls, torch.optim.SparseAdam) else grad


def _step_each_alone(optimizer: Optimizer, params: Sequence[Tensor]) -> None:
    parts = StepInParts(optimizer)
    for param in params:
        with parts.only(optimizer, [param]):
            step_without_hooks(type(optimizer))(optimizer)
    parts.finish(optimizer)


@contextmanager
def _without_trace() -> Iterator[None]:
    """Keep a class from warning, compiling, communicating, and using up the run's random numbers."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            warnings.catch_warnings(),
            torch.device("cpu"),  # The caller may plan inside torch.device("meta").
            torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []),
            torch.compiler.set_stance("force_eager"),
            collectives_skipped() if is_distributed() else nullcontext(),
        ):
            warnings.simplefilter("ignore")  # The real optimizer says the same.
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
