"""Confirm in one call that tensors are laid out as in the last step, in place of several calls for each."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import reduce

from torch import Tensor

from optfactory._torch_private import layout_check
from optfactory.optim._batch import Memory, as_memory, is_uniform
from optfactory.optim._memory import is_freed, storage_sizes


@dataclass
class MemoryLayout:
    still_holds: Callable[..., bool]
    sizes: list[int]
    storage_sizes: list[int] | None = None
    """The sizes at the last `is_freed` check. Addresses do not tell: a shrunk storage may get its old one back."""
    addresses: list[int] | None = None
    memory: Memory | None = None


# The key only picks the layout to try. `still_holds` decides, so a reused id does no harm.
_layouts: dict[Hashable, MemoryLayout] = {}
_MOST_LAYOUTS = 4096


def locate(columns: list[list[Tensor]], scales: Sequence[list[Tensor]] = ()) -> Memory | None:
    """The sizes and addresses of the tensors, or None if they fail `is_uniform` or one has been freed."""
    tensors: list[Tensor] = reduce(operator.iadd, (*columns, *scales), [])
    key = id(columns[-1][0]), len(tensors), len(columns)
    layout = _layouts.get(key)
    if not (layout and layout.still_holds(*tensors)):
        if not is_uniform(columns, scales):
            return None
        if len(_layouts) >= _MOST_LAYOUTS:
            _layouts.clear()
        layout = _layouts[key] = MemoryLayout(layout_check(tensors), list(map(Tensor.numel, columns[1])))
    if (sizes := storage_sizes(tensors)) != layout.storage_sizes:
        if any(map(is_freed, tensors)):
            return None
        layout.storage_sizes = sizes
    if (addresses := list(map(Tensor.data_ptr, tensors))) != layout.addresses:
        layout.addresses, layout.memory = addresses, as_memory(layout.sizes, addresses)
    return layout.memory
