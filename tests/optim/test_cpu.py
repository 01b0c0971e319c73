"""The CPU kernel's manners in a process: imports, threads, forks and its disk cache."""

import errno
import os
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from optfactory.optim._batch import KernelKey
from optfactory.optim._kernels import cpu, cpu_loop, fused
from optfactory.optim._kernels.table import CHUNK
from tests.optim.cases import assert_same, maker, parameters, run

SHAPES = [(3 * CHUNK + 5,), *[(7,)] * 99]  # Enough chunks for a thread to take several in one turn.
PRELUDE = """
import sys, torch
from optfactory.optim import DecoupledLionW

IMPORTED = set(sys.modules)
weight = torch.nn.Parameter(torch.zeros(500_000))
weight.grad = torch.ones_like(weight)
optimizer = DecoupledLionW([weight], lr=1, backend="fused")

def step():
    before = weight.detach().numpy().copy()
    optimizer.step()
    return bool((weight.detach().numpy() == before - 1).all())
"""


def in_a_new_process(code, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_compilers_load_late_thread_settings_stand_and_forked_workers_may_step():
    in_a_new_process(
        """
        DecoupledLionW([weight], lr=0, backend="reference").step()
        assert "numba" not in sys.modules and "triton" not in IMPORTED
        torch.set_num_threads(1)
        assert step() and torch.get_num_threads() == 1
        from numba.np.ufunc import parallel
        assert not parallel._is_initialized, "one thread needs no pool"
        torch.set_num_threads(2)
        assert step() and torch.get_num_threads() == 2
        assert parallel._is_initialized and parallel.get_num_threads() == 3

        def in_worker(_):
            torch.set_num_threads(2)
            return step()

        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, collate_fn=in_worker, multiprocessing_context="fork", timeout=60
        )
        assert [worked and step() for worked in loader] == [True] * 4
        """,
        NUMBA_NUM_THREADS="3",
    )


def test_a_second_process_loads_from_the_cache_and_a_damaged_one_is_passed_over(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1", "OMP_NUM_THREADS": "1"}
    assert "data saved" in in_a_new_process("assert step()", **cache)
    log = in_a_new_process(
        f"""
        assert step()
        import pathlib
        from optfactory.optim._kernels import fused
        for file in pathlib.Path({str(tmp_path)!r}).rglob("*.nbc"):
            file.write_bytes(file.read_bytes()[:100])
        fused.load.cache_clear()
        assert step()
        """,
        **cache,
    )
    assert "data loaded" in log
    assert "data saved" not in log


def test_it_works_where_no_cache_can_be_written(monkeypatch):
    refused = []

    def read_only(**where):  # Permissions would not stop root. This is how Numba tries out a folder.
        refused.append(where)
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", read_only)
    monkeypatch.setattr(fused, "load", fused.load.__wrapped__)
    found, wanted = (run(maker("sgd")(parameters(), backend=name), [0]) for name in ("fused", "reference"))
    assert_same(found, wanted)
    assert refused


@pytest.mark.parametrize("variant", ["adamw", "adalr"])
def test_results_do_not_depend_on_the_number_of_threads(variant):
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            optimizer = maker(variant)(parameters(SHAPES), backend="fused")
            results.append((run(optimizer, range(2)), optimizer.state_dict()["state"]))
    finally:
        torch.set_num_threads(before)
    assert_same(*results)


@pytest.mark.parametrize(("variant", "measured"), [("clip", 1), ("adalr", 2)])
def test_a_kernel_prefetches_only_what_it_reads(variant, measured, monkeypatch):
    asked = []
    monkeypatch.setattr(cpu_loop, "prefetch", lambda builder, pointer: asked.append(pointer))
    monkeypatch.setattr(cpu, "compile_cached", lambda compiler, function, *inputs: compiler()(function))
    optimizer = maker(variant)(parameters())
    kind = KernelKey(
        optimizer._formula(optimizer.param_groups[0]), torch.device("cpu"), (torch.float32,) * 3, False
    )
    for measures, columns in ((False, 3), (True, measured)):
        asked.clear()
        cpu.build(kind, measures)
        assert len(asked) == 2 * columns  # In the loop over whole vectors, and in that over the rest.


def test_optimizers_may_step_on_several_threads_at_once():
    def train(_):
        return run(maker("lionw")(parameters(SHAPES), backend="fused"), range(10))

    alone = train(0)
    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(train, range(3))), [alone] * 3)
