"""Describe saved state: what an algorithm keeps for each parameter, and what a control keeps.

Our optimizers and the controls declare a `Schema`. For other classes it is read from a trial step, or on saving.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optfactory._runtime.ranks import is_flat_shard
from optfactory.optim import _moments
from optfactory.optim._options import State

MOMENT_KEYS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum"}
)
"""The moment keys of common algorithms. Unlike keys that a user added, they show which algorithm saved a state."""


class Shaped(NamedTuple):
    """A tensor with a shape of its own, such as one of Adafactor's factors."""

    shape: tuple[int, ...]
    itemsize: int = 0


class Opaque(NamedTuple):
    """A value whose contents are not checked."""

    nbytes: int = 0


Field = torch.dtype | type | Shaped | Opaque
"""A dtype stands for a tensor of the parameter's shape. The types are `int`, `float` and `list`."""


@dataclass(frozen=True)
class Schema:
    fields: Mapping[str, Field]
    optional: Collection[str] = ()
    is_exact: bool = True
    """False if it comes from a trial step of a third-party class, which may keep other keys in real training."""
    param_shape: tuple[int, ...] | None = None
    """The shape for which its `Shaped` fields were made."""
    is_sized: bool = True
    """False if it holds a quantised tensor or another object that does not tell its size."""

    @classmethod
    def of(cls, state: State, param: Tensor, is_exact: bool = True) -> Schema:
        is_flat = is_flat_shard(param)  # Its size changes with the number of ranks.

        def field_of(value: Any) -> Field:
            if isinstance(value, Number) or (isinstance(value, Tensor) and not value.ndim):
                return float
            if not isinstance(value, Tensor) or (is_flat and value.shape != param.shape):
                return Opaque(
                    sum(leaf.nbytes for leaf in leaves(value) if type(leaf) is Tensor and leaf.ndim)
                )
            return value.dtype if value.shape == param.shape else Shaped(tuple(value.shape), value.itemsize)

        fields = {str(key): field_of(value) for key, value in state.items() if value is not None}
        is_sized = all(
            type(leaf) in (Tensor, str, type(None)) or isinstance(leaf, Number) for leaf in leaves(state)
        )
        return cls(fields, (), is_exact, None if is_flat else tuple(param.shape), is_sized)

    def resized(self, shape: Sequence[int]) -> Schema:
        """For a parameter of another shape. The sizes in `param_shape` must all differ."""
        sizes = dict(zip(self.param_shape or (), shape, strict=True)) | {1: 1}
        fields = {
            key: field._replace(shape=tuple(sizes.get(size, size) for size in field.shape))
            for key, field in self.fields.items()
            if isinstance(field, Shaped)
        }
        return replace(self, fields={**self.fields, **fields}, param_shape=tuple(shape))

    def new_state(self, param: Tensor | None = None) -> State:
        """Zeros and empty lists, for a schema that was declared."""
        state: State = {}
        for key, field in self.fields.items():
            if isinstance(field, type):
                state[key] = field()
            elif isinstance(field, torch.dtype) and param is not None:
                state |= _moments.zeros(key, field, param)
        return state

    def nbytes(self, shape: Sequence[int]) -> int | None:
        """The size of a parameter's state, without its counters. None where it would be a guess."""
        total = 0
        for field in self.fields.values():
            if isinstance(field, torch.dtype):
                is_declared = self.param_shape is None  # An observed schema lists the scales of codes itself.
                total += _moments.nbytes(field, shape) if is_declared else math.prod(shape) * field.itemsize
            elif isinstance(field, Shaped):
                total += math.prod(field.shape) * field.itemsize
            elif isinstance(field, Opaque):
                total += field.nbytes
        return total if self.is_sized else None

    def missing_keys(self, state: State) -> list[str]:
        return sorted(self.fields.keys() - _keys(state) - set(self.optional))

    def wrong_keys(self, state: State, allow_others: bool = True) -> str:
        """What `state` lacks, and what it has of other algorithms. `allow_others` is for keys that a user added."""
        suspects = _keys(state) & MOMENT_KEYS if allow_others else _keys(state) - {"step"}
        foreign = sorted(suspects - self.fields.keys()) if self.is_exact else []
        faults = {"lacks": self.missing_keys(state), "has": foreign}
        return " and ".join(f"{verb} {', '.join(keys)}" for verb, keys in faults.items() if keys)

    def wrong_value(self, state: State, param: Tensor | None = None) -> str:
        """What is wrong with the first value that does not fit its field, if one does not."""
        for key, value in state.items():
            field = self.fields.get(str(key))
            if value is None or field is None or isinstance(field, Opaque):
                continue
            if not self.is_exact and not (
                isinstance(field, torch.dtype) and isinstance(value, Tensor) and value.ndim
            ):
                continue
            kinds: Any = (
                list | tuple if field is list else Tensor | Number if isinstance(field, type) else Tensor
            )
            if not isinstance(value, kinds):
                return f"{key} is a {type(value).__name__}"
            if isinstance(field, type):
                if key == "step" and not is_amount(value):
                    return f"step is {value!r}"
            elif param is not None and (fault := self._wrong_shape(field, value, param)):
                return f"{key} {fault}"
        return ""

    def _wrong_shape(self, field: torch.dtype | Shaped, value: Tensor, param: Tensor) -> str:
        wanted = field.shape if isinstance(field, Shaped) else tuple(param.shape)
        if value.shape != wanted:
            return f"is {tuple(value.shape)}, where {wanted} is needed"
        if isinstance(field, Shaped) and self.param_shape != param.shape and not is_flat_shard(param):
            return f"was made for {self.param_shape or ()}, and the parameter is {tuple(param.shape)}"
        return ""


def is_amount(value: Any) -> bool:
    """Whether `value` is one finite number that is not negative."""
    is_one_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Number)
    return is_one_number and 0 <= float(value) < math.inf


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


def _keys(state: State) -> set[str]:
    return {str(key) for key, value in state.items() if value is not None}
