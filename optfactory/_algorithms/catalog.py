"""Describe an optimizer class as an `Algorithm`, which is all that parsing and planning see of it."""

from __future__ import annotations

import inspect
import math
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from optfactory._algorithms.arguments import read_arguments
from optfactory._algorithms.factory import OptimizerFactory, small_tensor
from optfactory._algorithms.registry import find_class
from optfactory._algorithms.state import second_moments
from optfactory._problems import Place
from optfactory._spec.algorithm import Algorithm, Decay, Options
from optfactory._torch_private import step_without_hooks
from optfactory.optim import DecoupledMuon, NoOp
from optfactory.optim._base import BaseOptimizer

# The other classes of torch.optim add the decay to the gradient, unless told otherwise.
_SCALED_IN_TORCH = ("AdamW", "Adafactor", "Muon")


def find_algorithm(name: str, place: Place) -> Algorithm:
    known_as, cls = find_class(name, place)
    return _describe(known_as, cls)  # type: ignore[arg-type]  # mypy takes the class for unhashable.


@cache
def _describe(name: str, cls: type[Optimizer]) -> Algorithm:
    arguments, takes_any_argument = read_arguments(cls)
    if issubclass(cls, BaseOptimizer):
        arguments |= {
            key: replace(arguments[key], is_listed=False) for key in cls._listed_when_set & arguments.keys()
        }
    ignores = frozenset({"eps"} - arguments.keys() if "lion" in cls.__name__.lower() else ())
    return Algorithm(
        name=name,
        cls=cls,
        summary=inspect.cleandoc(cls.__doc__ or "").partition("\n")[0],
        arguments=arguments,
        trial=partial(_trial, cls),
        decay=partial(_decay, cls) if "weight_decay" in arguments else lambda options: None,
        ignores=ignores | cls._ignored if issubclass(cls, BaseOptimizer) else ignores,
        needs_one_rate=partial(_needs_one_rate, cls),
        second_moments=partial(_second_moments, cls),
        takes_any_argument=takes_any_argument,
        trains=not issubclass(cls, NoOp),
        needs_closure=_needs_closure(cls),
        is_one_vector=issubclass(cls, torch.optim.LBFGS),
        takes_matrices=issubclass(cls, DecoupledMuon),
    )


def _needs_closure(cls: type[Optimizer]) -> bool:
    closure = inspect.signature(cls.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _trial(cls: type[Optimizer], options: Options, extra: Options, ndim: int) -> frozenset[str]:
    param = small_tensor(ndim).requires_grad_()
    try:
        optimizer = OptimizerFactory(cls, options).scratch((extra, param))
        # torch checks some arguments only in a step. The two left out depend on the real device.
        if _is_torchs(cls) and not options.get("capturable") and not options.get("fused"):
            _step_once(optimizer, param)
    except Exception as error:  # Constructors raise ValueError, RuntimeError, AssertionError or Exception.
        raise ValueError(str(error) or type(error).__name__) from error
    return frozenset(optimizer.defaults) | getattr(cls, "_listed_when_set", frozenset())


def _step_once(optimizer: Optimizer, param: Tensor) -> None:
    grad = torch.ones_like(param)
    param.grad = grad.to_sparse() if isinstance(optimizer, torch.optim.SparseAdam) else grad
    with param.device:  # The caller may plan inside torch.device("meta").
        step_without_hooks(type(optimizer))(optimizer, lambda: 0.0)
    if param.isnan().any():
        raise ValueError("a step with it gives NaN")


def _needs_one_rate(cls: type[Optimizer], options: Options, extra: Options) -> bool:
    return not OptimizerFactory(cls, options).takes_several_rates(extra)


def _second_moments(cls: type[Optimizer], options: Options, extra: Options, dtype: str) -> list[str]:
    return second_moments(OptimizerFactory(cls, options), dict(extra), dtype)


def _is_torchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.optim")


def _decay(cls: type[Optimizer], options: Options) -> Decay | None:
    if issubclass(cls, BaseOptimizer):
        return cls.decay
    if _ignores_size_of_rate(cls):  # type: ignore[arg-type]
        return "decoupled"
    owner = next(base for base in cls.__mro__ if "step" in vars(base) or _is_torchs(base))
    if owner is Optimizer or not _is_torchs(owner):
        return None
    return (
        "scaled"
        if owner.__name__ in _SCALED_IN_TORCH or options.get("decoupled_weight_decay")
        else "gradient"
    )


@cache
def _ignores_size_of_rate(cls: type[Optimizer]) -> bool:
    """Whether a step with no gradient takes `weight_decay` of a weight away, as Composer's classes do."""
    if _is_torchs(cls):
        return False
    decay = 2**-14
    with suppress(Exception):  # A class that cannot take this step is not one of those.
        weight = small_tensor(2).fill_(1).requires_grad_()
        OptimizerFactory(cls, {"lr": 1e-2, "weight_decay": decay}).trial_step(({}, weight))
        return math.isclose(1 - weight.mean().item(), decay, rel_tol=0.01)
    return False
