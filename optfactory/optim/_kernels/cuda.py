"""The CUDA kernel, compiled by Triton for one `KernelKey` at a time. An update never waits for the device.

The tile size is fixed: an autotuner runs a kernel several times, which would repeat an in-place update.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from optfactory.optim import _arithmetic, _codes
from optfactory.optim._arithmetic import GRAD_SCALE
from optfactory.optim._batch import KernelKey
from optfactory.optim._blocks import CODE_DTYPES
from optfactory.optim._devices import sent_to, upload
from optfactory.optim._kernels import cuda_tiles
from optfactory.optim._kernels.fused import Launch
from optfactory.optim._kernels.table import Table
from optfactory.optim._kernels.translate import translate


def options(key: KernelKey) -> dict[str, Any]:
    """Turn FMA fusion off, to round as the reference does. Cap registers: eight-bit state would take over 100."""
    limit = {"maxnreg": 80} if key.is_coded and not torch.version.hip else {}
    return {"num_warps": 8, "enable_fp_fusion": False, **limit}


def build(key: KernelKey, measures: bool) -> Launch:
    (compiled, variant), settings = kernel(key, measures), options(key)

    def launch(table: Table) -> NDArray[np.float32]:
        fields, coefficients = upload(table.fields, key.device), upload(table.coefficients, key.device)
        if table.grad_factor is not None:
            coefficients[:, GRAD_SCALE] *= sent_to(table.grad_factor, key.device).float()
        sums = coefficients.new_empty(table.chunks)
        if table.chunks:
            with torch.cuda.device_of(sums):
                compiled[(table.chunks,)](fields, coefficients, sums, len(coefficients), variant, **settings)
        return sums.cpu().numpy() if measures else np.empty(0, np.float32)

    return launch


def kernel(key: KernelKey, measures: bool) -> tuple[Any, str]:
    """The kernel and its `variant` argument, which is needed because Triton's disk cache ignores globals."""
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 3):
        raise ImportError(f"it needs the tuples of Triton 3.3, and this is {triton.__version__}")

    def columns_of(*dtypes: torch.dtype) -> int:
        return sum(1 << column for column, dtype in enumerate(key.dtypes) if dtype in dtypes)

    in_source = vars(_arithmetic) | vars(_codes) | vars(cuda_tiles)
    constants = {
        **{name: value for name, value in in_source.items() if type(value) is int},
        "MEASURES": measures,
        "STOCHASTIC": key.stochastic,
        "NARROW": columns_of(torch.bfloat16),
        "CODED": columns_of(*CODE_DTYPES),
        "CODE_KINDS": sum(key.code_kind(column) << 2 * column for column in range(2, len(key.dtypes))),
        "COLUMNS": len(key.dtypes),
        "COEFFICIENTS": key.formula.coefficients,
    }
    names = {
        **{name: tl.constexpr(value) for name, value in constants.items()},
        # Triton looks up the names in annotations too.
        **dict.fromkeys(("Any", "Coefficients", "Tensor", "Values"), tl.tensor),
        "Kind": tl.constexpr,
        **cuda_tiles.PRIMITIVES,
        "FORMULA": key.formula.measure if measures else key.formula.update,
        "tl": tl,
    }
    source = translate(cuda_tiles.take_chunk, names, triton.jit)
    return triton.jit(source, do_not_specialize=["rows"]), repr(constants)
