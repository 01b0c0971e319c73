"""Step eight-bit state of weights that are not contiguous, such as channels-last ones, on contiguous copies.

Blocks of codes follow the order of a weight's indices, while the kernels walk through memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from optfactory._torch_private import copy_each
from optfactory.optim._batch import NOT_CONTIGUOUS, Job, coefficient_rows
from optfactory.optim._slices import slice_size


def in_turns(jobs: list[Job], writes: bool) -> Iterator[list[Job]]:
    """Jobs that are ready for a kernel. With `writes`, each turn's copies go back once the caller has stepped them."""
    if ready := [job for job in jobs if job[0].irregularity != NOT_CONTIGUOUS]:
        yield ready
    for turn in _turns([job for job in jobs if job[0].irregularity == NOT_CONTIGUOUS]):
        copied = [
            (
                replace(batch, columns=[list(column) for column in batch.columns], irregularity=None),
                coefficients,
            )
            for batch, coefficients in turn
        ]
        alike = defaultdict(list)
        for batch, _ in copied:
            for at, column in enumerate(batch.columns):
                if not (tensor := column[0]).is_contiguous():
                    alike[at, tensor.shape, tensor.stride(), tensor.dtype, tensor.device].append(column)
        written = []
        for (at, *_), columns in alike.items():
            originals = [column[0] for column in columns]
            stack = _stack_like(originals)
            copy_each(stack.unbind(), originals)
            stack = stack.contiguous()
            for column, copy in zip(columns, stack, strict=True):
                column[0] = copy
            written += [(originals, stack)] if writes and at else []
        yield copied
        for originals, stack in written:
            copy_each(originals, _stack_like(originals).copy_(stack).unbind())


def _stack_like(tensors: Sequence[Tensor]) -> Tensor:
    """An empty stack whose members have the strides of `tensors`. Only then does a GPU copy many in one launch."""
    first = tensors[0]
    strides = torch.empty_like(first, device="meta").stride()
    return first.new_empty_strided((len(tensors), *first.shape), (first.numel(), *strides))


def _turns(jobs: list[Job]) -> Iterator[list[Job]]:
    """A turn is about as large as a slice. Two weights at one address take different turns."""
    turn: dict[int, Job] = {}
    elements = 0
    for job in _of_one_parameter(jobs):
        weight = job[0].columns[1][0]
        if turn and (elements + weight.numel() > slice_size(weight.device) or weight.data_ptr() in turn):
            yield list(turn.values())
            turn, elements = {}, 0
        turn[weight.data_ptr()] = job
        elements += weight.numel()
    if turn:
        yield list(turn.values())


def _of_one_parameter(jobs: list[Job]) -> Iterator[Job]:
    """A large parameter gives several jobs, each of some of its rows."""
    for batch, coefficients in jobs:
        rows = coefficient_rows(batch, coefficients).tolist()
        for at, single in batch.split(range(len(batch.params))):
            weight = single.columns[1][0]
            height = max(len(weight) * slice_size(weight.device) // weight.numel(), 1)
            for start in range(0, len(weight), height):
                yield single.rows(start, start + height), tuple(rows[at])
