"""The back end of plain torch operations. It takes any tensor, and the others are checked against it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from optfactory._torch_private import each_norm
from optfactory.optim._arithmetic import Values, random_bits, upper_half
from optfactory.optim._batch import Batch, Job, KernelKey, coefficient_rows
from optfactory.optim._blocks import block_noise, decoded, encode_into
from optfactory.optim._codes import BLOCK
from optfactory.optim._devices import sent_to
from optfactory.optim._kernels.packs import Operands, Pack
from optfactory.optim._kernels.table import overlapping
from optfactory.optim._slices import WHOLE, slice_size, slices

_MOST_BLOCKS_TO_JOIN_ON_A_CPU = 128
"""With a larger tensor, the copies would cost more than the calls that they save."""


class Reference:
    """Takes small tensors many at a time, and large ones slice by slice, which bounds its temporary memory."""

    def update(self, jobs: list[Job]) -> None:
        batch, params = jobs[0][0], _parameters(jobs)
        seeds = np.concatenate([each.seeds() for each, _ in jobs]).tolist() if batch.key.draws_bits else None
        for members in _turns(jobs, params):
            if len(members) == 1:
                for part in _parts(batch.key, params[members[0]], seeds[members[0]] if seeds else None):
                    _update(batch, part)
            else:
                pack = Pack([params[at] for at in members])
                joined = pack.joined([seeds[at] for at in members] if seeds else None)
                _update(batch, joined)
                pack.write_back(joined)
                del joined  # Before the next turn makes its own.

    def squared_norms(self, jobs: list[Job]) -> list[float]:
        batch, params = jobs[0][0], _parameters(jobs)
        norms: dict[int, Tensor] = {}
        for members in _turns(jobs, params):
            if len(members) == 1:
                parts = _parts(batch.key, params[members[0]], None)
                norms[members[0]] = (
                    torch.stack([_measure(batch, p).square().sum() for p in parts]).sum().sqrt()
                )
            else:
                pack = Pack([params[at] for at in members])
                measured = pack.split(_measure(batch, pack.joined(None)))
                norms.update(zip(members, each_norm(measured), strict=True))
        return [norm**2 for norm in torch.stack([norms[at] for at in range(len(params))]).tolist()]


def _parameters(jobs: list[Job]) -> list[Operands]:
    return [
        Operands(
            [column[at] for column in batch.columns], [column[at] for column in batch.scales], tuple(own)
        )
        for batch, coefficients in jobs
        for at, own in enumerate(coefficient_rows(batch, coefficients).tolist())
    ]


def _slice_size(key: KernelKey) -> int:
    """Arithmetic in float32 alone has half the temporaries, and that in wider types up to three times as many."""
    size = slice_size(key.device)
    if key.device.type == "cpu":
        return size
    if any(dtype.itemsize > 4 or dtype.is_complex for dtype in key.dtypes):
        return size // 4
    return 2 * size if set(key.dtypes) == {torch.float32} else size


def _turns(jobs: list[Job], params: Sequence[Operands]) -> Iterator[list[int]]:
    """The indices of the parameters that are stepped together. A pack needs room for its copies too."""
    key, can_join = jobs[0][0].key, _can_join(jobs)
    room = min(_slice_size(key), slice_size(key.device)) // BLOCK
    largest = min(room, _MOST_BLOCKS_TO_JOIN_ON_A_CPU) if key.device.type == "cpu" else room
    members: list[int] = []
    used = 0
    for at, param in enumerate(params):
        if not (can_join[at] and 0 < (blocks := param.blocks) <= largest):
            yield [at]
            continue
        if used + blocks > room:
            yield members
            members, used = [], 0
        members.append(at)
        used += blocks
    if members:
        yield members


def _can_join(jobs: list[Job]) -> list[bool]:
    """Weights that share memory cannot: each must see the other's update."""
    key = jobs[0][0].key
    is_real = not any(dtype.is_complex for dtype in key.dtypes)
    answers = np.array([is_real and not batch.irregularity for batch, _ in jobs for _ in batch.params])
    if answers.any():
        memory = np.concatenate([batch.locate() for batch, _ in jobs if not batch.irregularity], axis=1)
        answers[answers.nonzero()[0][overlapping(memory, key.dtypes[1].itemsize)]] = False
    return list(answers)


def _parts(key: KernelKey, param: Operands, seed: int | None) -> Iterator[Operands]:
    """The counters are `seed`, `seed + 1` and so on, in the order in which a kernel meets the elements."""
    weight = param.tensors[1]
    shape = weight.shape
    like = torch.empty(shape, device="meta") if param.scales else torch.empty_like(weight, device="meta")
    strides = like.stride()
    # A wrapper subclass may not support slicing.
    can_slice = all(type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ for tensor in param.tensors)
    order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
    for part in slices(shape, order, _slice_size(key)) if can_slice else [WHOLE]:
        pieces, counters = list(map(part.of, param.tensors)), None
        if seed is not None:
            first = seed + part.offset(strides)
            counters = torch.arange(first, first + pieces[1].numel(), device=weight.device).to(torch.int32)
            counters = counters.as_strided(pieces[1].shape, strides)
        scales = [part.of_scales(tensor, shape) for tensor in param.scales]
        yield Operands(pieces, scales, param.coefficients, counters)


def _update(batch: Batch, part: Operands) -> None:
    values = _loaded(batch, part)
    noise = _noise(part, values[1])
    results = batch.key.formula.update(values, part.coefficients)
    del values
    for moment, (target, value) in enumerate(zip(part.tensors[1:], results, strict=True), -1):
        if part.scales and moment >= 0:
            encode_into(batch.key.formula.moments[moment], target, part.scales[moment], value, noise)
        elif noise is not None and batch.key.stochastic and target.dtype == torch.bfloat16:
            target.copy_(upper_half(value, noise).to(torch.int16).view(torch.bfloat16))
        else:
            target.copy_(torch.view_as_complex(value.contiguous()) if target.is_complex() else value)


def _noise(part: Operands, weight: Tensor) -> Tensor | None:
    if part.counters is None:
        return None
    if part.scales:
        return block_noise(part.counters, weight.float(), part.scales[0])
    return random_bits(part.counters, weight.float())


def _measure(batch: Batch, part: Operands) -> Tensor:
    assert batch.key.formula.measure
    return batch.key.formula.measure(_loaded(batch, part), part.coefficients)


def _loaded(batch: Batch, part: Operands) -> Values:
    grad, weight, *moments = part.tensors
    if part.scales:
        moments = list(map(decoded, batch.key.formula.moments, moments, part.scales))
    grad, *others = widen([grad, weight, *moments])
    factor = batch.grad_factor
    return (grad if factor is None else grad * sent_to(factor.to(grad.dtype), grad.device), *others)


def widen(tensors: Sequence[Tensor]) -> Values:
    """A gradient, its weight and its moments in the precision of the arithmetic: float32 or more."""
    reals = [_as_real(tensor) for tensor in tensors]
    dtype = torch.promote_types(reals[1].dtype, torch.float32)
    return tuple(tensor.to(dtype) for tensor in reals)


def _as_real(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
