"""The CPU kernel's loop over a stretch of one parameter's elements, written out in LLVM for one `KernelKey`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from optfactory.optim._arithmetic import nearest_bits, random_bits, upper_half
from optfactory.optim._batch import KernelKey
from optfactory.optim._kernels.cpu_lanes import FLOAT, HALF, INT, PRIMITIVES, Lanes, prefetch
from optfactory.optim._kernels.translate import translate

WIDTH = 16
"""The elements that are taken at a time: of float32, one line of the cache."""

AHEAD = 256
"""How many elements ahead memory is asked for. A processor's own prefetcher stops at the end of each page."""


@dataclass
class Loop:
    """The operands are LLVM's values for what the table says of the parameter."""

    builder: Any
    key: KernelKey
    measures: bool
    addresses: Sequence[Any]
    coefficients: Sequence[Any]
    seed: Any

    def write(self, start: Any, stop: Any) -> Any:
        """Take whole vectors, then the rest one by one. Gives the measure's sum of squares, or 0."""
        builder, total = self.builder, FLOAT(0)
        rest = builder.sub(stop, builder.urem(builder.sub(stop, start), stop.type(WIDTH)))
        for width, first, past in ((WIDTH, start, rest), (1, rest, stop)):
            sums = cgutils.alloca_once_value(builder, ir.VectorType(FLOAT, width)(None))
            with cgutils.for_range_slice(builder, first, past, stop.type(width)) as (index, _):
                pointers = self._pointers(index)
                values = [Lanes.load(builder, pointer, width) for pointer in pointers]
                coefficients = [Lanes.filled(builder, scalar, width) for scalar in self.coefficients]
                if self.measures:
                    value = _on_lanes(self.key.formula.measure, values, coefficients)
                    (Lanes(builder, builder.load(sums)) + value * value).store(sums)
                    pointers = list(filter(value.depends_on, pointers))  # The other loads are compiled away.
                else:
                    noise = _on_lanes(random_bits, self._counters(index, width), values[1])
                    results = _on_lanes(self.key.formula.update, values, coefficients)
                    for pointer, result in zip(pointers[1:], results, strict=True):
                        self._store(pointer, result, noise)
                for pointer in pointers:
                    prefetch(builder, builder.gep(pointer, [INT(AHEAD)]))
            total = Lanes(builder, builder.load(sums)).add_to(total)
        return total

    def _pointers(self, index: Any) -> list[Any]:
        elements = (HALF if dtype == torch.bfloat16 else FLOAT for dtype in self.key.dtypes)
        return [
            self.builder.gep(self.builder.inttoptr(address, element.as_pointer()), [index])
            for address, element in zip(self.addresses, elements, strict=True)
        ]

    def _counters(self, index: Any, width: int) -> Lanes:
        first = self.builder.trunc(self.builder.add(self.seed, index), INT)
        offsets = Lanes(self.builder, ir.VectorType(INT, width)(list(range(width))))
        return Lanes.filled(self.builder, first, width) + offsets

    def _store(self, pointer: Any, value: Lanes, noise: Lanes) -> None:
        if pointer.type.pointee == HALF:
            noise = noise if self.key.stochastic else _on_lanes(nearest_bits, value)
            value = _on_lanes(upper_half, value, noise).cast("trunc", HALF)
        value.store(pointer)


def _on_lanes(formula: Any, *arguments: Any) -> Any:
    return translate(formula, PRIMITIVES, jit=lambda callee: callee)(*arguments)
