"""Confirm in one call that tensors are laid out as in the last step, in place of several calls for each."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from optfactory._torch_private import layout_check
from optfactory.optim._batch import Memory, is_uniform, read_memory


class MemoryLayout(NamedTuple):
    still_holds: Callable[..., bool]
    sizes: list[int]


# A key only says which layout to try. The check decides, so a reused id does no harm.
_layouts: dict[Hashable, MemoryLayout] = {}
_MOST_LAYOUTS = 4096


def locate(columns: list[list[Tensor]]) -> Memory | None:
    """The sizes and addresses of uniform columns of tensors, or None for any others."""
    tensors = list(chain(*columns))
    key = id(columns[-1][0]), len(tensors), len(columns)
    layout = _layouts.get(key)
    if not (layout and layout.still_holds(*tensors)):
        if not is_uniform(columns):
            return None
        if len(_layouts) >= _MOST_LAYOUTS:
            _layouts.clear()
        layout = _layouts[key] = MemoryLayout(layout_check(tensors), list(map(Tensor.numel, columns[1])))
    return read_memory(layout.sizes, tensors)
