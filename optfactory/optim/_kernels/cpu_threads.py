"""Run a compiled task on as many threads as torch is allowed, and leave everyone's settings as they were."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from optfactory.optim._kernels.native import call, compile_cached

_TASK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
"""Four integers or pointers of the task's own, then the start and the end of the chunks that it is to take."""

_TURNS = 16
"""A thread comes back for work about this often, so that one that is slow or late holds nobody up.

Each turn is a run of chunks, which suits the prefetcher: small tensors made in a row lie side by side.
"""

_POOL_SIZE: int = vars(numba.config)["NUMBA_NUM_THREADS"]
_POOL_OWNER = os.getpid()
_POOL_LOCK = threading.Lock()  # Numba's fallback pool aborts the process if two threads use it at once.


def spread(task: int, arguments: tuple[int, ...], chunks: int) -> None:
    """Have the function at the address `task` take each of the `chunks` once."""
    threads = min(torch.get_num_threads(), _POOL_SIZE, chunks)
    if threads <= 1 or os.getpid() != _POOL_OWNER:  # OpenMP's threads do not survive a fork.
        _TASK(task)(*arguments, 0, chunks)
        return
    with _POOL_LOCK:
        run = _start_pool()
        numbas_own = numba.get_num_threads()
        if threads != numbas_own:  # Setting it takes as long as a dozen small tensors do.
            numba.set_num_threads(threads)
        try:
            run(task, arguments, chunks, threads)
        finally:
            if threads != numbas_own:
                numba.set_num_threads(numbas_own)


@functools.cache
def _start_pool() -> Any:
    """Numba shares torch's OpenMP runtime where it can, and overwrites its thread count on starting."""
    torchs_own = torch.get_num_threads()
    try:
        numba.get_num_threads()
    finally:
        if torch.get_num_threads() != torchs_own:
            torch.set_num_threads(torchs_own)
    signature = types.void(types.int64, types.UniTuple(types.int64, 4), types.int64, types.int64)
    return compile_cached(functools.partial(numba.njit, signature, parallel=True, nogil=True), _in_parallel)


def _in_parallel(task: int, arguments: tuple[int, ...], chunks: int, threads: int) -> None:
    # A parallel loop is slow to compile, so this one serves all tasks, by their addresses.
    turn, taken = max(chunks // (threads * _TURNS), 1), np.zeros(1, np.int64)
    for _ in numba.prange(threads):
        first = _fetch_and_add(taken, turn)
        while first < chunks:
            call(None, task, (*arguments, first, min(first + turn, chunks)))
            first = _fetch_and_add(taken, turn)


def _declare_fetch_and_add(context: Any, counter: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        array = context.make_array(counter)(context, builder, operands[0])
        return builder.atomic_rmw("add", array.data, operands[1], "monotonic")

    return types.int64(counter, types.int64), generate


_fetch_and_add: Any = intrinsic(_declare_fetch_and_add)
