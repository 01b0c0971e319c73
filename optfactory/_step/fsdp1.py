"""Refuse the norms that cannot be had under FSDP1, whose shards do not say over which ranks they are spread."""

from __future__ import annotations

import torch.distributed as dist
from torch.optim import Optimizer

from optfactory._heap import live_instances
from optfactory._problems import Place
from optfactory._step.run import Run
from optfactory._torch_private import is_fsdp1_shard
from optfactory.optim._groups import entries

_WAYS_OUT = {
    "clip_grad_norm": "Leave it out and call the wrapper's own clip_grad_norm_, or use FSDP2.",
    "monitor_every": "Leave it out, or use FSDP2.",
}


def check_fsdp1(optimizer: Optimizer, run: Run) -> None:
    """Norms are summed over all ranks, which is right only where no two hold the same shard."""
    keys = [key for key in _WAYS_OUT if getattr(run.timeline.recipe, key)]
    shards = {param for _, param, _ in entries(optimizer) if keys and is_fsdp1_shard(param)}
    if not shards or dist.get_world_size() == 1:
        return
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy  # Slow to import.

    for wrapper in live_instances(FullyShardedDataParallel):
        if shards.isdisjoint(wrapper.parameters()):
            continue
        is_whole = wrapper.sharding_strategy is ShardingStrategy.NO_SHARD
        if is_whole or dist.get_world_size(wrapper.process_group) < dist.get_world_size():
            raise Place(keys[0]).error(
                f"FSDP1's {wrapper.sharding_strategy.name} does not spread each weight over all ranks, "
                "so the norm would be wrong.",
                _WAYS_OUT[keys[0]],
            )
