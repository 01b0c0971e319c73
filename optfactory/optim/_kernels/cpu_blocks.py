"""The CPU kernel's loop for eight-bit state. It makes three passes over each block.

A block's scale depends on all its new moments. So the first pass updates the weights and leaves the moments on the
stack, the second finds their extremes, and the third encodes them. With the sixteen registers of AVX2, one loop
that did all this for consecutive blocks would keep most of its variables in memory, and be slower.

This loop is compute-bound, so decoding and encoding each have a fast path for the usual case: a full block of what
`_codes` calls ordinary. That path skips the special cases, and gives the same bits as the general one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numba.core import cgutils

from optfactory.optim import _codes
from optfactory.optim._arithmetic import block_bits, hashed
from optfactory.optim._codes import BLOCK, SQUARE
from optfactory.optim._kernels.cpu_lanes import BYTE, FLOAT, HALF, INT, Lanes, on_lanes, reload_later
from optfactory.optim._kernels.cpu_loop import WIDTH, Loop

Scales = dict[int, Lanes]
"""A block's scale for each moment, by its column."""


class BlockLoop(Loop):
    """Its `start` and `stop` count the elements as if the last block of each row were full."""

    def _walk(self, start: Any, stop: Any) -> None:
        builder, size = self.builder, start.type(BLOCK)
        self._moments = range(2, len(self.key.dtypes))
        self._new_moments = {at: self._block_on_stack() for at in self._moments}
        padded = builder.mul(builder.udiv(builder.add(self.row_length, start.type(BLOCK - 1)), size), size)
        in_row = self._variable(builder.urem(start, padded))
        position = self._variable(
            builder.add(builder.mul(builder.udiv(start, padded), self.row_length), builder.load(in_row))
        )
        with self._counting(builder.udiv(start, size), builder.udiv(stop, size), 1) as block:
            left = builder.sub(self.row_length, builder.load(in_row))
            goes_on = builder.icmp_signed(">", left, size)
            first, length = builder.load(position), builder.select(goes_on, size, left)
            self._take_block(block, first, length)
            builder.store(builder.add(first, length), position)
            builder.store(
                builder.select(goes_on, builder.add(builder.load(in_row), size), size.type(0)), in_row
            )

    def _take_block(self, block: Any, first: Any, length: Any) -> None:
        builder = self.builder
        self._first, self._length = first, length
        self._is_full = builder.icmp_signed("==", length, length.type(BLOCK))
        self._scale_pointers = {
            at: self._pointer(at + len(self._moments), HALF, block) for at in self._moments
        }
        self._old_scales = {
            at: Lanes.load(builder, pointer, 1).cast("zext", INT)
            for at, pointer in self._scale_pointers.items()
        }
        if self.measures:
            self._take_any_codes()
            return
        first_weight = self._load(1, self._element(1, first), 1)
        self._hash = on_lanes(hashed, self._counters(first, 1), first_weight)
        with builder.if_else(self._has_ordinary_codes(), likely=True) as (fast, general):
            with fast:
                self._take_ordinary_codes()
            with general:
                self._pad_with_zeros()
                self._take_any_codes()
        with builder.if_then(builder.not_(self._encode_if_ordinary())):
            self._encode_any_values()

    # The first pass is `Loop._take`, with other ways to load and store a moment.

    def _has_ordinary_codes(self) -> Any:
        builder, answer = self.builder, self._variable(cgutils.false_bit)
        with builder.if_then(self._is_full, likely=True):  # Otherwise the loads could pass the tensor's end.
            codes = {at: Lanes.load(builder, self._element(at, self._first), BLOCK) for at in self._moments}
            tests = (on_lanes(_codes.is_ordinary, codes[at], self.key.code_kind(at)) for at in codes)
            builder.store(_all(tests), answer)
        return builder.load(answer)

    def _take_ordinary_codes(self) -> None:
        self._decode = _codes.decode_ordinary
        with self._counting(self._length.type(0), self._length.type(BLOCK), WIDTH) as offset:
            self._take(self.builder.add(self._first, offset), WIDTH)

    def _take_any_codes(self) -> None:
        self._decode = _codes.decode
        super()._walk(self._first, self.builder.add(self._first, self._length))

    def _pad_with_zeros(self) -> None:
        """The second pass reads a full block, and zeros do not change a scale."""
        with self.builder.if_then(self.builder.not_(self._is_full)):
            for moment in self._new_moments.values():
                Lanes.filled(self.builder, FLOAT(0), BLOCK).store(moment)

    def _load(self, column: int, pointer: Any, width: int) -> Lanes:
        lanes = super()._load(column, pointer, width)
        if column not in self._moments:
            return lanes
        kind, scale = self.key.code_kind(column), self._old_scales[column].repeated(width)
        codes = lanes.cast("zext" if kind == SQUARE else "sext", INT)
        value: Lanes = on_lanes(self._decode, codes, scale, kind)
        return value

    def _noise(self, index: Any, weight: Lanes) -> Lanes:
        return self._noise_at(self.builder.sub(index, self._first), weight.width)

    def _store_all(self, index: Any, pointers: Sequence[Any], values: Sequence[Lanes], noise: Lanes) -> None:
        super()._store_all(index, pointers[:1], values[:1], noise)
        offset = self.builder.sub(index, self._first)
        for moment, value in zip(self._new_moments.values(), values[1:], strict=True):
            value.store(self.builder.gep(moment, [offset]))

    # The second pass.

    def _scales_if_ordinary(self) -> tuple[Scales, Any]:
        """A full block's new scales, and whether its values are ordinary. If not, the scales are of no use."""
        scales, tests = {}, []
        for at in self._moments:
            kind = self.key.code_kind(at)
            sizes = [on_lanes(_codes.ordinary_size, value, kind) for value in self._new_vectors(at)]
            largest, smallest = _largest(sizes), _smallest(sizes)
            scales[at] = self._scale(at, [largest.cast("bitcast", FLOAT)], [smallest.cast("bitcast", FLOAT)])
            tests.append(on_lanes(_codes.has_ordinary_values, largest, smallest, scales[at], kind))
        return scales, _all(tests)

    def _scale(self, column: int, highs: Sequence[Lanes], lows: Sequence[Lanes]) -> Lanes:
        """The scale of a block whose largest value is among `highs`, and whose smallest is among `lows`."""
        upper = _largest([on_lanes(_codes.upper_bound, value) for value in highs])
        lower = _smallest([on_lanes(_codes.lower_bound, value) for value in lows])
        scale: Lanes = on_lanes(_codes.choose_scale, upper, lower, self.key.code_kind(column))
        return scale

    def _new_vectors(self, column: int) -> list[Lanes]:
        return [self._new_vector(column, INT(offset), WIDTH) for offset in range(0, BLOCK, WIDTH)]

    # The third pass.

    def _encode_if_ordinary(self) -> Any:
        """Take the fast path if the block allows it, and tell whether it did."""
        builder, is_done = self.builder, self._variable(cgutils.false_bit)
        with builder.if_then(self._is_full, likely=True):
            scales, are_ordinary = self._scales_if_ordinary()
            self._reload_moments()
            with builder.if_then(are_ordinary, likely=True):
                self._store_scales(scales)
                for offset in range(0, BLOCK, WIDTH):  # Unrolled, so the noise's multipliers are constants.
                    self._encode(_codes.encode_ordinary, scales, self._length.type(offset), WIDTH)
            builder.store(are_ordinary, is_done)
        return builder.load(is_done)

    def _encode_any_values(self) -> None:
        self._reload_moments()
        vectors = {at: self._new_vectors(at) for at in self._moments}
        scales = {at: self._scale(at, values, values) for at, values in vectors.items()}
        self._store_scales(scales)
        for width, loop in self._vectors_then_rest(self._length.type(0), self._length):
            with loop as offset:
                self._encode(_codes.encode, scales, offset, width)

    def _store_scales(self, scales: Scales) -> None:
        for at, scale in scales.items():
            scale.cast("trunc", HALF).store(self._scale_pointers[at])

    def _encode(self, encode: Callable[..., Any], scales: Scales, offset: Any, width: int) -> None:
        noise, index = self._noise_at(offset, width), self.builder.add(self._first, offset)
        for at, scale in scales.items():
            value = self._new_vector(at, offset, width)
            codes = on_lanes(encode, value, scale.repeated(width), noise, self.key.code_kind(at))
            codes.cast("trunc", BYTE).store(self._element(at, index))

    # For all passes. An offset counts from the block's first element.

    def _noise_at(self, offset: Any, width: int) -> Lanes:
        places = Lanes.counting(self.builder, offset, width)
        noise: Lanes = on_lanes(block_bits, self._hash.repeated(width), places)
        return noise

    def _new_vector(self, column: int, offset: Any, width: int) -> Lanes:
        return Lanes.load(self.builder, self.builder.gep(self._new_moments[column], [offset]), width)

    def _reload_moments(self) -> None:
        """Otherwise LLVM shares loads between the passes, and has to spill a whole block of registers."""
        for moment in self._new_moments.values():
            reload_later(self.builder, moment)

    def _block_on_stack(self) -> Any:
        pointer = cgutils.alloca_once(self.builder, FLOAT, BLOCK)
        pointer.align = 64  # No vector then straddles two cache lines, nor does a register that is spilled.
        return pointer


def _largest(vectors: Sequence[Lanes]) -> Lanes:
    return functools.reduce(Lanes.larger, vectors).reduced("smax")


def _smallest(vectors: Sequence[Lanes]) -> Lanes:
    return functools.reduce(Lanes.smaller, vectors).reduced("smin")


def _all(tests: Iterable[Lanes]) -> Any:
    return functools.reduce(Lanes.__and__, tests).all()
