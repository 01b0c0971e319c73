"""The CPU kernel's loop for eight-bit state. It makes two passes over each block.

A block's scale depends on all its new moments. So the first pass updates the weights and leaves the moments
on the stack, and the second encodes them from there.

This loop is compute-bound, so it has a fast path for the usual case: a full block of finite, nonzero values.
That path skips the tests for other values, and runs one block's second pass inside the next block's first,
which hides the latency of square roots and divisions. Both paths give the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from optfactory.optim import _codes
from optfactory.optim._codes import BLOCK, INFINITY, SIZE_BITS, SQUARE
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
        self._last_is_ordinary = self._variable(cgutils.false_bit)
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
        builder, length = self.builder, self.builder.sub(past, self._first)
        places = {at: self._pointer(at + len(self._moments), HALF, block) for at in self._moments}
        self._scales = {at: builder.zext(builder.load(place), INT) for at, place in places.items()}
        self._quick = False
        if self.measures:
            super()._walk(self._first, past)
            return
        self._sizes = {at: self._new_bounds() for at in self._moments}
        with builder.if_else(self._can_be_quick(length), likely=True) as (quick, careful):
            with quick:
                self._quick = True
                with self._counting(length.type(0), length.type(BLOCK), WIDTH) as offset:
                    self._take(builder.add(self._first, offset), WIDTH)
            with careful:
                self._quick = False
                self._code_last_block()
                super()._walk(self._first, past)
        builder.store(self._first, self._last_first)
        builder.store(length, self._last_length)
        self._choose_scales(length)
        for at, place in places.items():
            builder.store(builder.trunc(builder.load(self._last_scales[at]), HALF), place)

    def _can_be_quick(self, length: Any) -> Any:
        builder, answer = self.builder, self._variable(cgutils.false_bit)
        is_full = builder.icmp_signed("==", length, length.type(BLOCK))
        with builder.if_then(builder.and_(is_full, builder.load(self._last_is_ordinary))):
            codes = {
                at: Lanes.load(builder, self._pointer(at, BYTE, self._first), BLOCK) for at in self._moments
            }
            tests = (on_lanes(_codes.is_ordinary, codes[at], self.key.code_kind(at)) for at in codes)
            builder.store(_all(tests), answer)
        return builder.load(answer)

    def _choose_scales(self, length: Any) -> None:
        """Choose the scales of the block on the stack. If it is full and ordinary, `_sizes` gives its bounds."""
        builder = self.builder
        sizes = {at: self._reduced(self._sizes[at]) for at in self._moments}
        is_ordinary = builder.and_(
            builder.icmp_signed("==", length, length.type(BLOCK)),
            _all((largest < INFINITY) & (smallest > 0) for largest, smallest in sizes.values()),
        )
        builder.store(is_ordinary, self._last_is_ordinary)
        with builder.if_else(is_ordinary, likely=True) as (ordinary, other):
            with ordinary:
                for at, extremes in sizes.items():
                    largest, smallest = (size.cast("bitcast", FLOAT) for size in extremes)
                    self._set_scale(
                        at, on_lanes(_codes.upper_bound, largest), on_lanes(_codes.lower_bound, smallest)
                    )
            with other:
                for at in self._moments:
                    self._set_scale(at, *self._bounds_on_stack(at, length))

    def _bounds_on_stack(self, column: int, length: Any) -> Sequence[Lanes]:
        bounds = self._new_bounds()
        for width, loop in self._vectors_then_rest(length.type(0), length):
            with loop as offset:
                value = Lanes.load(self.builder, self.builder.gep(self._waiting[column], [offset]), width)
                if width == 1:
                    value = Lanes.filled(
                        self.builder, self.builder.extract_element(value.vector, INT(0)), WIDTH
                    )
                self._widen(bounds, on_lanes(_codes.upper_bound, value), on_lanes(_codes.lower_bound, value))
        return self._reduced(bounds)

    def _set_scale(self, column: int, upper: Lanes, lower: Lanes) -> None:
        on_lanes(_codes.choose_scale, upper, lower, self.key.code_kind(column)).store(
            self._last_scales[column]
        )

    def _code_last_block(self) -> None:
        length = self.builder.load(self._last_length)
        for width, loop in self._vectors_then_rest(length.type(0), length):
            with loop as offset:
                self._code(offset, width, _codes.encode)

    def _code(self, offset: Any, width: int, encode: Callable[..., Any]) -> None:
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
        decode = _codes.decode_ordinary if self._quick else _codes.decode
        value: Lanes = on_lanes(decode, lanes.cast("zext" if kind == SQUARE else "sext", INT), scale, kind)
        return value

    def _store_all(self, index: Any, pointers: Sequence[Any], values: Sequence[Lanes], noise: Lanes) -> None:
        super()._store_all(index, pointers[:1], values[:1], noise)
        offset = self.builder.sub(index, self._first)
        if self._quick:
            self._code(offset, WIDTH, _codes.encode_ordinary)
        noise.store(self.builder.gep(self._noise, [offset]))
        for at, value in zip(self._moments, values[1:], strict=True):
            value.store(self.builder.gep(self._waiting[at], [offset]))
            if value.width == WIDTH:  # Only full blocks use these bounds, and they have no scalar tail.
                size = on_lanes(_codes.size_bits, value)
                self._widen(self._sizes[at], size, size)

    # Bounds are two variables, for the largest and the smallest in each lane.

    def _new_bounds(self) -> Sequence[Any]:
        return [self._variable(ir.VectorType(INT, WIDTH)(start)) for start in (0, SIZE_BITS)]

    def _widen(self, bounds: Sequence[Any], upper: Lanes, lower: Lanes) -> None:
        upper.larger(self._read(bounds[0])).store(bounds[0])
        lower.smaller(self._read(bounds[1])).store(bounds[1])

    def _reduced(self, bounds: Sequence[Any]) -> Sequence[Lanes]:
        return self._read(bounds[0]).reduced("smax"), self._read(bounds[1]).reduced("smin")

    def _read(self, variable: Any) -> Lanes:
        return Lanes(self.builder, self.builder.load(variable))


def _all(tests: Iterable[Lanes]) -> Any:
    return functools.reduce(Lanes.__and__, tests).all()
