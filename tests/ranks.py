"""Run a function on real gloo ranks."""

from __future__ import annotations

import gc
import inspect
import os
import runpy
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

PRELOADED = [
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "numba",
    "pytest",
]
"""Imported once, by the process from which the ranks are forked."""

PRELOADED_IF_IN_USE = [
    "lightning.pytorch",
    "transformers.trainer",
    "composer",
    "llmfoundry.command_utils",
    "tests.integrations.titan",
]


def run_on_ranks(fn: Callable[..., Any], *args: Any, world_size: int = 2, backend: str = "gloo") -> list[Any]:
    """Call the module-level function `fn(*args)` in one new process a rank, and return the ranks' results.

    The default process group is ready when `fn` starts. An error on any rank is raised here.
    """
    mp.set_forkserver_preload(PRELOADED + [name for name in PRELOADED_IF_IN_USE if name in sys.modules])
    with tempfile.TemporaryDirectory() as folder:
        # pytest's names for test modules cannot always be imported, so the function goes by its file.
        job = (world_size, backend, Path(folder), dict(os.environ), inspect.getfile(fn), fn.__name__, args)
        try:
            mp.start_processes(_rank, job, nprocs=world_size, start_method="forkserver")
        except mp.ProcessRaisedException as error:
            if torch.__version__ < "2.7" and "no attribute 'record_event'" in str(error):
                pytest.skip("torch 2.6's FSDP2 does not run on CPUs")
            raise
        return [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(world_size)]


def _rank(
    rank: int,
    world_size: int,
    backend: str,
    folder: Path,
    environ: dict[str, str],
    file: str,
    name: str,
    args: tuple[Any, ...],
) -> None:
    os.environ.clear()
    os.environ.update(environ)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    gc.freeze()  # As `small_heap` does in conftest.py.
    fn = runpy.run_path(file)[name]
    store = (folder / "store").as_uri()
    dist.init_process_group(backend, store, timedelta(seconds=120), world_size=world_size, rank=rank)
    torch.save(fn(*args), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
