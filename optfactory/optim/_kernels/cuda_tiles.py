"""The CUDA kernel's source, in Triton's language. Each program takes one chunk of a table, a tile at a time."""

from __future__ import annotations

from typing import Any

import triton.language as tl

from optfactory.optim._arithmetic import block_bits, hashed, nearest_bits, random_bits, upper_half
from optfactory.optim._codes import BLOCK, SQUARE, choose_scale, decode, encode, lower_bound, upper_bound
from optfactory.optim._kernels.table import ADDRESSES, CHUNK, FIRST_CHUNK, ROW_LENGTH, SEED, SPAN

TILE = 1024
"""With 8 warps, that is 16 bytes of float32 for each thread, and one block of codes for each warp."""
SMALL_TILE = 256
"""The tile for unaligned or leftover elements. Each needs address registers, which the whole kernel pays for."""

# `cuda.kernel` gives these their values. NARROW and CODED have one bit for each column, and CODE_KINDS two.
FORMULA: Any = None
MEASURES: Any = None
STOCHASTIC: Any = None
NARROW: Any = None
CODED: Any = None
CODE_KINDS: Any = None
COLUMNS: Any = None
COEFFICIENTS: Any = None


def take_chunk(fields: Any, all_coefficients: Any, sums: Any, rows: Any, variant: tl.constexpr) -> None:
    chunk = tl.program_id(0)
    row, past = chunk * 0, rows
    while past - row > 1:  # Bisect for the parameter that this chunk is part of.
        middle = (row + past) // 2
        reached = tl.load(fields + FIRST_CHUNK * rows + middle) <= chunk
        row, past = tl.where(reached, middle, row), tl.where(reached, past, middle)
    fields += row

    start = (chunk - tl.load(fields + FIRST_CHUNK * rows)) * CHUNK
    size = tl.minimum(tl.load(fields + SPAN * rows) - start, CHUNK).to(tl.int32)
    scales: Any = ()
    length, in_row, low_bits = start * 0, start * 0, start * 0
    if CODED:
        for column in tl.static_range(COLUMNS, 2 * COLUMNS - 2):
            address = tl.load(fields + (ADDRESSES + column) * rows)
            scales += (address.to(tl.pointer_type(tl.int16)) + start // BLOCK,)
        length = tl.load(fields + ROW_LENGTH * rows)
        padded = (length + BLOCK - 1) // BLOCK * BLOCK
        in_row, low_bits = start % padded, length & 15
        start = start // padded * length + in_row
    seed = (tl.load(fields + SEED * rows) + start).to(tl.int32)
    addresses: Any = ()
    for column in tl.static_range(COLUMNS):
        itemsize = 1 if (CODED >> column) & 1 else 2 if (NARROW >> column) & 1 else 4
        address = tl.load(fields + (ADDRESSES + column) * rows) + start * itemsize
        addresses += (address,)
        low_bits |= address & 15
    coefficients: Any = ()
    for index in tl.static_range(COEFFICIENTS):
        coefficients += (tl.load(all_coefficients + row * COEFFICIENTS + index),)

    # Whole tiles at aligned addresses move up to 16 bytes an instruction. The rest go element by element.
    whole = tl.where(low_bits == 0, size // TILE, 0)
    squares = tl.zeros([], tl.float32)
    for tile in range(whole):
        place = _place(tile * TILE, size, length, in_row, TILE)
        squares += _take_tile(addresses, scales, coefficients, seed, place, True)
    for tile in range(whole * (TILE // SMALL_TILE), (size + SMALL_TILE - 1) // SMALL_TILE):
        place = _place(tile * SMALL_TILE, size, length, in_row, SMALL_TILE)
        squares += _take_tile(addresses, scales, coefficients, seed, place, False)
    if MEASURES:
        tl.store(sums + chunk, squares)


def _place(first: Any, size: Any, length: Any, in_row: Any, elements: tl.constexpr) -> Any:
    """The offsets and the mask of a tile's elements, those of its scales, and the offsets at which its blocks start.

    With codes, a tile's rows are blocks. Without them, only the first two are used.
    """
    if CODED:
        blocks = first // BLOCK + tl.arange(0, elements // BLOCK)[:, None]
        in_each = ((length + BLOCK - 1) // BLOCK).to(tl.int32)
        numbers, is_there = (in_row // BLOCK).to(tl.int32) + blocks, blocks < size // BLOCK
        along = (numbers % in_each).to(tl.int64) * BLOCK
        starts = (numbers // in_each * length + along - in_row).to(tl.int32)
        counts = tl.where(is_there, tl.minimum(length - along, BLOCK), 0).to(tl.int32)
        if elements == TILE:  # They are multiples of 16 already. This shows it to the compiler.
            starts, counts = starts // 16 * 16, counts // 16 * 16
        inside = tl.arange(0, BLOCK)[None, :]
        place = starts + inside, inside < counts, blocks, is_there, starts
    else:
        offsets = first + tl.arange(0, elements)
        mask = tl.full([elements], True, tl.int1) if elements == TILE else offsets < size
        place = offsets, mask, offsets, mask, offsets
    return place


def _take_tile(
    addresses: Any, scales: Any, coefficients: Any, seed: Any, place: Any, aligned: tl.constexpr
) -> Any:
    offsets, mask, blocks, has_scale, starts = place
    pointers: Any = ()
    values: Any = ()
    for column in tl.static_range(COLUMNS):
        pointer = _pointer(addresses[column], column, aligned) + offsets
        value = _load(pointer, mask, column)
        if (CODED >> column) & 1:
            scale = tl.load(scales[column - 2] + blocks, has_scale).to(tl.int32)
            value = decode(value.to(tl.int32), scale, (CODE_KINDS >> 2 * column) & 3)
        pointers += (pointer,)
        values += (value,)
    results = FORMULA(values, coefficients)
    if MEASURES:
        squares = tl.sum(tl.where(mask, results * results, 0.0))
    else:
        if CODED:
            first_weights = _load(_pointer(addresses[1], 1, aligned) + starts, has_scale, 1)
            noise = block_bits(hashed(seed + starts, first_weights), tl.arange(0, BLOCK)[None, :])
            # Several threads read a block's scales and first weight, and all must do so before they are overwritten.
            tl.debug_barrier()
        else:
            noise = random_bits(seed + offsets, values[1])
        for column in tl.static_range(1, COLUMNS):
            value = results[column - 1]
            if (NARROW >> column) & 1:
                value = upper_half(value, noise if STOCHASTIC else nearest_bits(value)).to(tl.int16)
            if (CODED >> column) & 1:
                value, scale = _coded(tl.where(mask, value, 0.0), noise, (CODE_KINDS >> 2 * column) & 3)
                tl.store(scales[column - 2] + blocks, scale.to(tl.int16), has_scale)
            tl.store(pointers[column], value, mask)
        squares = tl.zeros([], tl.float32)
    return squares


def _load(pointer: Any, mask: Any, column: tl.constexpr) -> Any:
    value = tl.load(pointer, mask)
    if (NARROW >> column) & 1:
        value = _from_bits(value.to(tl.int32) << 16)
    return value


def _pointer(address: Any, column: tl.constexpr, aligned: tl.constexpr) -> Any:
    if (CODED >> column) & 1:
        first = address.to(tl.pointer_type(tl.uint8 if (CODE_KINDS >> 2 * column) & 3 == SQUARE else tl.int8))
    else:
        first = address.to(tl.pointer_type(tl.int16 if (NARROW >> column) & 1 else tl.float32))
    if aligned:
        first = tl.multiple_of(first, 16)
    return first


def _coded(value: Any, noise: Any, kind: tl.constexpr) -> Any:
    upper, lower = (
        tl.max(upper_bound(value), 1, keep_dims=True),
        tl.min(lower_bound(value), 1, keep_dims=True),
    )
    scale = choose_scale(upper, lower, kind)
    return encode(value, scale, noise, kind).to(tl.uint8 if kind == SQUARE else tl.int8), scale


# The primitives of `_arithmetic`, with torch's treatment of roundings and NaNs.


def _divide(one: Any, other: Any) -> Any:
    return tl.div_rn(one, other)


def _from_bits(bits: Any) -> Any:
    return bits.to(tl.float32, bitcast=True)


def _lerp(start: Any, end: Any, weight: Any) -> Any:
    near_start = weight < 0.5
    return tl.fma(tl.where(near_start, weight, weight - 1), end - start, tl.where(near_start, start, end))


def _maximum(one: Any, other: Any) -> Any:
    return tl.maximum(one, other, propagate_nan=tl.PropagateNan.ALL)


def _sign(value: Any) -> Any:
    return (value > 0).to(tl.float32) - (value < 0).to(tl.float32)


def _sqrt(value: Any) -> Any:
    return tl.sqrt_rn(value)


def _to_bits(value: Any) -> Any:
    return value.to(tl.int32, bitcast=True)


def _where(condition: Any, one: Any, other: Any) -> Any:
    return tl.where(condition, one, other)


PRIMITIVES = {
    "divide": _divide,
    "from_bits": _from_bits,
    "lerp": _lerp,
    "maximum": _maximum,
    "sign": _sign,
    "sqrt": _sqrt,
    "to_bits": _to_bits,
    "where": _where,
}
