"""Muon's arithmetic: the Newton-Schulz iteration, which moves a matrix's singular values close to 1."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

_OBLONG = 1.5
"""From this ratio of the sides on, two iterations on the Gram matrix take fewer products than two plain ones."""


class Iteration(NamedTuple):
    """Each of `steps` maps a singular value `s` to `a*s + b*s**3 + c*s**5`."""

    coefficients: tuple[float, ...]
    steps: int
    eps: float


def orthogonalize(stack: Tensor, iteration: Iteration, scale: float = 1.0) -> Tensor:
    """`scale` times the iteration's result, for each matrix of a 3-D `stack`, which is overwritten.

    An iteration is `X = (a + P) X`, where `P = b R + c R R` and `R = X X'` is the Gram matrix of the shorter
    side. The next `R` is `(a + P) R (a + P)`, so two iterations need only one product with `X` at each end.
    More than two in a row would amplify the rounding errors of `R`: its smallest eigenvalues turn negative.
    """
    a, b, c = iteration.coefficients
    norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True)
    x, spare = stack.div_(norms.clamp_(min=iteration.eps)), torch.empty_like(stack)
    count, rows, columns = x.shape
    side, is_tall = min(rows, columns), rows > columns
    gram, poly, half, next_poly = x.new_empty(4, count, side, side)
    left = iteration.steps
    while left:
        is_double = left > 1 and max(rows, columns) > _OBLONG * side
        left -= 2 if is_double else 1
        factor = 1.0 if left else scale
        torch.bmm(*((x.mT, x) if is_tall else (x, x.mT)), out=gram)
        torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=poly)
        if is_double:
            torch.baddbmm(gram, poly, gram, beta=a, out=half)
            torch.baddbmm(half, half, poly, beta=a, out=gram)
            torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=next_poly)
            poly.diagonal(dim1=1, dim2=2).add_(a)
            both = torch.baddbmm(poly, next_poly, poly, beta=a * factor, alpha=factor, out=half)
            torch.bmm(*((x, both.mT) if is_tall else (both, x)), out=spare)
        else:
            torch.baddbmm(x, *((x, poly) if is_tall else (poly, x)), beta=a * factor, alpha=factor, out=spare)
        x, spare = spare, x
    return x


def product_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it. Elsewhere it is emulated, and float32 is far faster."""
    if device.type == "cpu":
        is_native = torch.backends.mkldnn.is_available() and _cpu_multiplies_bfloat16()
    elif device.type == "cuda":
        is_native = bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_native = device.type != "mps"
    return torch.bfloat16 if is_native else torch.float32


@functools.cache
def _cpu_multiplies_bfloat16() -> bool:
    try:
        from llvmlite.binding import get_host_cpu_features  # Not every supported torch tells this in public.

        features = get_host_cpu_features()
    except (ImportError, OSError, RuntimeError):
        return False
    return bool(features.get("avx512bf16") or features.get("amx-bf16"))
