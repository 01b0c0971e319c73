"""The table of addresses through which one kernel call reaches any number of tensors."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from optfactory.optim._batch import Job, Memory, coefficient_rows
from optfactory.optim._blocks import row_length
from optfactory.optim._codes import BLOCK

CHUNK = 1 << 16
"""Tensors are cut into chunks of this many elements, which are divided among CPU threads or Triton programs."""

FIRST_CHUNK, SEED, ROW_LENGTH, SPAN, SIZE, ADDRESSES = range(6)
"""The table's fields. The addresses take one field for each column of a batch, and then for each of its scales.

Chunks are cut from `SPAN` elements. That is `SIZE`, but with eight-bit state each row is padded to whole blocks.
"""


class Table(NamedTuple):
    fields: NDArray[np.int64]
    """Indexed by field, then by parameter."""
    coefficients: NDArray[np.float32]
    """Indexed by parameter, then by coefficient."""
    chunks: int
    grad_factor: Tensor | None = None
    """Still to be multiplied into the coefficients, on the kernel's device."""

    @classmethod
    def of(cls, jobs: list[Job]) -> Table:
        batches = [batch for batch, _ in jobs]
        memory = [batch.locate() for batch in batches]
        fields = np.zeros((SIZE + len(memory[0]), sum(len(batch.params) for batch in batches)), np.int64)
        np.concatenate(memory, axis=1, out=fields[SIZE:])
        fields[SPAN] = fields[SIZE]
        if batches[0].key.is_coded:
            lengths = fields[ROW_LENGTH]
            lengths[:] = [row_length(weight.shape) for batch in batches for weight in batch.columns[1]]
            fields[SPAN] += fields[SIZE] // lengths * (-lengths % BLOCK)
        if batches[0].key.draws_bits:
            fields[SEED] = np.concatenate([batch.seeds() for batch in batches])
        rows = np.concatenate([coefficient_rows(*job) for job in jobs], dtype=np.float32)
        return cls._numbered(fields, rows, batches[0].grad_factor)

    @classmethod
    def _numbered(
        cls, fields: NDArray[np.int64], coefficients: NDArray[np.float32], grad_factor: Tensor | None
    ) -> Table:
        fields[FIRST_CHUNK], chunks = _first_chunks(fields[SPAN].tobytes())
        return cls(fields, coefficients, chunks, grad_factor)

    def without_races(self, itemsize: int) -> list[Table]:
        """Split the table into parts to run in sequence, so that weights that share memory are not updated at once."""
        sharing = overlapping(self.fields[SIZE:], itemsize)
        if not sharing:
            return [self]
        others = sorted(set(range(len(self.coefficients))) - set(sharing))
        parts = filter(None, [others, *([row] for row in sharing)])
        return [
            self._numbered(self.fields.take(rows, axis=1), self.coefficients[rows], self.grad_factor)
            for rows in parts
        ]

    def add_up(self, of_chunks: NDArray[np.float32]) -> list[float]:
        """Turn a sum for each chunk into a sum for each parameter."""
        rows = len(self.coefficients)
        owners = np.repeat(np.arange(rows), np.diff(self.fields[FIRST_CHUNK], append=self.chunks))
        sums: list[float] = np.bincount(owners, of_chunks, rows).tolist()
        return sums


def overlapping(memory: Memory, itemsize: int) -> list[int]:
    """The parameters whose weights share memory with another's, in order."""
    return _sharing(memory[2].tobytes(), memory[0].tobytes(), itemsize)


# Sizes and addresses seldom change between steps, so these two are cached, and take bytes to be hashable.


@functools.lru_cache(maxsize=64)
def _first_chunks(sizes: bytes) -> tuple[NDArray[np.int64], int]:
    """Each parameter's first chunk, and the number of chunks."""
    counts = (np.frombuffer(sizes, np.int64) + CHUNK - 1) // CHUNK
    return counts.cumsum() - counts, int(counts.sum())


@functools.lru_cache(maxsize=64)
def _sharing(addresses: bytes, sizes: bytes, itemsize: int) -> list[int]:
    order = np.frombuffer(addresses, np.int64).argsort()
    starts = np.frombuffer(addresses, np.int64)[order]
    ends = starts + np.frombuffer(sizes, np.int64)[order] * itemsize
    reaches_on = np.maximum.accumulate(ends)[:-1] > starts[1:]
    return sorted({*order[:-1][reaches_on].tolist(), *order[1:][reaches_on].tolist()})
