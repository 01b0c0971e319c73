"""Make optimizers of one class: the real one, and throwaway ones that show how the class behaves."""

from __future__ import annotations

import copy
import random
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optfactory._algorithms.arguments import read_arguments
from optfactory._torch_private import step_without_hooks
from optfactory.optim._base import BaseOptimizer, has_known_state
from optfactory.optim._options import Group, State

# Sizes that differ, so that each dimension of a state tensor shows which of the parameter's it is.
_SIZES = (2, 3, 5, 7, 11, 13)


def small_tensor(ndim: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros((*_SIZES, *[1] * ndim)[:ndim], dtype=dtype, device="cpu")


@dataclass(frozen=True)
class OptimizerFactory:
    """An optimizer class with its constructor's arguments."""

    cls: type[Optimizer]
    arguments: Mapping[str, Any]

    def __call__(self, groups: list[Group]) -> Optimizer:
        return self.cls(groups, **self.arguments)

    @property
    def has_known_state(self) -> bool:
        return has_known_state(self.cls)

    @cached_property
    def argument_names(self) -> Collection[str]:
        return read_arguments(self.cls)[0].keys()

    def scratch(self, *groups: tuple[Mapping[str, Any], Tensor]) -> Optimizer:
        """A throwaway optimizer with a group for each tensor. It gets copies of the options, to do with as it likes."""
        made = [
            copy.deepcopy({k: v for k, v in options.items() if k not in ("params", "param_names")})
            | {"params": [param]}
            for options, param in groups
        ]
        with self._without_trace():
            return self(made)

    def trial_step(self, *groups: tuple[Mapping[str, Any], Tensor]) -> Optimizer:
        """A throwaway optimizer after one step with a gradient of zero. Raises what the class raises."""
        return self._stepped(self.scratch(*groups))

    def takes_several_rates(self, options: Mapping[str, Any], in_a_new_group: bool = False) -> bool:
        """False for a class that refuses a second group's own rate or ignores it, as those like Prodigy do.

        With `in_a_new_group`, also for one that needs just the groups that it was made with, as AdaBound does.
        """

        def last_weight(factor: float, is_added: bool) -> Tensor | None:
            with suppress(Exception):
                optimizer = self.scratch(
                    *[(options, small_tensor(2).double().requires_grad_()) for _ in range(2)]
                )
                groups = optimizer.param_groups
                groups += [copy.deepcopy(groups[-1])] if is_added else []
                groups[-1]["lr"] = groups[-1]["lr"] * factor
                weight: Tensor = self._stepped(optimizer, gradient=1.0, times=3).param_groups[-1]["params"][0]
                return weight
            return None

        if self.has_known_state or last_weight(1.0, is_added=False) is None:
            return True
        usual, slowed = (last_weight(factor, in_a_new_group) for factor in (1.0, 1e-3))
        if usual is None or slowed is None:
            return False
        return not torch.equal(usual, slowed) or not usual.any()

    def _stepped(self, optimizer: Optimizer, gradient: float = 0.0, times: int = 1) -> Optimizer:
        with self._without_trace():
            getattr(optimizer, "train", lambda: None)()
            for _ in range(times):
                for param in (param for group in optimizer.param_groups for param in group["params"]):
                    grad = torch.full_like(param, gradient)
                    param.grad = grad.to_sparse() if issubclass(self.cls, torch.optim.SparseAdam) else grad
                step_without_hooks(self.cls)(optimizer)
        return optimizer

    def first_group(self, options: Mapping[str, Any]) -> Group:
        """A group as one step leaves it, or nothing if the class needs more to step."""
        with suppress(Exception):
            group = self._stepped(
                self.scratch((options, small_tensor(2).requires_grad_())), 1.0
            ).param_groups[0]
            return {key: value for key, value in group.items() if key != "params"}
        return {}

    def first_state(self, options: Mapping[str, Any], like: Tensor) -> State | None:
        """What one step leaves in the state of a parameter like `like`. None if the class needs more to step."""
        if issubclass(self.cls, BaseOptimizer):
            ours = self.scratch((options, small_tensor(0)))
            assert isinstance(ours, BaseOptimizer)
            return ours._new_state(like, ours.param_groups[0])
        with suppress(Exception):  # It may need a closure, second derivatives or a GPU.
            param = like.detach().clone().requires_grad_()  # Some classes choose their state by its values.
            return dict(self.trial_step((options, param)).state_dict()["state"].get(0, {}))
        return None

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        """Keep a trial from warning, from using up the run's random numbers, and from compiling."""
        with (
            warnings.catch_warnings(),
            torch.device("cpu"),
        ):  # The caller may plan inside torch.device("meta").
            warnings.simplefilter("ignore")  # The real optimizer says the same.
            if self.has_known_state:
                yield
                return
            python_state, numpy_state = random.getstate(), np.random.get_state()
            devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            try:
                with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
                    yield
            finally:
                random.setstate(python_state)
                np.random.set_state(numpy_state)
