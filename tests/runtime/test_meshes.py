"""A model of which only a part is sharded, as under expert parallelism."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import ExponentialLR

from examples.staged_task import CONFIG, new_model
from optfactory import build_optimizer, load_config
from tests.integrations.trainers import assert_close, plain_loop, train_with
from tests.ranks import run_on_ranks

ADAMW = load_config(CONFIG) | {"name": "adamw"}


def decay(optimizer):
    return ExponentialLR(optimizer, 0.9)


def partly_sharded():
    found = []
    for way in ("foreach", "fused"):
        model = new_model().double()  # In float32, torch 2.7 on gloo sums the gradients and does not average.
        fully_shard(model.layers[0], mesh=init_device_mesh("cpu", (2,)))
        optimizer = build_optimizer(model, ADAMW | {way: True})
        found.append(train_with(model, optimizer, decay(optimizer)))
        assert [group["name"] for group in optimizer.param_groups] == ["default", "no_decay", "embeddings"]
    return found


def test_foreach_and_fused_take_sharded_and_plain_parameters_in_one_group():
    found, other_rank = run_on_ranks(partly_sharded)
    torch.testing.assert_close(found, other_rank, rtol=0, atol=0)
    assert_close(found, [plain_loop(decay, new_model().double(), ADAMW)] * 2)
