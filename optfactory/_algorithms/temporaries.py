"""How much memory a class's step needs beyond its state, as a trial on small tensors shows."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch

from optfactory._algorithms.trial import Trial
from optfactory._torch_private import AllocationWatch

_SHAPE = (64, 64)


class Temporaries(NamedTuple):
    """Bytes for each element. A loop over tensors needs room for two at most, and a foreach step for all."""

    of_largest: float = 0
    of_second_largest: float = 0
    of_all: float = 0

    @classmethod
    def in_trial(cls, trial: Trial, dtype: torch.dtype) -> Temporaries:
        one, two, four = (_peak(trial, dtype, count) for count in (1, 2, 4))
        of_all = (four - two) / 2
        return cls(one - of_all, two - one - of_all, of_all)

    def nbytes(self, sizes: Sequence[int]) -> int:
        """For a group whose tensors have so many elements."""
        largest, second, *_ = *sorted(sizes, reverse=True), 0, 0
        return max(
            int(self.of_largest * largest + self.of_second_largest * second + self.of_all * sum(sizes)), 0
        )


def _peak(trial: Trial, dtype: torch.dtype, count: int) -> float:
    """Of the second step, which has no state to make, in bytes for each element of one weight."""
    weights = [torch.ones(_SHAPE, dtype=dtype, device="cpu") for _ in range(count)]
    grads, watch = [torch.ones_like(weight) for weight in weights], AllocationWatch()
    trial.run([weights], [grads, grads], around_step=lambda step: watch if step else nullcontext())
    return round(watch.peak / weights[0].numel(), 1)
