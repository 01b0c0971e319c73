"""The CPU kernel's manners in a process: imports, threads, forks and its disk cache."""

import errno
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from optfactory.optim._batch import KernelKey
from optfactory.optim._kernels import cpu, cpu_loop, cpu_threads
from optfactory.optim._kernels.table import CHUNK
from tests.optim.cases import assert_same, forget_kernels, maker, parameters, run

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


def test_compilers_load_late_thread_settings_stand_and_forked_workers_may_step_and_use_numba():
    in_a_new_process(
        """
        DecoupledLionW([weight], lr=0, backend="reference").step()
        assert "numba" not in sys.modules and "triton" not in IMPORTED
        for threads in (1, 2):
            torch.set_num_threads(threads)
            assert step() and torch.get_num_threads() == threads
        import numba

        @numba.njit(parallel=True)
        def total(count):
            result = 0
            for number in numba.prange(count):
                result += number
            return result

        def in_worker(_):
            torch.set_num_threads(2)
            return step() and total(100) == 4950

        loader = torch.utils.data.DataLoader(
            range(3), num_workers=1, collate_fn=in_worker, multiprocessing_context="fork", timeout=60
        )
        assert [worked and step() for worked in loader] == [True] * 3
        assert torch.get_num_threads() == 2
        """,
        NUMBA_NUM_THREADS="3",
    )


def test_a_second_process_loads_from_the_cache_and_damaged_files_are_made_anew(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1", "OMP_NUM_THREADS": "1"}
    assert "data saved" in in_a_new_process("assert step()", **cache)
    log = in_a_new_process(
        f"""
        import pathlib
        from optfactory.optim._kernels import loading

        def zeroed(data):  # Inside the machine code, where unpickling notices nothing.
            start = data.index(b"ELF") + 200
            return data[:start] + bytes(500) + data[start + 500 :]

        for pattern, damage in (("*.nbc", zeroed), ("*.nbc", lambda data: b""), ("*.nbi", lambda data: b"")):
            assert step()
            (file,) = pathlib.Path({str(tmp_path)!r}).rglob(pattern)
            file.write_bytes(damage(file.read_bytes()))
            loading._kernels.clear()
            assert step()
            loading._kernels.clear()
        assert step()
        """,
        **cache,
    )
    assert re.findall(r"data (loaded|saved)", log) == ["loaded", "saved"] * 3 + ["loaded"]


def test_the_kernel_works_where_no_cache_can_be_written(monkeypatch):
    refused = []

    def read_only(**where):  # Permissions would not stop root. This is how Numba tries out a folder.
        refused.append(where)
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", read_only)
    forget_kernels(monkeypatch)
    found, wanted = (run(maker("sgd")(parameters(), backend=name), [0]) for name in ("fused", "reference"))
    assert_same(found, wanted)
    assert refused


@pytest.mark.parametrize("has_openmp", [True, False])
@pytest.mark.parametrize(("variant", "state_dtype"), [("adamw", None), ("adamw", "int8"), ("adalr", None)])
def test_results_do_not_depend_on_the_number_of_threads(variant, state_dtype, has_openmp, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(cpu_threads, "native_library", object)
        monkeypatch.setattr(cpu_threads, "_runner", cpu_threads._runner.__wrapped__)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            optimizer = maker(variant)(
                parameters([*SHAPES, (500, 300)]), state_dtype=state_dtype, backend="fused"
            )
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
