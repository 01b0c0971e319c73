"""What the ranks of a pipeline hold between them, so that a norm counts each parameter of the whole once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from optfactory._problems import some, warn
from optfactory._runtime.ranks import is_distributed

T = TypeVar("T")


@dataclass
class Pipeline:
    """The whole model, as the optimizer of one part knows it."""

    groups: Sequence[str]
    names: Mapping[str, str]
    """One name for each parameter that trains, by any of its names."""
    part: nn.Module | None = None
    """This rank's. Its device counts where it trains nothing."""
    _meeting: tuple[Mapping[str, int], torch.device] | None = None

    def meet(self, own_names: Iterable[str], device: torch.device) -> tuple[Mapping[str, int], torch.device]:
        """How often each parameter is held, and the device on which this rank adds to the norms.

        Data-parallel ranks hold copies, and so do parts that share a tied weight. The first call is a collective.
        `device` is that of what this rank trains.
        """
        if self._meeting is None:
            own = {name: self.names.get(name, name) for name in own_names}
            if device.type == "cpu" and self.part is not None:
                tensors = chain(self.part.parameters(), self.part.buffers())
                device = next((t.device for t in tensors if not t.is_cpu and not t.is_meta), device)
            of_ranks = _gathered((list(own.values()), device.type), device)
            counts = Counter(name for names, _ in of_ranks for name in names)
            lacking = [name for name in dict.fromkeys(self.names.values()) if name not in counts]
            if lacking and is_distributed():
                warn(
                    f"The norms for clipping and step_stats leave out {some(lacking)}, which no rank has in this "
                    "optimizer. On each rank, give all its parts to one build_optimizer, as a list."
                )
            # A process group may have a back end for each type of device, and all ranks must wait on the same.
            if device.type == "cpu":
                device = torch.device(next((kind for _, kind in of_ranks if kind != "cpu"), "cpu"))
            self._meeting = {name: counts[whole] for name, whole in own.items()}, device
        return self._meeting


def _gathered(own: T, device: torch.device) -> list[T]:
    """`all_gather_object` uses the current device, which the program need not have set."""
    if not is_distributed():
        return [own]
    of_ranks = [own] * dist.get_world_size()
    with getattr(torch.get_device_module(device), "device", nullcontext)(device):
        dist.all_gather_object(of_ranks, own)
    return of_ranks
