"""FSDP1 in a plain loop. On a CPU it runs if it is told to."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from examples.staged_task import BATCH, STEPS, loss_of, new_model, rows
from optfactory import ConfigError, build_optimizer, step_stats
from tests.integrations.trainers import RECIPE, assert_close, plain_recipe
from tests.ranks import run_on_ranks

MONITORED = RECIPE | {"monitor_every": STEPS, "on_nonfinite": "skip"}


def trained(strategy):
    model = new_model()
    policy = ModuleWrapPolicy({type(model.layers[0])})
    model = FullyShardedDataParallel(
        model, None, strategy, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
    )
    optimizer = build_optimizer(model, MONITORED, total_steps=STEPS, steps_per_epoch=STEPS)
    for tokens in rows().split(BATCH):
        loss_of(model, tokens[dist.get_rank() :: 2]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with FullyShardedDataParallel.summon_full_params(model):
        return [param.detach().clone() for param in model.parameters()], step_stats(optimizer)


def on_ranks():
    with pytest.raises(ConfigError, match="clip_grad_norm: FSDP1's NO_SHARD does not spread"):
        trained(ShardingStrategy.NO_SHARD)
    return trained(ShardingStrategy.FULL_SHARD)


def test_norms_are_right_over_full_shards_and_refused_over_copies():
    expected, stats = plain_recipe(MONITORED)
    for weights, last in run_on_ranks(on_ranks):
        assert_close(weights, expected)
        assert last == pytest.approx(stats[-1], rel=1e-3)
