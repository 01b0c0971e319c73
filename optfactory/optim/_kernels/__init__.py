"""The back ends that apply a formula to batches of tensors, and the choice among them."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from optfactory.optim._batch import NOT_CONTIGUOUS, Batch, Job, KernelKey, Memory
from optfactory.optim._kernels import contiguous, fused, layout, loading
from optfactory.optim._kernels.reference import Reference
from optfactory.optim._options import Backend

_Kernel = fused.Fused | Reference
_REFERENCE = Reference()


def update(backend: Backend, jobs: list[Job]) -> None:
    for kernel, its_jobs in _calls(backend, jobs, writes=True):
        kernel.update(its_jobs)
    for batch, _ in jobs:  # Autograd sees neither a kernel's writes nor those to a DTensor's shard.
        torch.autograd.graph.increment_version(batch.params)


def squared_norms(backend: Backend, jobs: list[Job]) -> dict[Tensor, float]:
    """The sum of squares of the formula's measure, over this rank's part of each parameter."""
    squares: dict[Tensor, float] = defaultdict(float)
    for kernel, its_jobs in _calls(backend, jobs, writes=False):
        params = [param for batch, _ in its_jobs for param in batch.params]
        for param, square in zip(params, kernel.squared_norms(its_jobs), strict=True):
            squares[param] += square
    return squares


def _calls(backend: Backend, jobs: list[Job], writes: bool) -> Iterator[tuple[_Kernel, list[Job]]]:
    """Jobs of one `KernelKey` go in one call, whatever their groups."""
    for turn in contiguous.in_turns(jobs, writes):
        calls: dict[tuple[_Kernel, KernelKey], list[Job]] = defaultdict(list)
        for batch, coefficients in turn:
            calls[choose(backend, batch), batch.key].append((batch, coefficients))
        for (kernel, _), its_jobs in calls.items():
            yield kernel, its_jobs


def uniform_memory(backend: Backend, batch: Batch) -> Memory | None:
    """The batch's addresses, if a fused kernel can take the whole batch as it is. Otherwise None."""
    if backend == "reference" or fused.unsupported(batch.key):
        return None
    return layout.locate(batch.columns, batch.scales)


def choose(backend: Backend, batch: Batch) -> _Kernel:
    """The kernel for `batch`. Raises if `backend` is "fused" and no fused kernel can take it."""
    if backend == "reference":
        return _REFERENCE
    irregularity = None if batch.irregularity == NOT_CONTIGUOUS else batch.irregularity
    obstacle = irregularity or fused.unsupported(batch.key)
    if obstacle is None:
        kernel = loading.load(batch.key)
        if isinstance(kernel, fused.Fused):
            return kernel
        obstacle = kernel
        if backend == "auto":
            _warn_once(obstacle)
    if backend == "fused":
        raise RuntimeError(f"backend='fused' cannot take this step: {obstacle}. backend='auto' would go on.")
    return _REFERENCE


@functools.cache
def _warn_once(failure: str) -> None:
    message = (
        f"optfactory falls back to its slower reference step: {failure}. backend='reference' chooses it."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)
