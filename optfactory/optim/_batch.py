"""Sort a group's tensors into batches that one kernel can take.

This runs in every step, so nothing can go stale. With many small tensors it is most of what a step costs
beyond the kernel, so it reads a whole column at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from optfactory._torch_private import has_lazy_values
from optfactory.optim._arithmetic import Coefficients, Formula
from optfactory.optim._options import Group, State
from optfactory.optim._shards import first_index, local_part

PLAIN = frozenset({Tensor, nn.Parameter})
_Label = TypeVar("_Label", bound=Hashable)


Memory = NDArray[np.int64]
"""A row with each weight's number of elements on this rank, then a row of addresses for each column."""


class KernelKey(NamedTuple):
    """All that a kernel is compiled for."""

    formula: Formula
    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    """Of the gradient, the weight and each moment."""
    stochastic: bool
    """Whether what is stored as bfloat16 is rounded stochastically."""


@dataclass
class Batch:
    """Parameters of one group and one `KernelKey`, with all that a step reads and writes."""

    group: Group
    key: KernelKey
    params: list[Tensor]
    states: list[State]
    columns: list[list[Tensor]]
    """This rank's gradients, its weights, and then each kind of moment."""
    memory: Memory | None = None
    """What `locate` gives, once it is known."""
    grad_factor: Tensor | None = None
    """Multiplies the gradients as they are read. It stays a tensor, so that no one waits for its device."""
    irregularity: str | None = None
    """Why these tensors cannot be walked as plain runs of memory, if they cannot."""

    def locate(self) -> Memory:
        """Where a kernel finds the tensors in this step."""
        if self.memory is None:
            self.memory = read_memory(list(map(Tensor.numel, self.columns[1])), chain(*self.columns))
        if self.memory is None:
            raise RuntimeError("a weight, its gradient or its state has had its memory freed")
        return self.memory

    def seeds(self) -> NDArray[np.int64]:
        """For each parameter, the int32 counter from which its first element draws this step's random bits.

        Only the step count and the element's place go in, so ranks, resumed runs and any grouping agree.
        """
        counters = np.array([state["step"] for state in self.states], np.int64) * 0x9E3779B1
        if not _all_plain([self.params]):
            counters += list(map(first_index, self.params))
        return counters % 2**32 - 2**31

    def split(self, labels: Iterable[_Label]) -> Iterator[tuple[_Label, Batch]]:
        """One batch for each distinct label, given a label for each parameter."""
        rows_of = defaultdict(list)
        for row, label in enumerate(labels):
            rows_of[label].append(row)
        for label, rows in rows_of.items():
            lists: list[list[Any]] = [self.params, self.states, *self.columns]
            params, states, *columns = ([values[row] for row in rows] for values in lists)
            memory = None if self.memory is None else self.memory[:, rows]
            yield label, replace(self, params=params, states=states, columns=columns, memory=memory)


Job = tuple[Batch, Coefficients]


def assemble(
    group: Group, formula: Formula, params: list[Tensor], grads: list[Tensor], states: list[State]
) -> Batch:
    """All of `params`, which must not be empty. Until it is sorted, its key is only that of the first."""
    columns = [grads, params, *([state[key] for state in states] for key in formula.moments)]
    if not _all_plain([params]):
        columns = [list(map(local_part, column, params)) for column in columns]
    return Batch(group, _key(group, formula, [column[0] for column in columns]), params, states, columns)


def sort_by_key(whole: Batch) -> list[Batch]:
    if is_uniform(whole.columns):
        return [whole]
    rows = zip(*whole.columns, strict=True)
    labels = ((_key(whole.group, whole.key.formula, row), _irregularity(row)) for row in rows)
    return [replace(part, key=key, irregularity=why) for (key, why), part in whole.split(labels)]


def read_memory(sizes: list[int], tensors: Iterable[Tensor]) -> Memory | None:
    """`tensors` come column after column. None if one of them has elements but no address."""
    memory = np.fromiter(chain(sizes, map(Tensor.data_ptr, tensors)), np.int64).reshape(-1, len(sizes))
    is_lacking = np.count_nonzero(memory) < memory.size and not memory[1:, memory[0] > 0].all()
    return None if is_lacking else memory


def _all_plain(columns: list[list[Tensor]]) -> bool:
    return all(PLAIN.issuperset(map(type, column)) for column in columns)


def is_uniform(columns: list[list[Tensor]]) -> bool:
    """The usual case, told quickly: all is plain, contiguous and on one device, and a column has one dtype."""
    grads, weights, *moments = columns
    if not _all_plain(columns) or any(
        grad.layout is not torch.strided or has_lazy_values(grad) for grad in grads
    ):
        return False
    sizes = list(map(Tensor.numel, weights))
    index = {weights[0].get_device()}  # Quicker to read than a device, but the same for cpu and meta.
    return (
        all(all(map(Tensor.is_contiguous, column)) for column in columns)
        and all(len({tensor.dtype for tensor in column}) == 1 for column in columns)
        and [weight.device for weight in weights].count(weights[0].device) == len(weights)
        and all(set(map(Tensor.get_device, column)) == index for column in (grads, *moments))
        and all(list(map(Tensor.numel, column)) == sizes for column in (grads, *moments))
    )


def _key(group: Group, formula: Formula, tensors: Sequence[Tensor]) -> KernelKey:
    dtypes = tuple(tensor.dtype for tensor in tensors)
    narrows = torch.bfloat16 in dtypes[1:] and dtypes[1] != torch.float64  # Only from float32.
    return KernelKey(formula, tensors[1].device, dtypes, narrows and group["rounding"] == "stochastic")


def _irregularity(tensors: Sequence[Tensor]) -> str | None:
    weight = tensors[1]
    for tensor in tensors:
        if _overrides_operations(type(tensor)):
            return f"{type(tensor).__name__} is a tensor subclass with operations of its own"
        if has_lazy_values(tensor):
            return "a tensor's values are not those in its memory"
        if tensor.device != weight.device or tensor.shape != weight.shape:
            return "a weight, its gradient and its state differ in device or shape"
    if all(map(Tensor.is_contiguous, tensors)):
        return None
    order = sorted(range(weight.ndim), key=weight.stride, reverse=True)
    if all(tensor.permute(order).is_contiguous() for tensor in tensors):
        return None
    return "a weight, its gradient and its state have gaps in memory, or differ in their order there"


def _overrides_operations(cls: type[Tensor]) -> bool:
    return cls not in PLAIN and (
        cls.__torch_function__ is not nn.Parameter.__torch_function__
        or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )
