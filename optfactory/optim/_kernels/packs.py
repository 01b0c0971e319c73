"""Join small parameters into one matrix, so that plain torch operations take them all in one launch each.

A row of the matrix is a block of `BLOCK` elements of one parameter. Without eight-bit state, a parameter is cut into
blocks in the order of its memory. With it, these are the blocks that share a scale. A block that is not full repeats
its last element, which changes neither its scale nor any result.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optfactory._torch_private import copy_each
from optfactory.optim._arithmetic import Coefficients
from optfactory.optim._blocks import row_length
from optfactory.optim._codes import BLOCK
from optfactory.optim._devices import upload


class Operands(NamedTuple):
    """All that a formula needs for one parameter, a slice of one, or a pack of several."""

    tensors: list[Tensor]
    """The gradient, the weight and each moment."""
    scales: list[Tensor]
    coefficients: Coefficients
    counters: Tensor | None = None
    """What seeds each element's stochastic rounding."""

    @property
    def row_length(self) -> int:
        """The elements after which a new block starts, however full the last one is."""
        return row_length(self.tensors[1].shape) if self.scales else self.tensors[1].numel()

    @property
    def blocks(self) -> int:
        return self.scales[0].numel() if self.scales else -(-self.tensors[1].numel() // BLOCK)


class Pack:
    """No member is empty or has gaps in memory, and each one's tensors have the same order there."""

    def __init__(self, members: Sequence[Operands]) -> None:
        self._members, self._device = members, members[0].tensors[1].device
        self._sizes = [member.tensors[1].numel() for member in members]
        self._lengths = np.array([member.row_length for member in members])
        self._blocks = np.array([member.blocks for member in members])
        self._owners = np.repeat(np.arange(len(members)), self._blocks)
        self._offsets = np.cumsum(self._sizes) - self._sizes
        self._has_padding = bool((self._lengths % BLOCK).any())
        self._columns = [
            list(map(_flat, column)) for column in zip(*(m.tensors for m in members), strict=True)
        ]
        self._scales = [list(map(_flat, column)) for column in zip(*(m.scales for m in members), strict=True)]

    def joined(self, seeds: Sequence[int] | None) -> Operands:
        """Copies of the members' tensors. `seeds` has the counter of each member's first element."""
        tensors = [self._as_blocks(torch.cat(column)) for column in self._columns]
        scales = [torch.cat(column)[:, None] for column in self._scales]
        counters = None
        if seeds is not None:
            firsts = (np.array(seeds) - self._offsets).astype(np.int32)
            counters = self._places + upload(firsts[self._owners, None], self._device)
        return Operands(tensors, scales, self._coefficients(), counters)

    def write_back(self, joined: Operands) -> None:
        for column, blocks in zip(self._columns[1:], joined.tensors[1:], strict=True):
            copy_each(column, self.split(blocks))
        for column, scales in zip(self._scales, joined.scales, strict=True):
            copy_each(column, scales.view(-1).split(self._blocks.tolist()))

    def split(self, blocks: Tensor) -> Sequence[Tensor]:
        """Each member's elements of a joined tensor."""
        if self._has_padding:
            blocks = blocks.new_empty(sum(self._sizes)).index_put_((self._places,), blocks)
        return blocks.view(-1).split_with_sizes(self._sizes)

    def _as_blocks(self, flat: Tensor) -> Tensor:
        return (flat.index_select(0, self._places.view(-1)) if self._has_padding else flat).view(-1, BLOCK)

    @cached_property
    def _places(self) -> Tensor:
        """For each element of the matrix, its place among all the members' elements."""
        owners, lengths = self._owners, self._lengths[self._owners]
        number = np.arange(len(owners)) - (self._blocks.cumsum() - self._blocks)[owners]
        row, in_row = np.divmod(number, -(-lengths // BLOCK))
        row_start = self._offsets[owners] + row * lengths
        limits = np.stack([row_start + in_row * BLOCK, row_start + lengths - 1]).astype(np.int32)
        first, last = upload(limits[..., None], self._device)
        return torch.minimum(first + torch.arange(BLOCK, dtype=torch.int32, device=self._device), last)

    def _coefficients(self) -> Coefficients:
        """A number where all members agree, and otherwise a column with a value for each block."""
        table = np.array([member.coefficients for member in self._members]).T
        differs = (table != table[:, :1]).any(axis=1)
        coefficients = list(self._members[0].coefficients)
        if differs.any():
            dtype = np.float64 if self._columns[1][0].dtype == torch.float64 else np.float32
            columns = upload(table[differs].astype(dtype).take(self._owners, axis=1)[..., None], self._device)
            for at, column in zip(differs.nonzero()[0], columns, strict=True):
                coefficients[at] = column
        return tuple(coefficients)


def _flat(tensor: Tensor) -> Tensor:
    """A view in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))
