"""The CPU kernel's loop over a stretch of one parameter's elements, written out in LLVM for one `KernelKey`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from optfactory.optim._arithmetic import nearest_bits, random_bits, upper_half
from optfactory.optim._batch import KernelKey
from optfactory.optim._kernels.cpu_lanes import BYTE, FLOAT, HALF, INT, Lanes, on_lanes, prefetch

WIDTH = 16
"""The elements per loop iteration: one cache line of float32."""

AHEAD = 256
"""The prefetch distance in elements. The hardware prefetcher stops at the end of each page."""

_ELEMENTS = {torch.float32: FLOAT, torch.bfloat16: HALF, torch.int8: BYTE, torch.uint8: BYTE}


@dataclass
class Loop:
    """Emits the loop. The fields from `addresses` on are LLVM values, loaded from the parameter's `Table` entry."""

    builder: Any
    key: KernelKey
    measures: bool
    addresses: Sequence[Any]
    coefficients: Sequence[Any]
    seed: Any
    row_length: Any

    def write(self, start: Any, stop: Any) -> Any:
        """Emit the loop, and return the LLVM value of the measure's sum of squares, which is 0 for an update."""
        self._sums = {width: self._variable(ir.VectorType(FLOAT, width)(None)) for width in (WIDTH, 1)}
        self._walk(start, stop)
        total = FLOAT(0)
        for sums in self._sums.values():
            total = Lanes(self.builder, self.builder.load(sums)).add_to(total)
        return total

    def _walk(self, start: Any, stop: Any) -> None:
        for width, loop in self._vectors_then_rest(start, stop):
            with loop as index:
                self._take(index, width)

    def _vectors_then_rest(self, start: Any, stop: Any) -> Iterator[tuple[int, Any]]:
        """A loop over whole vectors and one over the elements that are left, each with its width."""
        builder = self.builder
        rest = builder.sub(stop, builder.urem(builder.sub(stop, start), stop.type(WIDTH)))
        for width, first, past in ((WIDTH, start, rest), (1, rest, stop)):
            yield width, self._counting(first, past, width)

    @contextmanager
    def _counting(self, first: Any, past: Any, step: int) -> Iterator[Any]:
        with cgutils.for_range_slice(self.builder, first, past, past.type(step)) as (index, _):
            yield index

    def _take(self, index: Any, width: int) -> None:
        builder = self.builder
        pointers = [self._element(column, index) for column in range(len(self.key.dtypes))]
        values = [self._load(column, pointer, width) for column, pointer in enumerate(pointers)]
        coefficients = [Lanes.filled(builder, scalar, width) for scalar in self.coefficients]
        if self.measures:
            value = on_lanes(self.key.formula.measure, values, coefficients)
            (Lanes(builder, builder.load(self._sums[width])) + value * value).store(self._sums[width])
            pointers = list(filter(value.depends_on, pointers))  # The other loads are compiled away.
        else:
            results = on_lanes(self.key.formula.update, values, coefficients)
            self._store_all(index, pointers[1:], results, self._noise(index, values[1]))
        for pointer in pointers:
            prefetch(builder, builder.gep(pointer, [INT(AHEAD)]))

    def _element(self, column: int, index: Any) -> Any:
        return self._pointer(column, _ELEMENTS[self.key.dtypes[column]], index)

    def _pointer(self, column: int, element: Any, index: Any) -> Any:
        return self.builder.gep(self.builder.inttoptr(self.addresses[column], element.as_pointer()), [index])

    def _noise(self, index: Any, weight: Lanes) -> Lanes:
        noise: Lanes = on_lanes(random_bits, self._counters(index, weight.width), weight)
        return noise

    def _counters(self, index: Any, width: int) -> Lanes:
        return Lanes.counting(self.builder, self.builder.add(self.seed, index), width)

    def _load(self, column: int, pointer: Any, width: int) -> Lanes:
        lanes = Lanes.load(self.builder, pointer, width)
        return (
            (lanes.cast("zext", INT) << 16).cast("bitcast", FLOAT) if pointer.type.pointee == HALF else lanes
        )

    def _store_all(self, index: Any, pointers: Sequence[Any], values: Sequence[Lanes], noise: Lanes) -> None:
        for pointer, value in zip(pointers, values, strict=True):
            if pointer.type.pointee == HALF:
                bits = noise if self.key.stochastic else on_lanes(nearest_bits, value)
                value = on_lanes(upper_half, value, bits).cast("trunc", HALF)
            value.store(pointer)

    def _variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, value)
