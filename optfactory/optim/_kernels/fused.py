"""What the fused back ends share: what they take, how they are called, and their check on first use."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from optfactory.optim._batch import Batch, Job, KernelKey
from optfactory.optim._kernels.reference import Reference
from optfactory.optim._kernels.table import CHUNK, Table

Launch = Callable[[Table], NDArray[np.float32]]
"""Runs a compiled kernel over a table. What it returns is each chunk's sum of squares, if it measures."""

COMPILERS = {"cpu": "optfactory.optim._kernels.cpu", "cuda": "optfactory.optim._kernels.cuda"}
"""By device type, the module with `build(key, measures) -> Launch`. They are slow to import."""


class Fused:
    """Applies a formula to all the tensors of one `KernelKey` in one call, reading and writing each element once."""

    def __init__(self, key: KernelKey) -> None:
        build: Callable[[KernelKey, bool], Launch] = importlib.import_module(COMPILERS[key.device.type]).build
        self._weight_size = key.dtypes[1].itemsize
        self._update = build(key, False)
        if key.formula.measure:
            self._measure = build(key, True)

    def update(self, jobs: list[Job]) -> None:
        for table in Table.of(jobs).without_races(self._weight_size):
            self._update(table)

    def squared_norms(self, jobs: list[Job]) -> list[float]:
        table = Table.of(jobs)
        return table.add_up(self._measure(table))


def unsupported(key: KernelKey) -> str | None:
    """Why there is no kernel for `key`, if there is none."""
    if key.device.type not in COMPILERS:
        return f"there are kernels for cpu and cuda, not for {key.device.type}"
    for dtype in key.dtypes:
        if dtype not in (torch.float32, torch.bfloat16):
            return f"there are kernels for float32 and bfloat16, not for {dtype}"
    return None


@functools.cache
def load(key: KernelKey) -> Fused | str:
    """The kernel for `key`, compiled and checked, or else what went wrong."""
    try:
        kernel = Fused(key)
        if _agrees_with_reference(kernel, key):
            return kernel
        problem = "gives other results than the reference"
    except Exception as error:  # A compiler, or its absence, can fail in any way; training need not.
        problem = f"failed ({type(error).__name__}: {error})"
    return f"the {key.device.type} kernel for {key.formula.update.__name__} {problem}"


def _agrees_with_reference(kernel: Fused, key: KernelKey) -> bool:
    results = []
    for backend in (kernel, Reference()):
        # Between them, the two sizes take every loop of a kernel.
        jobs = [_sample(key, size) for size in (CHUNK + 37, 5)]
        norms = backend.squared_norms(jobs) if key.formula.measure else []
        backend.update(jobs)
        written = [tensor.float().cpu() for batch, _ in jobs for (tensor,) in batch.columns]
        results.append([*written, torch.tensor(norms, device="cpu")])
    # A last-place difference in float32 now and then tips the rounding of an element to bfloat16.
    return all(
        (~torch.isclose(ours, theirs, rtol=1e-4, atol=1e-6)).sum() <= ours.numel() // 1000
        for ours, theirs in zip(*results, strict=True)
    )


def _sample(key: KernelKey, size: int) -> Job:
    generator = torch.Generator().manual_seed(size)
    shape = (len(key.dtypes), size)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    values[2:].abs_()  # Some moments are squares.
    columns = [[row.to(key.device, dtype, copy=True)] for row, dtype in zip(values, key.dtypes, strict=True)]
    coefficients = tuple(1 / (size % 3 + index + 2) for index in range(key.formula.coefficients))
    return Batch({}, key, columns[1], [{"step": size}], columns), coefficients
