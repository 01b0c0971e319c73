"""The CPU kernel's loop where the moments are codes. It goes block by block, and twice over each.

A block's scale depends on all its new moments. So the first pass updates the weights and leaves the moments
on the stack, and the second codes them from there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from optfactory.optim._codes import BLOCK, SIZE_BITS, choose_scale, decode, encode, lower_bound, upper_bound
from optfactory.optim._kernels.cpu_lanes import BYTE, FLOAT, HALF, INT, Lanes, on_lanes
from optfactory.optim._kernels.cpu_loop import WIDTH, Loop


class BlockLoop(Loop):
    """Its `start` and `stop` count the elements as if the last block of each row were full."""

    def _walk(self, start: Any, stop: Any) -> None:
        builder, size = self.builder, start.type(BLOCK)
        self._moments = range(2, len(self.key.dtypes))
        self._waiting = {at: cgutils.alloca_once(builder, FLOAT, BLOCK) for at in self._moments}
        self._noise = cgutils.alloca_once(builder, INT, BLOCK)
        padded = builder.mul(builder.udiv(builder.add(self.row_length, start.type(BLOCK - 1)), size), size)
        in_row = self._variable(builder.urem(start, padded))
        position = self._variable(
            builder.add(builder.mul(builder.udiv(start, padded), self.row_length), builder.load(in_row))
        )
        with self._counting(builder.udiv(start, size), builder.udiv(stop, size), 1) as block:
            left = builder.sub(self.row_length, builder.load(in_row))
            goes_on = builder.icmp_signed(">", left, size)
            self._first = builder.load(position)
            past = builder.add(self._first, builder.select(goes_on, size, left))
            self._take_block(block, past)
            builder.store(past, position)
            builder.store(
                builder.select(goes_on, builder.add(builder.load(in_row), size), size.type(0)), in_row
            )

    def _take_block(self, block: Any, past: Any) -> None:
        builder = self.builder
        places = {at: self._pointer(at + len(self._moments), HALF, block) for at in self._moments}
        self._scales = {at: builder.zext(builder.load(place), INT) for at, place in places.items()}
        self._bounds = {
            (at, width): [self._variable(ir.VectorType(INT, width)(start)) for start in (0, SIZE_BITS)]
            for at in self._moments
            for width in (WIDTH, 1)
        }
        super()._walk(self._first, past)
        if self.measures:
            return
        scales = {at: self._new_scale(at) for at in self._moments}
        for at, place in places.items():
            builder.store(builder.trunc(scales[at], HALF), place)
        for width, loop in self._vectors_then_rest(self._first, past):
            with loop as index:
                noise = Lanes.load(builder, self._on_stack(self._noise, index), width)
                for at in self._moments:
                    value = Lanes.load(builder, self._on_stack(self._waiting[at], index), width)
                    scale = Lanes.filled(builder, scales[at], width)
                    codes = on_lanes(encode, value, scale, noise, self._is_signed(at))
                    codes.cast("trunc", BYTE).store(self._pointer(at, BYTE, index))

    def _load(self, column: int, pointer: Any, width: int) -> Lanes:
        lanes = super()._load(column, pointer, width)
        if column not in self._moments:
            return lanes
        signed, scale = self._is_signed(column), Lanes.filled(self.builder, self._scales[column], width)
        value: Lanes = on_lanes(decode, lanes.cast("sext" if signed else "zext", INT), scale, signed)
        return value

    def _store_all(self, index: Any, pointers: Sequence[Any], values: Sequence[Lanes], noise: Lanes) -> None:
        super()._store_all(index, pointers[:1], values[:1], noise)
        noise.store(self._on_stack(self._noise, index))
        for at, value in zip(self._moments, values[1:], strict=True):
            value.store(self._on_stack(self._waiting[at], index))
            upper, lower = self._bounds[at, value.width]
            on_lanes(upper_bound, value).larger(self._read(upper)).store(upper)
            on_lanes(lower_bound, value).smaller(self._read(lower)).store(lower)

    def _new_scale(self, column: int) -> Any:
        (uppers, lowers), (upper, lower) = (
            map(self._read, self._bounds[column, width]) for width in (WIDTH, 1)
        )
        upper, lower = uppers.reduced("smax").larger(upper), lowers.reduced("smin").smaller(lower)
        scale = on_lanes(choose_scale, upper, lower, self._is_signed(column))
        return self.builder.extract_element(scale.vector, INT(0))

    def _is_signed(self, column: int) -> bool:
        return self.key.dtypes[column] == torch.int8

    def _on_stack(self, array: Any, index: Any) -> Any:
        return self.builder.gep(array, [self.builder.sub(index, self._first)])

    def _read(self, variable: Any) -> Lanes:
        return Lanes(self.builder, self.builder.load(variable))
