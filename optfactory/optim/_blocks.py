"""Eight-bit moments as tensors: where a weight's blocks lie, and coding them with plain torch operations.

A row is a weight's last dimension, or as many of the last ones as make it long enough, but never the first. Each
row starts a new block, so whole rows can be sharded or sliced together with their scales.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from optfactory.optim import _codes
from optfactory.optim._arithmetic import block_bits, hashed
from optfactory.optim._codes import BLOCK, kind_of

CODE_DTYPES = (torch.int8, torch.uint8)
SCALE_DTYPE = torch.bfloat16
SHORTEST_ROW = 32
"""With fewer elements, a row's scale would cost more than a sixteenth of its codes."""
_HALF_A_STEP = 0x8000


@functools.lru_cache(maxsize=4096)
def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The dimensions before a row, and the blocks in it. None for a shape that has no rows."""
    for dim in range(len(shape) - 1, 0, -1):
        if (length := math.prod(shape[dim:])) >= SHORTEST_ROW:
            return (*shape[:dim], -(-length // BLOCK))
    return None


@functools.lru_cache(maxsize=4096)
def row_length(shape: tuple[int, ...]) -> int:
    return math.prod(shape[len(scales_shape(shape) or ()) - 1 :])


def decoded(key: str, codes: Tensor, scales: Tensor) -> Tensor:
    """The moment of this key in float32."""
    blocks = _as_blocks(codes, scales).int()
    values = _codes.decode(blocks, scales.view(torch.int16).int()[..., None], kind_of(key))
    return _from_blocks(values, codes.shape)


def encode_into(key: str, codes: Tensor, scales: Tensor, moment: Tensor, noise: Tensor | None = None) -> None:
    """Without `noise`, each element takes the nearest code."""
    kind, blocks = kind_of(key), _as_blocks(moment.float(), scales)
    upper, lower = _codes.upper_bound(blocks).amax(-1), _codes.lower_bound(blocks).amin(-1)
    scale = _codes.choose_scale(upper, lower, kind)
    noise = scale.new_full((), _HALF_A_STEP) if noise is None else _as_blocks(noise, scales)
    codes.copy_(_from_blocks(_codes.encode(blocks, scale[..., None], noise, kind), codes.shape))
    scales.copy_(scale.to(torch.int16).view(SCALE_DTYPE))


def block_noise(counters: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Sixteen random bits for each element of a float32 `weight`, from the first counter and weight of its block."""
    blocks = _as_blocks(counters, scales)
    first_counters, first_weights = blocks[..., :1], weight.flatten(scales.ndim - 1)[..., ::BLOCK, None]
    # Not `arange`: a pack pads a block with copies of its last element, which must get that element's bits.
    places = blocks - first_counters
    return _from_blocks(block_bits(hashed(first_counters, first_weights), places), weight.shape)


def _as_blocks(tensor: Tensor, scales: Tensor) -> Tensor:
    """With one more dimension than `scales`. Zeros fill up the last block of each row."""
    rows = tensor.flatten(scales.ndim - 1)
    if rows.shape[-1] <= BLOCK:
        return rows.unsqueeze(-2)
    if lacking := -rows.shape[-1] % BLOCK:
        rows = torch.nn.functional.pad(rows, (0, lacking))
    return rows.reshape(*scales.shape, BLOCK)


def _from_blocks(blocks: Tensor, shape: Sequence[int]) -> Tensor:
    return blocks.flatten(-2)[..., : math.prod(shape[blocks.ndim - 2 :])].reshape(shape)
