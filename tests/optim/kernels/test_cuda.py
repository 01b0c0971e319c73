"""The Triton kernel: as far as it can be checked without a GPU, and then on one.

`make test-triton` checks its results, by running the fused back end's tests under Triton's interpreter.
"""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from optfactory.optim._batch import KernelKey
from tests.optim.cases import maker, parameters, run
from tests.optim.conftest import NEEDS_GPU

F32, BF16 = torch.float32, torch.bfloat16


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
@pytest.mark.parametrize(
    ("weights", "state"), [(F32, "float32"), (F32, "bfloat16"), (BF16, "bfloat16"), (F32, "int8")], ids=str
)
def test_the_kernel_compiles_for_sm_90_with_wide_accesses_exact_division_and_few_registers(
    sm_90, variant, weights, state, tmp_path
):
    from optfactory.optim._kernels import cuda

    optimizer = maker(variant)(parameters(), state_dtype=state)
    (group,) = optimizer.param_groups
    formula = optimizer._formula(group)
    dtypes = (weights, weights, *optimizer._moment_dtypes(group, weights, is_coded=True).values())
    key = KernelKey(formula, torch.device("cuda"), dtypes, BF16 in dtypes)
    for measures in {False, formula.measure is not None}:
        kernel, constants = cuda.kernel(key, measures)
        arguments = (torch.zeros(1, dtype=torch.int64), torch.zeros(1), torch.zeros(1), 1, constants)
        code = kernel.run(*arguments, grid=(1,), warmup=True, **cuda.options(key)).asm
        ptx = code["ptx"]
        assert set(re.findall(r"(ld|st)\.global\.v[24]\.b32", ptx)) == ({"ld"} if measures else {"ld", "st"})
        assert not re.search(r"(div|sqrt)\.(approx|full)", ptx)
        if not measures:  # Triton's cache must not hand one variant the code of another.
            assert ("st.global.b16" in ptx) == (BF16 in dtypes or key.is_coded)
        usage = resource_usage(code["cubin"], tmp_path)
        # A multiprocessor then holds four thread blocks, or three.
        assert usage["REG"] <= (80 if key.is_coded or variant == "amsgrad" else 64)
        assert usage["STACK"] == 0 or variant == "amsgrad"


def resource_usage(cubin, folder):
    import triton

    (folder / "kernel.cubin").write_bytes(cubin)
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    text = subprocess.check_output([tool, "-res-usage", folder / "kernel.cubin"], text=True)
    return {name: int(number) for name, number in re.findall(r"(REG|STACK):(\d+)", text)}


@pytest.mark.parametrize(
    "variant", [pytest.param(v, marks=NEEDS_GPU) for v in ("lionw", "adamw", "momentum")]
)
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_step_does_not_wait_for_the_device(variant, state_dtype):
    params = parameters([(4, 200), (33,)], BF16, "cuda")
    optimizer = maker(variant)(params, state_dtype=state_dtype, backend="fused")
    run(optimizer, [0])  # The kernel's check on first use does wait.
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
