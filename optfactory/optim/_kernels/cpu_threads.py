"""Run a compiled task on `torch.get_num_threads()` threads, without changing any library's thread settings.

It uses torch's OpenMP threads if there are any: they are still awake after a backward pass, and other threads
would compete with them. Numba's pool is never started: once it is, Numba kills any forked process that uses it.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import torch
from numba import types
from numba.extending import intrinsic

from optfactory._torch_private import native_library
from optfactory.optim._kernels.native import call, compile_cached

_TASK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
"""Four integers or pointers of the task's own, then the start and the end of the chunks that it is to take."""

_TURNS = 16
"""About how many times a thread fetches work, so that a slow or late thread does not delay the others.

Each fetch takes consecutive chunks, which suits the prefetcher: small tensors allocated in a row are adjacent.
"""

_Work = ctypes.c_int64 * 8
"""The next free chunk, the chunks per turn, the number of chunks, the task's address and its four arguments."""

_OWNER = os.getpid()
_PAUSE_SOFT = 1  # OpenMP's omp_pause_soft


def spread(task: int, arguments: tuple[int, ...], chunks: int) -> None:
    """Have the function at the address `task` take each of the `chunks` once."""
    threads = min(torch.get_num_threads(), chunks)
    if threads <= 1 or os.getpid() != _OWNER:  # Threads do not survive a fork.
        _TASK(task)(*arguments, 0, chunks)
    else:
        _runner()(_Work(0, max(chunks // (threads * _TURNS), 1), chunks, task, *arguments), threads)


@functools.cache
def _runner() -> Callable[[Any, int], None]:
    """A function that calls `_take_turns` on so many threads, and returns when all have ended."""
    signature = types.void(types.CPointer(types.int64))
    worker = compile_cached(functools.partial(numba.cfunc, signature), _take_turns)
    return _on_openmp(worker) or _on_own_threads(worker)


def _on_openmp(worker: Any) -> Callable[[Any, int], None] | None:
    library = native_library()
    if not (hasattr(library, "GOMP_parallel") and hasattr(library, "omp_pause_resource_all")):
        return None
    # A forked child would wait forever for its parent's threads, so stop them before a fork. They restart on demand.
    os.register_at_fork(before=lambda: library.omp_pause_resource_all(_PAUSE_SOFT))
    # Always ask for all threads: a smaller team would end the others, and torch would have to start them again.
    return lambda work, _: library.GOMP_parallel(worker.ctypes, work, torch.get_num_threads(), 0)


def _on_own_threads(worker: Any) -> Callable[[Any, int], None]:
    pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="optfactory")

    def run(work: Any, threads: int) -> None:
        helpers = [pool.submit(worker.ctypes, work) for _ in range(threads - 1)]
        try:
            worker.ctypes(work)
        finally:  # Even after Ctrl-C, the tensors must outlive the helpers.
            for helper in helpers:
                helper.result()

    return run


def _take_turns(work: Any) -> None:
    turn, chunks = work[1], work[2]
    first = _fetch_and_add(work, turn)
    while first < chunks:
        call(None, work[3], (work[4], work[5], work[6], work[7], first, min(first + turn, chunks)))
        first = _fetch_and_add(work, turn)


def _declare_fetch_and_add(context: Any, counter: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.atomic_rmw("add", *operands, "monotonic")

    return types.int64(counter, types.int64), generate


_fetch_and_add: Any = intrinsic(_declare_fetch_and_add)
