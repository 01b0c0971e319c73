"""Describe an optimizer class as an `Algorithm`, which is all that parsing and planning see of it."""

from __future__ import annotations

import inspect
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.optim import Optimizer

from optfactory._algorithms.arguments import read_arguments
from optfactory._algorithms.registry import find_class, is_taken
from optfactory._algorithms.traits import is_torchs, traits_of
from optfactory._algorithms.transformers_names import SHORT_NAMES
from optfactory._algorithms.trial import Trial, small_tensor
from optfactory._problems import Place
from optfactory._spec.algorithm import Algorithm, Options
from optfactory.optim import AdamW, DecoupledMuon, NoOp
from optfactory.optim._base import BaseOptimizer


def find_algorithm(name: str, place: Place) -> Algorithm:
    if (short := name.strip().lower()) in SHORT_NAMES and not is_taken(short):
        meant, arguments = SHORT_NAMES[short]
        algorithm = find_algorithm(meant, place)
        summary = ", ".join([meant, *(f"{key}: {str(value).lower()}" for key, value in arguments.items())])
        return replace(
            algorithm.on_our_kernels or algorithm,
            name=short,
            summary=f"Short for {summary}.",
            short_for=(meant, arguments),
        )
    known_as, cls = find_class(name, place)
    return _with_twin(known_as, cls)  # type: ignore[arg-type]  # mypy takes the class for unhashable.


@cache
def _with_twin(name: str, cls: Any) -> Algorithm:
    """torch's AdamW and ours go by one name, so that each resumes the other's checkpoints."""
    if cls is AdamW or (name, cls) == ("adamw", torch.optim.AdamW):
        return replace(_describe("adamw", cls), on_our_kernels=_describe("adamw", AdamW))
    return _describe(name, cls)


def _describe(name: str, cls: type[Optimizer]) -> Algorithm:
    arguments, takes_any_argument = read_arguments(cls)
    if issubclass(cls, BaseOptimizer):
        arguments = dict(arguments) | {
            key: replace(arguments[key], is_listed=False) for key in cls._listed_when_set & arguments.keys()
        }
    ignores = frozenset({"eps"} - arguments.keys() if "lion" in cls.__name__.lower() else ())
    return Algorithm(
        name=name,
        cls=cls,
        summary=inspect.cleandoc(cls.__doc__ or "").partition("\n")[0],
        arguments=arguments,
        trial=partial(_trial, cls),
        traits=partial(traits_of, cls),
        ignores=ignores | cls._ignored if issubclass(cls, BaseOptimizer) else ignores,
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
    weight = small_tensor(ndim)
    # torch checks some arguments only in a step. The two left out depend on the real device.
    steps = [1.0] if is_torchs(cls) and not options.get("capturable") and not options.get("fused") else []
    try:
        optimizer = Trial(cls, options, extra).run([weight], steps, closure=lambda: 0.0)
    except Exception as error:  # Constructors raise ValueError, RuntimeError, AssertionError or Exception.
        raise ValueError(str(error) or type(error).__name__) from error
    if steps and weight.isnan().any():
        raise ValueError("a step with it gives NaN")
    return frozenset(optimizer.defaults) | getattr(cls, "_listed_when_set", frozenset())
