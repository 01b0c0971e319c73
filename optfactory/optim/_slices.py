"""Cut a large tensor into slices, so that plain torch operations on it need little temporary memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optfactory.optim._codes import BLOCK

ELEMENTS = 1 << 19
"""The elements in a slice on a CPU. An update makes up to 300 bytes of temporaries for each, with complex128."""


def slice_size(device: torch.device) -> int:
    """An accelerator pays for each launch, so its slices are larger. They have room for 120 bytes an element."""
    return ELEMENTS if device.type == "cpu" else 4 * ELEMENTS


class Slice(NamedTuple):
    ranges: tuple[slice, ...]
    """Empty for the whole tensor."""

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[self.ranges] if self.ranges else tensor

    def of_scales(self, scales: Tensor, shape: Sequence[int]) -> Tensor:
        """The scales of this slice of a moment of `shape`."""
        if not self.ranges:
            return scales
        dim = scales.ndim - 1
        part, inner = self.ranges[dim], math.prod(shape[dim + 1 :])
        blocks = slice(part.start * inner // BLOCK, -(-part.stop * inner // BLOCK))
        return scales[(*self.ranges[:dim], blocks)]

    def offset(self, strides: Sequence[int]) -> int:
        return sum(part.start * stride for part, stride in zip(self.ranges, strides, strict=False))


WHOLE = Slice(())


def slices(
    shape: Sequence[int], order: Sequence[int] | None = None, size: int | None = None
) -> Iterator[Slice]:
    """`order` lists the dimensions, outermost first. In the default order, no slice cuts through a block."""
    lengths, room = list(shape), size or ELEMENTS
    if math.prod(shape) <= room:
        yield WHOLE
        return
    for dim in reversed(order or range(len(shape))):
        lengths[dim] = shape[dim] if shape[dim] <= room else room - room % BLOCK or room
        room = room // shape[dim] or 1
    starts = (range(0, size, length) for size, length in zip(shape, lengths, strict=True))
    for corner in itertools.product(*starts):
        yield Slice(tuple(slice(at, at + length) for at, length in zip(corner, lengths, strict=True)))
