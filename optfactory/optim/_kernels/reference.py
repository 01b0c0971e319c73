"""The back end of plain torch operations. It takes any tensor, and the others are checked against it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optfactory.optim._arithmetic import Coefficients, Values, random_bits, upper_half
from optfactory.optim._batch import Batch, Job, coefficient_rows
from optfactory.optim._blocks import decoded, encode_into
from optfactory.optim._slices import WHOLE, slices


class _Part(NamedTuple):
    """A slice of one parameter."""

    tensors: list[Tensor]
    """Of its gradient, its weight and each moment."""
    scales: list[Tensor]
    counters: Tensor | None


class Reference:
    """Applies a formula to one slice of a tensor after another, which bounds its temporary memory."""

    def update(self, jobs: list[Job]) -> None:
        for batch, parts, coefficients in _parameters(jobs, draws=True):
            for part in parts:
                _update(batch, part, coefficients)

    def squared_norms(self, jobs: list[Job]) -> list[float]:
        sums = [
            torch.stack([measure(_loaded(batch, part), coefficients).square().sum() for part in parts]).sum()
            for batch, parts, coefficients in _parameters(jobs, draws=False)
            if (measure := batch.key.formula.measure)
        ]
        return torch.stack(sums).tolist()


def _parameters(jobs: list[Job], draws: bool) -> Iterator[tuple[Batch, Iterator[_Part], Coefficients]]:
    for batch, coefficients in jobs:
        seeds = batch.seeds().tolist() if draws and batch.key.draws_bits else None
        for row, its_own in enumerate(coefficient_rows(batch, coefficients).tolist()):
            tensors, scales = ([column[row] for column in part] for part in (batch.columns, batch.scales))
            yield batch, _parts(tensors, scales, seeds[row] if seeds else None), tuple(its_own)


def _parts(tensors: list[Tensor], scales: list[Tensor], seed: int | None) -> Iterator[_Part]:
    """The counters are `seed`, `seed + 1` and so on, in the order in which a kernel meets the elements."""
    weight = tensors[1]
    shape = weight.shape
    like = torch.empty(shape, device="meta") if scales else torch.empty_like(weight, device="meta")
    strides = like.stride()
    # A wrapper subclass may not support slicing.
    can_slice = all(type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ for tensor in tensors)
    order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
    parts = slices(shape, order) if can_slice else [WHOLE]
    for part in parts:
        pieces, counters = list(map(part.of, tensors)), None
        if seed is not None:
            first = seed + part.offset(strides)
            counters = torch.arange(first, first + pieces[1].numel(), device=weight.device).to(torch.int32)
            counters = counters.as_strided(pieces[1].shape, strides)
        yield _Part(pieces, [part.of_scales(tensor, shape) for tensor in scales], counters)


def _update(batch: Batch, part: _Part, coefficients: Coefficients) -> None:
    values = _loaded(batch, part)
    noise = None if part.counters is None else random_bits(part.counters, values[1].float())
    results = batch.key.formula.update(values, coefficients)
    for moment, (target, value) in enumerate(zip(part.tensors[1:], results, strict=True), -1):
        if part.scales and moment >= 0:
            encode_into(batch.key.formula.moments[moment], target, part.scales[moment], value, noise)
        elif noise is not None and batch.key.stochastic and target.dtype == torch.bfloat16:
            target.copy_(upper_half(value, noise).to(torch.int16).view(torch.bfloat16))
        else:
            target.copy_(torch.view_as_complex(value.contiguous()) if target.is_complex() else value)


def _loaded(batch: Batch, part: _Part) -> Values:
    grad, weight, *moments = part.tensors
    if part.scales:
        moments = list(map(decoded, batch.key.formula.moments, moments, part.scales))
    grad, *others = widen([grad, weight, *moments])
    factor = batch.grad_factor
    return (grad if factor is None else grad * factor.to(grad.device, grad.dtype), *others)


def widen(tensors: Sequence[Tensor]) -> Values:
    """A gradient, its weight and its moments in the precision of the arithmetic: float32 or more."""
    reals = [_as_real(tensor) for tensor in tensors]
    dtype = torch.promote_types(reals[1].dtype, torch.float32)
    return tuple(tensor.to(dtype) for tensor in reals)


def _as_real(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
