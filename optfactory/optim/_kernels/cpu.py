"""The CPU kernel, compiled by Numba for one `KernelKey` at a time and cached on disk."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from optfactory.optim import _arithmetic, _codes
from optfactory.optim._batch import KernelKey
from optfactory.optim._kernels import cpu_blocks, cpu_lanes, cpu_loop, table
from optfactory.optim._kernels.cpu_blocks import BlockLoop
from optfactory.optim._kernels.cpu_loop import Loop
from optfactory.optim._kernels.cpu_threads import spread
from optfactory.optim._kernels.fused import Launch
from optfactory.optim._kernels.native import compile_cached
from optfactory.optim._kernels.table import ADDRESSES, CHUNK, FIRST_CHUNK, ROW_LENGTH, SEED, SPAN, Table
from optfactory.optim._kernels.translate import translate

_SIGNATURE = types.void(*map(types.CPointer, (types.int64, types.float32, types.float32)), *[types.int64] * 3)
"""The signature of `_task`, as `spread` calls it."""

LOOP: Any = None  # `build` gives it its value for each kernel.


def build(key: KernelKey, measures: bool) -> Launch:
    formula: Any = key.formula.measure if measures else key.formula.update
    task = translate(_task, {"LOOP": _loop(key, measures)}, numba.njit)
    modules = (_arithmetic, _codes, cpu_blocks, cpu_lanes, cpu_loop, table, sys.modules[formula.__module__])
    kinds = tuple(map(_codes.kind_of, key.formula.moments))
    variant = (formula.__qualname__, measures, key.dtypes, kinds, key.stochastic, key.formula.coefficients)
    compiled = compile_cached(
        functools.partial(numba.cfunc, _SIGNATURE, error_model="numpy"), task, variant, *modules
    )

    def launch(table: Table) -> NDArray[np.float32]:
        sums = np.empty(table.chunks, np.float32)
        coefficients = table.coefficients
        if table.grad_factor is not None:
            coefficients = coefficients.copy()
            coefficients[:, _arithmetic.GRAD_SCALE] *= float(table.grad_factor)
        addresses = (array.ctypes.data for array in (table.fields, coefficients, sums))
        spread(compiled.address, (*addresses, len(table.coefficients)), table.chunks)
        return sums

    return launch


def _task(fields: Any, coefficients: Any, sums: Any, rows: int, first: int, past: int) -> None:
    """Process the table's chunks in `range(first, past)`."""
    for chunk in range(first, past):
        row = _row_of(chunk, fields, rows)
        start = (chunk - fields[FIRST_CHUNK * rows + row]) * CHUNK
        stop = min(start + CHUNK, fields[SPAN * rows + row])
        sums[chunk] = LOOP(fields, coefficients, rows, row, start, stop)


def _row_of(chunk: int, fields: Any, rows: int) -> int:
    row, past = 0, rows
    while past - row > 1:
        middle = (row + past) // 2
        row, past = (middle, past) if fields[FIRST_CHUNK * rows + middle] <= chunk else (row, middle)
    return row


def _loop(key: KernelKey, measures: bool) -> Any:
    """A function for Numba that takes the elements from `start` up to `stop` of the parameter in `row`."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        fields, coefficients, rows, row, start, stop = operands
        number, count = row.type, key.formula.coefficients

        def item(matrix: Any, width: Any, major: Any, minor: Any) -> Any:
            return builder.load(builder.gep(matrix, [builder.add(builder.mul(major, width), minor)]))

        addresses = [item(fields, rows, number(ADDRESSES + at), row) for at in range(key.addresses)]
        its_coefficients = [item(coefficients, number(count), row, number(at)) for at in range(count)]
        seed, row_length = (item(fields, rows, number(field), row) for field in (SEED, ROW_LENGTH))
        loop = BlockLoop if key.is_coded else Loop
        return loop(builder, key, measures, addresses, its_coefficients, seed, row_length).write(start, stop)

    def declare(
        context: Any, fields: Any, coefficients: Any, rows: Any, row: Any, start: Any, stop: Any
    ) -> Any:
        return types.float32(fields, coefficients, *[types.int64] * 4), generate

    return intrinsic(declare)
