"""Muon's arithmetic: the Newton-Schulz iteration, which moves a matrix's singular values close to 1."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

_GRAM_ASPECT_RATIO = 1.5
"""Above this aspect ratio, two iterations on the Gram matrix take fewer multiplications than two plain ones."""
_LEAST_BAND, _MOST_BANDS = 256, 4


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
        is_double = left > 1 and max(rows, columns) > _GRAM_ASPECT_RATIO * side
        left -= 2 if is_double else 1
        factor = 1.0 if left else scale
        _symmetric_product(gram, *((x.mT, x) if is_tall else (x, x.mT)))
        _symmetric_product(poly, gram, gram, gram, beta=b, alpha=c)
        if is_double:
            _symmetric_product(half, poly, gram, gram, beta=a)
            _symmetric_product(gram, half, poly, half, beta=a)
            _symmetric_product(next_poly, gram, gram, gram, beta=b, alpha=c)
            poly.diagonal(dim1=1, dim2=2).add_(a)
            _symmetric_product(half, next_poly, poly, poly, beta=a * factor, alpha=factor)
            _product(spare, *((x, half.mT) if is_tall else (half, x)))
        else:
            first, second = (x, poly) if is_tall else (poly, x)
            _product(spare, first, second, x, beta=a * factor, alpha=factor)
        x, spare = spare, x
    return x


def _product(
    out: Tensor, left: Tensor, right: Tensor, add: Tensor | None = None, beta: float = 0, alpha: float = 1
) -> None:
    """`out = beta * add + alpha * left @ right`, for matrices or stacks of them."""
    if out.ndim == 3 and len(out) == 1:  # A CPU multiplies one matrix faster than a stack of one.
        out, left, right, add = out[0], left[0], right[0], None if add is None else add[0]
    if add is None:
        (torch.mm if out.ndim == 2 else torch.bmm)(left, right, out=out)
    else:
        (torch.addmm if out.ndim == 2 else torch.baddbmm)(add, left, right, beta=beta, alpha=alpha, out=out)


def _symmetric_product(
    out: Tensor, left: Tensor, right: Tensor, add: Tensor | None = None, beta: float = 0, alpha: float = 1
) -> None:
    """`_product` for stacks whose results are symmetric, as polynomials in one Gram matrix are.

    A CPU works out large ones in bands up to the diagonal and mirrors them, which saves up to 3/8 of the work.
    """
    side = out.shape[1]
    bands = min(_MOST_BANDS, side // _LEAST_BAND)
    if bands < 2 or not out.is_cpu:
        _product(out, left, right, add, beta, alpha)
        return
    height = 32 * math.ceil(side / bands / 32)
    for at, result in enumerate(out):
        for start in range(0, side, height):
            rows, columns = slice(start, start + height), slice(start + height)
            added = None if add is None else add[at, rows, columns]
            _product(result[rows, columns], left[at, rows], right[at, :, columns], added, beta, alpha)
            result[:start, rows] = result[rows, :start].T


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
