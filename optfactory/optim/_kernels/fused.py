"""What the fused back ends share: what they take, and how they are called."""

from __future__ import annotations

import importlib
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from optfactory.optim._batch import Job, KernelKey
from optfactory.optim._kernels.table import Table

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
    dtypes = key.dtypes[:2] if key.is_coded else key.dtypes
    for dtype in dtypes:
        if dtype not in (torch.float32, torch.bfloat16):
            return f"there are kernels for float32 and bfloat16, not for {dtype}"
    return None
