"""The Triton kernel: as far as it can be checked without a GPU, and then on one."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from optfactory.optim._batch import KernelKey
from tests.optim.cases import maker, parameters, run
from tests.optim.conftest import NEEDS_GPU

F32, BF16 = torch.float32, torch.bfloat16


@pytest.mark.composer
def test_the_fused_suite_passes_under_tritons_interpreter():
    # The interpreter has to be chosen before Triton is imported. conftest.py then gives it the CPU's tensors.
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("rules", "rounding", "fused")]
    chosen = ["-k", "(fused and not reference-) or fused_and_reference", "-m", "not gpu"]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *chosen, *files]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def sm_90(monkeypatch):
    """A driver that names an H100, which takes Triton's own launch path as far as a compiled kernel."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    stand_in = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    for name in ("active", "_active"):  # Its name in older and newer Tritons.
        monkeypatch.setitem(vars(driver), name, stand_in)


@pytest.mark.composer
@pytest.mark.parametrize("variant", ["adamw", "amsgrad", "sgd", "momentum", "nesterov", "adalr", "clip"])
@pytest.mark.parametrize(("weights", "state"), [(F32, F32), (F32, BF16), (BF16, BF16)], ids=str)
def test_it_compiles_for_sm_90_with_wide_loads_and_stores(sm_90, variant, weights, state):
    from optfactory.optim._kernels import cuda

    optimizer = maker(variant)(parameters())
    rule = optimizer._formula(optimizer.param_groups[0])
    kind = KernelKey(
        rule, torch.device("cuda"), (weights, weights, *[state] * len(rule.moments)), state == BF16
    )
    for measures in {False, rule.measure is not None}:
        kernel, key = cuda.kernel(kind, measures)
        arguments = (torch.zeros(1, dtype=torch.int64), torch.zeros(1), torch.zeros(1), 1, key)
        ptx = kernel.run(*arguments, grid=(1,), warmup=True, **cuda.OPTIONS).asm["ptx"]
        assert set(re.findall(r"(ld|st)\.global\.v4", ptx)) == ({"ld"} if measures else {"ld", "st"})
        if not measures:  # Triton's cache must not hand one variant the code of another.
            assert ("st.global.b16" in ptx) == (BF16 in kind.dtypes)


@pytest.mark.parametrize(
    "variant", [pytest.param(v, marks=NEEDS_GPU) for v in ("lionw", "adamw", "momentum")]
)
def test_a_step_does_not_wait_for_the_device(variant):
    optimizer = maker(variant)(parameters(dtype=BF16, device="cuda"), backend="fused")
    run(optimizer, [0])  # The kernel's check on first use does wait.
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
