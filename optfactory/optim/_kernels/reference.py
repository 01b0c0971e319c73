"""The back end of plain torch operations. It takes any tensor, and the others are checked against it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from optfactory.optim._arithmetic import Values, random_bits, upper_half
from optfactory.optim._batch import Job


class Reference:
    """Applies a formula to one whole tensor after another."""

    def update(self, jobs: list[Job]) -> None:
        for batch, coefficients in jobs:
            seeds = batch.seeds().tolist() if batch.key.stochastic else None
            for row, tensors in enumerate(zip(*batch.columns, strict=True)):
                values = _loaded(tensors, batch.grad_factor)
                noise = random_bits(_counters(values[1], seeds[row]), values[1]) if seeds else None
                for target, value in zip(
                    tensors[1:], batch.key.formula.update(values, coefficients), strict=True
                ):
                    _store(target, value, noise)

    def squared_norms(self, jobs: list[Job]) -> list[float]:
        sums = [
            measure(_loaded(tensors, batch.grad_factor), coefficients).square().sum()
            for batch, coefficients in jobs
            if (measure := batch.key.formula.measure)
            for tensors in zip(*batch.columns, strict=True)
        ]
        return torch.stack(sums).tolist()


def widen(tensors: Sequence[Tensor]) -> Values:
    """A gradient, its weight and its moments in the precision of the arithmetic: float32 or more."""
    reals = [_as_real(tensor) for tensor in tensors]
    dtype = torch.promote_types(reals[1].dtype, torch.float32)
    return tuple(tensor.to(dtype) for tensor in reals)


def _loaded(tensors: Sequence[Tensor], grad_factor: Tensor | None) -> Values:
    grad, *others = widen(tensors)
    return (grad if grad_factor is None else grad * grad_factor.to(grad.device, grad.dtype), *others)


def _store(target: Tensor, value: Tensor, noise: Tensor | None) -> None:
    if noise is not None and target.dtype == torch.bfloat16:
        value = upper_half(value, noise).to(torch.int16).view(torch.bfloat16)
    _as_real(target).copy_(value)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _counters(weight: Tensor, seed: int) -> Tensor:
    """`seed`, `seed + 1` and so on, in the order in which a kernel meets the elements: that of memory."""
    counters = torch.arange(seed, seed + weight.numel(), device=weight.device).to(torch.int32)
    return counters.as_strided(weight.shape, torch.empty_like(weight, device="meta").stride())
