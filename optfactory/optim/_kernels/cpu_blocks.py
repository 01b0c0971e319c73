"""The CPU kernel's loop where the moments are codes. It goes block by block, and twice over each.

A block's scale depends on all its new moments. So the first pass updates the weights and leaves the moments
on the stack, and the second codes them from there. Where two blocks are equally long, the second pass over one
runs inside the first pass over the next, and so fills the wait for its square roots and divisions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from optfactory.optim._codes import (
    BLOCK,
    SIZE_BITS,
    SQUARE,
    choose_scale,
    decode,
    encode,
    lower_bound,
    upper_bound,
)
from optfactory.optim._kernels.cpu_lanes import BYTE, FLOAT, HALF, INT, Lanes, on_lanes
from optfactory.optim._kernels.cpu_loop import WIDTH, Loop


class BlockLoop(Loop):
    """Its `start` and `stop` count the elements as if the last block of each row were full."""

    def _walk(self, start: Any, stop: Any) -> None:
        builder, size = self.builder, start.type(BLOCK)
        self._moments = range(2, len(self.key.dtypes))
        self._waiting = {at: cgutils.alloca_once(builder, FLOAT, BLOCK) for at in self._moments}
        self._noise = cgutils.alloca_once(builder, INT, BLOCK)
        # Of the block whose moments are on the stack.
        self._last_first, self._last_length = (self._variable(start.type(0)) for _ in range(2))
        self._last_scales = {at: self._variable(INT(0)) for at in self._moments}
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
        self._code_last_block()

    def _take_block(self, block: Any, past: Any) -> None:
        builder = self.builder
        places = {at: self._pointer(at + len(self._moments), HALF, block) for at in self._moments}
        self._scales = {at: builder.zext(builder.load(place), INT) for at, place in places.items()}
        self._bounds = {
            (at, width): [self._variable(ir.VectorType(INT, width)(start)) for start in (0, SIZE_BITS)]
            for at in self._moments
            for width in (WIDTH, 1)
        }
        if self.measures:
            super()._walk(self._first, past)
            return
        length = builder.sub(past, self._first)
        with builder.if_else(builder.icmp_signed("==", length, builder.load(self._last_length))) as branches:
            for branch, self._codes_on_the_way in zip(branches, (True, False), strict=True):
                with branch:
                    if not self._codes_on_the_way:
                        self._code_last_block()
                    super()._walk(self._first, past)
        for at, place in places.items():
            scale = self._new_scale(at)
            builder.store(builder.trunc(scale, HALF), place)
            builder.store(scale, self._last_scales[at])
        builder.store(self._first, self._last_first)
        builder.store(length, self._last_length)

    def _code_last_block(self) -> None:
        length = self.builder.load(self._last_length)
        for width, loop in self._vectors_then_rest(length.type(0), length):
            with loop as offset:
                self._code(offset, width)

    def _code(self, offset: Any, width: int) -> None:
        builder = self.builder
        index = builder.add(builder.load(self._last_first), offset)
        noise = Lanes.load(builder, builder.gep(self._noise, [offset]), width)
        for at in self._moments:
            value = Lanes.load(builder, builder.gep(self._waiting[at], [offset]), width)
            scale = Lanes.filled(builder, builder.load(self._last_scales[at]), width)
            codes = on_lanes(encode, value, scale, noise, self.key.code_kind(at))
            codes.cast("trunc", BYTE).store(self._pointer(at, BYTE, index))

    def _load(self, column: int, pointer: Any, width: int) -> Lanes:
        lanes = super()._load(column, pointer, width)
        if column not in self._moments:
            return lanes
        kind, scale = self.key.code_kind(column), Lanes.filled(self.builder, self._scales[column], width)
        value: Lanes = on_lanes(decode, lanes.cast("zext" if kind == SQUARE else "sext", INT), scale, kind)
        return value

    def _store_all(self, index: Any, pointers: Sequence[Any], values: Sequence[Lanes], noise: Lanes) -> None:
        super()._store_all(index, pointers[:1], values[:1], noise)
        offset = self.builder.sub(index, self._first)
        if self._codes_on_the_way:
            self._code(offset, noise.width)
        noise.store(self.builder.gep(self._noise, [offset]))
        for at, value in zip(self._moments, values[1:], strict=True):
            value.store(self.builder.gep(self._waiting[at], [offset]))
            upper, lower = self._bounds[at, value.width]
            on_lanes(upper_bound, value).larger(self._read(upper)).store(upper)
            on_lanes(lower_bound, value).smaller(self._read(lower)).store(lower)

    def _new_scale(self, column: int) -> Any:
        (uppers, lowers), (upper, lower) = (
            map(self._read, self._bounds[column, width]) for width in (WIDTH, 1)
        )
        upper, lower = uppers.reduced("smax").larger(upper), lowers.reduced("smin").smaller(lower)
        scale = on_lanes(choose_scale, upper, lower, self.key.code_kind(column))
        return self.builder.extract_element(scale.vector, INT(0))

    def _read(self, variable: Any) -> Lanes:
        return Lanes(self.builder, self.builder.load(variable))
