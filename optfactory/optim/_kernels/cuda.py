"""The CUDA kernel, compiled by Triton for one `KernelKey` at a time. An update never waits for the device.

Its block size is fixed: an autotuner tries a kernel several times, which an update in place cannot bear.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from optfactory.optim._arithmetic import GRAD_SCALE, nearest_bits, random_bits, upper_half
from optfactory.optim._batch import KernelKey
from optfactory.optim._kernels.fused import Launch
from optfactory.optim._kernels.table import ADDRESSES, CHUNK, FIRST_CHUNK, SEED, SIZE, Table
from optfactory.optim._kernels.translate import translate

BLOCK = 2048
"""The elements that a thread block takes at a time: with 8 warps, 16 bytes of bfloat16 for each thread."""

OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}  # Unfused, the roundings are those of the reference.

# `kernel` gives these their values. NARROW has a bit set for each column that is bfloat16.
FORMULA: Any = None
MEASURES: Any = None
STOCHASTIC: Any = None
NARROW: Any = None
COLUMNS: Any = None
COEFFICIENTS: Any = None


def build(key: KernelKey, measures: bool) -> Launch:
    compiled, variant = kernel(key, measures)

    def launch(table: Table) -> NDArray[np.float32]:
        fields, coefficients = _upload(table.fields, key.device), _upload(table.coefficients, key.device)
        if table.grad_factor is not None:
            coefficients[:, GRAD_SCALE] *= table.grad_factor.to(coefficients)
        sums = coefficients.new_empty(table.chunks)
        if table.chunks:
            with torch.cuda.device_of(sums):
                compiled[(table.chunks,)](fields, coefficients, sums, len(coefficients), variant, **OPTIONS)
        return sums.cpu().numpy() if measures else np.empty(0, np.float32)

    return launch


def kernel(key: KernelKey, measures: bool) -> tuple[Any, str]:
    """The kernel, and its last argument: Triton's disk cache goes by arguments, but not by globals."""
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 3):
        raise ImportError(f"it needs the tuples of Triton 3.3, and this is {triton.__version__}")
    constants = {
        "MEASURES": measures,
        "STOCHASTIC": key.stochastic,
        "NARROW": sum(1 << column for column, dtype in enumerate(key.dtypes) if dtype == torch.bfloat16),
        "COLUMNS": len(key.dtypes),
        "COEFFICIENTS": key.formula.coefficients,
        **{name: globals()[name] for name in ("ADDRESSES", "BLOCK", "CHUNK", "FIRST_CHUNK", "SEED", "SIZE")},
    }
    names = {
        **{name: tl.constexpr(value) for name, value in constants.items()},
        # Triton looks up the names in annotations too.
        **dict.fromkeys(("Any", "Coefficients", "Tensor", "Values"), tl.tensor),
        "FORMULA": key.formula.measure if measures else key.formula.update,
        "lerp": _lerp,
        "maximum": _maximum,
        "sign": _sign,
        "sqrt": _sqrt,
        "to_bits": _to_bits,
        "where": _where,
        "tl": tl,
    }
    return triton.jit(translate(_chunk, names, triton.jit), do_not_specialize=["rows"]), repr(constants)


def _upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the device. Triton's interpreter runs on the CPU."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _chunk(fields: Any, all_coefficients: Any, sums: Any, rows: Any, variant: tl.constexpr) -> None:
    chunk = tl.program_id(0)
    row, past = chunk * 0, rows
    while past - row > 1:  # Bisect for the parameter that this chunk is part of.
        middle = (row + past) // 2
        reached = tl.load(fields + FIRST_CHUNK * rows + middle) <= chunk
        row, past = tl.where(reached, middle, row), tl.where(reached, past, middle)

    start = (chunk - tl.load(fields + FIRST_CHUNK * rows + row)) * CHUNK
    size = tl.minimum(tl.load(fields + SIZE * rows + row) - start, CHUNK).to(tl.int32)
    seed = (tl.load(fields + SEED * rows + row) + start).to(tl.int32)
    addresses: Any = ()
    low_bits = start * 0
    for column in tl.static_range(COLUMNS):
        address = tl.load(fields + (ADDRESSES + column) * rows + row) + start * (
            2 if (NARROW >> column) & 1 else 4
        )
        addresses += (address,)
        low_bits |= address & 15
    coefficients: Any = ()
    for index in tl.static_range(COEFFICIENTS):
        coefficients += (tl.load(all_coefficients + row * COEFFICIENTS + index),)

    # Whole blocks at aligned addresses move 16 bytes an instruction. The rest go element by element.
    whole = tl.where(low_bits == 0, size // BLOCK, 0)
    squares = tl.zeros([BLOCK], tl.float32)
    for block in range(whole):
        squares += _block(addresses, coefficients, seed, block * BLOCK + tl.arange(0, BLOCK), size, True)
    for block in range(whole, (size + BLOCK - 1) // BLOCK):
        squares += _block(addresses, coefficients, seed, block * BLOCK + tl.arange(0, BLOCK), size, False)
    if MEASURES:
        tl.store(sums + chunk, tl.sum(squares))


def _block(addresses: Any, coefficients: Any, seed: Any, offsets: Any, size: Any, whole: tl.constexpr) -> Any:
    mask = tl.full([BLOCK], True, tl.int1) if whole else offsets < size
    pointers: Any = ()
    values: Any = ()
    for column in tl.static_range(COLUMNS):
        pointer, value = _load(addresses[column], offsets, mask, (NARROW >> column) & 1, whole)
        pointers += (pointer,)
        values += (value,)
    results = FORMULA(values, coefficients)
    if MEASURES:
        squares = tl.where(mask, results * results, 0.0)
    else:
        noise = random_bits(seed + offsets, values[1])
        for column in tl.static_range(1, COLUMNS):
            _store(pointers[column], results[column - 1], mask, (NARROW >> column) & 1, noise)
        squares = tl.zeros([BLOCK], tl.float32)
    return squares


def _load(address: Any, offsets: Any, mask: Any, narrow: tl.constexpr, aligned: tl.constexpr) -> Any:
    first = address.to(tl.pointer_type(tl.int16 if narrow else tl.float32))
    if aligned:
        first = tl.multiple_of(first, 16)
    value = tl.load(first + offsets, mask)
    if narrow:
        value = (value.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return first + offsets, value


def _store(pointers: Any, value: Any, mask: Any, narrow: tl.constexpr, noise: Any) -> None:
    if narrow:
        value = upper_half(value, noise if STOCHASTIC else nearest_bits(value)).to(tl.int16)
    tl.store(pointers, value, mask)


# The primitives of `_arithmetic`, with torch's treatment of roundings and NaNs.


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
