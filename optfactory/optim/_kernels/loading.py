"""A kernel's first use: compile it, check it against the reference, and try again later if that fails."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optfactory.optim import _moments
from optfactory.optim._batch import Batch, Job, KernelKey
from optfactory.optim._blocks import decoded
from optfactory.optim._kernels.fused import Fused
from optfactory.optim._kernels.reference import Reference
from optfactory.optim._kernels.table import CHUNK

_BACKOFF = 8
"""The backoff: each failure makes the wait before the next attempt this many times longer."""

# Together, these shapes exercise every loop of a kernel.
_SHAPES = ((CHUNK + 37,), (5,))
_CODED_SHAPES = ((CHUNK // 256 + 1, 144), (3, 165))


@dataclass
class _Failure:
    cause: str = ""
    times: int = 0
    uses_to_wait: int = 0


_kernels: dict[KernelKey, Fused] = {}
_failures: dict[KernelKey, _Failure] = {}


def load(key: KernelKey) -> Fused | str:
    """The kernel for `key`, compiled and checked, or else what went wrong."""
    if kernel := _kernels.get(key):
        return kernel
    failure = _failures.setdefault(key, _Failure())
    if failure.uses_to_wait:
        failure.uses_to_wait -= 1
        return failure.cause
    is_transient = False
    with _interrupt_deferred():
        try:
            kernel = Fused(key)
            if _agrees_with_reference(kernel, key):
                _kernels[key] = kernel
                return kernel
            problem = "gives other results than the reference"
        except Exception as error:  # A compiler, or its absence, can fail in any way; training need not.
            problem = f"failed ({type(error).__name__}: {error})"
            is_transient = isinstance(error, MemoryError | torch.OutOfMemoryError)
    failure.cause = f"the {key.device.type} kernel for {key.formula.update.__name__} {problem}"
    if not is_transient:
        failure.uses_to_wait = _BACKOFF**failure.times - 1
        failure.times += 1
    return failure.cause


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Defer the first Ctrl-C until the context exits. It could leave a compiler half imported, or be swallowed."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught = []

    def note(*arguments: Any) -> None:
        signal.signal(signal.SIGINT, handler)
        caught.append(arguments)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _agrees_with_reference(kernel: Fused, key: KernelKey) -> bool:
    results = []
    for backend in (kernel, Reference()):
        jobs = [_sample(key, shape) for shape in (_CODED_SHAPES if key.is_coded else _SHAPES)]
        norms = backend.squared_norms(jobs) if key.formula.measure else []
        backend.update(jobs)
        written = [tensor.float().cpu() for batch, _ in jobs for tensor in _values(batch)]
        results.append([*written, torch.tensor(norms, device="cpu")])
    # A last-place difference in float32 now and then tips the rounding of an element.
    return all(
        (~torch.isclose(ours, theirs, rtol=1e-4, atol=1e-6)).sum() <= ours.numel() // 1000
        for ours, theirs in zip(*results, strict=True)
    )


def _values(batch: Batch) -> list[Tensor]:
    grad, weight, *moments = (column[0] for column in batch.columns)
    if batch.scales:
        moments = list(
            map(decoded, batch.key.formula.moments, moments, (column[0] for column in batch.scales))
        )
    return [grad, weight, *moments]


def _sample(key: KernelKey, shape: tuple[int, ...]) -> Job:
    size = shape[0]
    generator = torch.Generator().manual_seed(size)
    values = torch.randn(len(key.dtypes), *shape, generator=generator, dtype=torch.float32, device="cpu")
    values[2:].abs_()  # Some moments are squares.
    columns, scales = [], []
    names = ("grad", "weight", *key.formula.moments)
    for name, row, dtype in zip(names, values.to(key.device), key.dtypes, strict=True):
        tensor, *its_scales = _moments.converted({name: row.clone()}, name, dtype, row).values()
        columns.append([tensor])
        scales += [its_scales] if its_scales else []
    coefficients = tuple(1 / (size % 3 + index + 2) for index in range(key.formula.coefficients))
    return Batch({}, key, columns[1], [{"step": size}], columns, scales), coefficients
