"""Sort a group's tensors into batches that one kernel can take.

This runs in every step, so nothing can go stale. With many small tensors it is most of a step's cost outside
the kernel, so it works on a whole column at a time: all gradients, all weights, or all tensors of one moment.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from optfactory._torch_private import has_lazy_values
from optfactory.optim._arithmetic import STEP_STRIDE, Coefficients, Formula
from optfactory.optim._blocks import CODE_DTYPES, SCALE_DTYPE, scales_shape
from optfactory.optim._codes import Kind, kind_of
from optfactory.optim._groups import is_named
from optfactory.optim._memory import FREED, is_freed
from optfactory.optim._moments import CODES, SCALES
from optfactory.optim._options import Group, State
from optfactory.optim._shards import first_index, local_part

PLAIN = frozenset({Tensor, nn.Parameter})
NOT_CONTIGUOUS = "eight-bit state needs a contiguous weight and gradient"
_Label = TypeVar("_Label", bound=Hashable)


Memory = NDArray[np.int64]
"""Row 0 has each weight's local `numel()`. Then come the `data_ptr()`s: a row for each column, scales last."""


class KernelKey(NamedTuple):
    """All that a kernel is compiled for."""

    formula: Formula
    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    """Of the gradient, the weight and each moment."""
    stochastic: bool
    """Whether what is stored as bfloat16 is rounded stochastically. Codes always are."""

    @property
    def is_coded(self) -> bool:
        return self.dtypes[-1] in CODE_DTYPES

    def code_kind(self, column: int) -> Kind:
        return kind_of(self.formula.moments[column - 2])

    @property
    def draws_bits(self) -> bool:
        return self.stochastic or self.is_coded

    @property
    def addresses(self) -> int:
        """How many tensors a parameter has, with its scales."""
        return 2 * len(self.dtypes) - 2 if self.is_coded else len(self.dtypes)


@dataclass
class Batch:
    """Parameters of one group and one `KernelKey`, with all that a step reads and writes."""

    group: Group
    key: KernelKey
    params: list[Tensor]
    states: list[State]
    columns: list[list[Tensor]]
    """This rank's gradients, its weights, and then each kind of moment."""
    scales: list[list[Tensor]] = field(default_factory=list)
    """The block scales of each kind of moment, if the state is eight-bit."""
    memory: Memory | None = None
    """The cached result of `locate`."""
    grad_factor: Tensor | None = None
    """Multiplies the gradients as they are read. It stays a tensor, to avoid a device synchronization."""
    irregularity: str | None = None
    """Why a kernel cannot treat these tensors as flat arrays, or None if it can."""
    first_element: int = 0
    """For a batch made by `rows`: the offset of its first element in the local tensor."""

    def locate(self) -> Memory:
        """Where a kernel finds the tensors in this step."""
        if self.memory is None:
            sizes = list(map(Tensor.numel, self.columns[1]))
            self.memory = as_memory(sizes, map(Tensor.data_ptr, chain(*self.columns, *self.scales)))
        return self.memory

    def seeds(self) -> NDArray[np.int64]:
        """For each parameter, the int32 counter that seeds stochastic rounding of its first element in this step.

        It depends only on `step` and the element's index, so sharding, resuming and grouping do not change it.
        """
        counters = np.array([state["step"] for state in self.states], np.int64) * STEP_STRIDE
        if not _all_plain([self.params]):
            counters += list(map(first_index, self.params))
        return (counters + self.first_element) % 2**32 - 2**31

    def rows(self, start: int, stop: int) -> Batch:
        """A view of rows `start:stop`, for a batch of one parameter."""
        columns, scales = (
            [[tensor[start:stop]] for (tensor,) in part] for part in (self.columns, self.scales)
        )
        tensors = [tensor for (tensor,) in (*columns, *scales)]
        return replace(
            self,
            columns=columns,
            scales=scales,
            memory=None,
            irregularity=_irregularity(tensors, bool(scales)),
            first_element=self.first_element + start * math.prod(tensors[1].shape[1:]),
        )

    def split(self, labels: Iterable[_Label]) -> Iterator[tuple[_Label, Batch]]:
        """One batch for each distinct label, given a label for each parameter."""
        rows_of = defaultdict(list)
        for row, label in enumerate(labels):
            rows_of[label].append(row)
        for label, rows in rows_of.items():
            lists: list[list[Any]] = [self.params, self.states, *self.columns, *self.scales]
            params, states, *columns = ([values[row] for row in rows] for values in lists)
            memory = None if self.memory is None else self.memory[:, rows]
            columns, scales = columns[: len(self.columns)], columns[len(self.columns) :]
            yield (
                label,
                replace(self, params=params, states=states, columns=columns, scales=scales, memory=memory),
            )


Job = tuple[Batch, Coefficients]
"""A coefficient is a number, or an array with one for each parameter."""


def coefficient_rows(batch: Batch, coefficients: Coefficients) -> NDArray[np.float64]:
    """Indexed by parameter, then by coefficient."""
    if np.ndarray in map(type, coefficients):
        return np.stack(np.broadcast_arrays(*coefficients), axis=1)
    return np.array([coefficients], np.float64).repeat(len(batch.params), axis=0)


def assemble(
    group: Group,
    formula: Formula,
    params: list[Tensor],
    grads: list[Tensor],
    states: list[State],
    is_coded: bool,
) -> Batch:
    """One batch of all `params`, which must not be empty. Its key is the first one's, until `sort_by_key`."""
    keys = [key + end for end in (CODES, SCALES) for key in formula.moments] if is_coded else formula.moments
    columns = [grads, params, *(list(map(itemgetter(key), states)) for key in keys)]
    if not _all_plain([params]):
        columns = [list(map(local_part, column, params)) for column in columns]
    columns, scales = columns[: 2 + len(formula.moments)], columns[2 + len(formula.moments) :]
    return Batch(
        group, _key(group, formula, [column[0] for column in columns]), params, states, columns, scales
    )


def sort_by_key(whole: Batch) -> list[Batch]:
    """Split `whole` into batches of one `KernelKey`. Raises for a parameter that no back end can step."""
    rows = list(zip(*whole.columns, *whole.scales, strict=True))
    for param, row in zip(whole.params, rows, strict=True):
        if fault := _fault(row[: len(whole.columns)], row[len(whole.columns) :]):
            raise RuntimeError(f"{_name_of(param, whole.group)} {fault} No weight has moved.")
    if is_uniform(whole.columns, whole.scales):
        return [whole]
    labels = (
        (
            _key(whole.group, whole.key.formula, row[: len(whole.columns)]),
            _irregularity(row, bool(whole.scales)),
        )
        for row in rows
    )
    return [replace(part, key=key, irregularity=why) for (key, why), part in whole.split(labels)]


def as_memory(sizes: list[int], addresses: Iterable[int]) -> Memory:
    """`addresses` come column after column."""
    return np.fromiter(chain(sizes, addresses), np.int64).reshape(-1, len(sizes))


def _all_plain(columns: Sequence[list[Tensor]]) -> bool:
    return all(PLAIN.issuperset(map(type, column)) for column in columns)


def is_uniform(columns: list[list[Tensor]], scales: Sequence[list[Tensor]] = ()) -> bool:
    """The usual case: plain contiguous tensors of matching shapes on one device, with one dtype per column."""
    grads, weights, *_ = everything = [*columns, *scales]
    if not _all_plain(everything) or any(grad.layout is not torch.strided for grad in grads):
        return False
    shapes = [weight.shape for weight in weights]
    return (
        not any(map(has_lazy_values, chain(*everything)))
        and all(map(Tensor.is_contiguous, chain(*everything)))
        and all(len({tensor.dtype for tensor in column}) == 1 for column in columns)
        and len({tensor.device for tensor in chain(*everything)}) == 1
        and all([tensor.shape for tensor in column] == shapes for column in columns)
        and all(all(map(_are_scales_for, column, shapes)) for column in scales)
    )


def _are_scales_for(scales: Tensor, shape: torch.Size) -> bool:
    return scales.dtype == SCALE_DTYPE and scales.shape == scales_shape(shape)


def _fault(tensors: Sequence[Tensor], scales: Sequence[Tensor]) -> str | None:
    grad, weight, *moments = tensors
    for what, tensor in (("gradient", grad), *(("state", moment) for moment in moments)):
        if tensor.shape != weight.shape:
            return (
                f"has shape {tuple(weight.shape)}, and its {what} {tuple(tensor.shape)}. After reshaping a weight "
                "in place, reshape its gradient and its state too, or delete them."
            )
    if not all(_are_scales_for(tensor, weight.shape) for tensor in scales):
        return "has eight-bit state whose scales were cast or reshaped."
    return FREED if any(map(is_freed, (*tensors, *scales))) else None


def _name_of(param: Tensor, group: Group) -> str:
    at = next(at for at, member in enumerate(group["params"]) if member is param)
    return str(group["param_names"][at]) if is_named(group) else f"Parameter {at} of its group"


def _key(group: Group, formula: Formula, tensors: Sequence[Tensor]) -> KernelKey:
    dtypes = tuple(tensor.dtype for tensor in tensors)
    narrows = torch.bfloat16 in dtypes[1:] and dtypes[1] != torch.float64  # Only from float32.
    return KernelKey(formula, tensors[1].device, dtypes, narrows and group["rounding"] == "stochastic")


def _irregularity(tensors: Sequence[Tensor], is_coded: bool = False) -> str | None:
    weight = tensors[1]
    for tensor in tensors:
        if _overrides_operations(type(tensor)):
            return f"{type(tensor).__name__} is a tensor subclass with operations of its own"
        if has_lazy_values(tensor):
            return "a tensor's values are not those in its memory"
        if tensor.device != weight.device:
            return "a weight, its gradient and its state are not on one device"
    if all(map(Tensor.is_contiguous, tensors)):
        return None
    if is_coded:
        return NOT_CONTIGUOUS
    order = sorted(range(weight.ndim), key=weight.stride, reverse=True)
    if all(tensor.permute(order).is_contiguous() for tensor in tensors):
        return None
    return "a weight, its gradient and its state have gaps in memory, or differ in their order there"


def _overrides_operations(cls: type[Tensor]) -> bool:
    return cls not in PLAIN and (
        cls.__torch_function__ is not nn.Parameter.__torch_function__
        or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )
