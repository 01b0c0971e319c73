"""Confirm in one call that tensors are laid out as in the last step, in place of several calls for each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from optfactory._torch_private import layout_check
from optfactory.optim._batch import Memory, has_its_memory, is_uniform, read_memory


@dataclass
class MemoryLayout:
    still_holds: Callable[..., bool]
    sizes: list[int]
    last_seen: Memory | None = None
    """Addresses that were found to have their memory. A storage that is freed or shrunk gets another."""


# A key only says which layout to try. The check decides, so a reused id does no harm.
_layouts: dict[Hashable, MemoryLayout] = {}
_MOST_LAYOUTS = 4096


def locate(columns: list[list[Tensor]], scales: Sequence[list[Tensor]] = ()) -> Memory | None:
    """The sizes and addresses of uniform columns of tensors that have their memory, or None for any others."""
    tensors = list(chain(*columns, *scales))
    key = id(columns[-1][0]), len(tensors), len(columns)
    layout = _layouts.get(key)
    if not (layout and layout.still_holds(*tensors)):
        if not is_uniform(columns, scales):
            return None
        if len(_layouts) >= _MOST_LAYOUTS:
            _layouts.clear()
        layout = _layouts[key] = MemoryLayout(layout_check(tensors), list(map(Tensor.numel, columns[1])))
    memory = read_memory(layout.sizes, tensors)
    if layout.last_seen is not None:
        tensors = [tensors[at] for at in (memory[1:] != layout.last_seen[1:]).ravel().nonzero()[0].tolist()]
    if not all(map(has_its_memory, tensors)):
        return None
    layout.last_seen = memory
    return memory
