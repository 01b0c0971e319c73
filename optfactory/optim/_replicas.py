"""Find the ranks that hold the same copy of a plain tensor.

That a process group exists proves nothing: its ranks may be pipeline stages, or unrelated runs. A
`DistributedDataParallel` wrapper around the tensor does.
"""

from __future__ import annotations

import gc
import sys
import weakref

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from optfactory._heap import live_instances
from optfactory._torch_private import ddp_may_be_left_early, ddp_parameters


class DdpFinder:
    """Searches once, and again only for a new parameter or after a wrapper has gone."""

    def __init__(self) -> None:
        self._wrappers: dict[int, weakref.ref[DistributedDataParallel] | None] = {}

    def ranks_of(self, param: Tensor, optimizer: Optimizer) -> dist.ProcessGroup | None:
        found = self._wrappers.get(id(param))
        if id(param) not in self._wrappers or (found and found() is None):
            self._search(optimizer)
            found = self._wrappers[id(param)]
        wrapper = found() if found else None
        return None if wrapper is None or ddp_may_be_left_early(wrapper) else wrapper.process_group

    def _search(self, optimizer: Optimizer) -> None:
        gc.collect()  # A discarded wrapper must be gone on all ranks alike.
        zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
        self._wrappers = {id(param): None for group in optimizer.param_groups for param in group["params"]}
        if zero and any(getattr(thing, "optim", None) is optimizer for thing in live_instances(zero)):
            return  # ZeRO has already given each rank parameters of its own.
        for wrapper in live_instances(DistributedDataParallel):
            self._wrappers |= dict.fromkeys(map(id, ddp_parameters(wrapper)), weakref.ref(wrapper))
