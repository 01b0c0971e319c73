"""The state that an algorithm keeps for a parameter: its keys, shapes and size.

Our classes declare it. For torch's, a step on a small tensor shows it exactly. For any other class a trial
is only evidence, so it is made at the parameter's own shape and is not trusted further than it goes.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from optfactory._algorithms.factory import OptimizerFactory, small_tensor
from optfactory.optim._base import MOMENT_KEYS, BaseOptimizer
from optfactory.optim._moments import by_moment, wrong_codes
from optfactory.optim._options import Group, State

_SECOND_MOMENT = re.compile(r"(^|_)(sq|square|var|variance|sum)($|_)")


class StateSpec:
    """The state that one algorithm keeps under one group's options."""

    def __init__(self, factory: OptimizerFactory, options: Group) -> None:
        """Raises what the class's constructor raises for these options."""
        self._factory = factory
        # A counter that only low precision needs is optional, so that dtypes may change between runs.
        self._options = options | {"state_dtype": None} if issubclass(factory.cls, BaseOptimizer) else options
        self._optimizer = factory.scratch((self._options, small_tensor(2).requires_grad_()))
        self._samples: dict[object, State | None] = {}

    @property
    def defaults(self) -> Mapping[str, Any]:
        return self._optimizer.defaults

    def is_exact(self, param: Tensor) -> bool:
        return self._factory.has_known_state and self._small_sample(param) is not None

    def missing_keys(self, state: State, param: Tensor) -> list[str]:
        keys = self._keys(state)
        missing = self._keys(self._small_sample(param) or {}, upgraded=False) - keys
        if not self._factory.has_known_state and missing:
            missing = self._keys(self._full_sample(param) or {}) - keys
        return sorted(map(str, missing))

    def wrong_keys(self, state: State, param: Tensor, allow_others: bool = True) -> str:
        """What `state` lacks, and what it has of other algorithms. `allow_others` is for keys that a user added."""
        keys, sample = self._keys(state), self._small_sample(param)
        if sample is None or not keys:
            return ""
        suspects = keys & MOMENT_KEYS if allow_others else keys - {"step"}
        foreign = suspects - sample.keys() if self._factory.has_known_state else ()
        faults = {"lacks": self.missing_keys(state, param), "has": sorted(map(str, foreign))}
        return " and ".join(f"{verb} {', '.join(found)}" for verb, found in faults.items() if found)

    def wrong_value(self, state: State, param: Tensor) -> str:
        if not self._factory.has_known_state:
            return self._wrong_moment(state, param)
        if fault := wrong_codes(state, param):
            return fault
        small, state = small_tensor(param.ndim), by_moment(state)
        for key, like in (self._small_sample(param) or {}).items():
            if (value := state.get(key)) is None or like is None:
                continue
            if is_numeric(value) != is_numeric(like) or isinstance(value, str) != isinstance(like, str):
                return f"{key} is a {type(value).__name__}"
            if key == "step" and not is_amount(value):
                return f"step is {value!r}"
            if getattr(like, "ndim", 0):
                found, wanted = tuple(getattr(value, "shape", ())), _scaled_shape(like, small, param.shape)
                if found != wanted:
                    return f"{key} is {found}, where {wanted} is needed"
        return ""

    def initial_state(self, param: Tensor) -> State:
        """Nothing, but for an optimizer such as Adagrad, which makes its state only in its constructor."""
        if not any(isinstance(key, Tensor) for key in self._optimizer.state):
            return {}
        twin = param.detach().clone().requires_grad_(param.requires_grad)
        return dict(self._factory.scratch((self._options, twin)).state.get(twin, {}))

    def _wrong_moment(self, state: State, param: Tensor) -> str:
        """A tensor that has the parameter's shape after a trial step, and has not in `state`."""
        shapes = {
            key: v.shape
            for key, v in state.items()
            if isinstance(v, Tensor) and v.ndim and v.shape != param.shape
        }
        sample = self._full_sample(param) if shapes else None
        for key, like in (sample or {}).items():
            if key in shapes and getattr(like, "shape", None) == param.shape:
                return f"{key} is {tuple(shapes[key])}, where {tuple(param.shape)} is needed"
        return ""

    def _keys(self, state: State, upgraded: bool = True) -> set[str]:
        if upgraded and isinstance(self._optimizer, BaseOptimizer):
            # `wrong_value` names a value of the wrong type.
            with suppress(TypeError, ValueError, RuntimeError):
                state = by_moment(self._optimizer._upgrade_state(state))
        return {key for key, value in state.items() if value is not None}

    def _small_sample(self, param: Tensor) -> State | None:
        if param.ndim not in self._samples:
            self._samples[param.ndim] = self._factory.first_state(self._options, small_tensor(param.ndim))
        return self._samples[param.ndim]

    def _full_sample(self, param: Tensor) -> State | None:
        if param.shape not in self._samples:
            state = self._factory.first_state(self._options, param)
            self._samples[param.shape] = state and {
                key: torch.empty(value.shape, device="meta") if isinstance(value, Tensor) else value
                for key, value in state.items()
            }
        return self._samples[param.shape]


def state_bytes(factory: OptimizerFactory, options: Group, shape: Sequence[int], dtype: str) -> int | None:
    """The size of one parameter's state, without its counters. None where it would be a guess."""
    is_scaled_up = factory.has_known_state and not issubclass(factory.cls, BaseOptimizer)
    if is_scaled_up:
        like = small_tensor(len(shape), getattr(torch, dtype))
    else:
        like = torch.empty(tuple(shape), dtype=getattr(torch, dtype), device="meta")
    if (state := factory.first_state(options, like)) is None:
        return None
    values = leaves(state)
    if not all(type(value) in (Tensor, str, type(None)) or isinstance(value, Number) for value in values):
        return None  # A quantised tensor or an object does not tell its size.
    tensors = [value for value in values if isinstance(value, Tensor) and value.ndim]
    if is_scaled_up:
        return sum(
            math.prod(_scaled_shape(tensor, like, shape)) * tensor.element_size() for tensor in tensors
        )
    return sum(tensor.nbytes for tensor in tensors)


def second_moments(factory: OptimizerFactory, options: Group, dtype: str) -> list[str]:
    """The keys under which it keeps squares of gradients in `dtype`, beside weights of that dtype."""
    like = small_tensor(2, getattr(torch, dtype))
    state = factory.first_state(options, like) or {}
    return [
        k
        for k, v in state.items()
        if getattr(v, "dtype", None) == like.dtype and _SECOND_MOMENT.search(str(k))
    ]


def leaves(value: Any) -> list[Any]:
    """The values inside nested mappings and collections."""
    if (
        isinstance(value, Tensor | str | bytes)
        or not isinstance(value, Collection)
        or hasattr(value, "shape")
    ):
        return [value]
    return [
        leaf for item in (value.values() if isinstance(value, Mapping) else value) for leaf in leaves(item)
    ]


def is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor | Number)


def is_amount(value: Any) -> bool:
    """Whether `value` is one finite number that is not negative."""
    is_one_number = value.numel() == 1 if isinstance(value, Tensor) else is_numeric(value)
    return is_one_number and 0 <= float(value) < math.inf


def _scaled_shape(sample: Tensor, small: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape that state like `sample`, made for `small`, has for a parameter of `shape`."""
    if sample.shape == small.shape:
        return tuple(shape)
    sizes = dict(zip(small.shape, shape, strict=True)) | {1: 1}
    return tuple(sizes.get(size, size) for size in sample.shape)
