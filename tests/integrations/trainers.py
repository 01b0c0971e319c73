"""What the trainers' tests share: the plain loop that each must equal."""

import os
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from examples.staged_task import BATCH, CONFIG, loss_of, new_model, rows
from optfactory import build_optimizer
from tests.training.runs import whole_weights


def weights_of(model):
    return list(whole_weights(model).values())


def plain_loop(schedule, model=None, cfg=CONFIG):
    model = model or new_model()
    optimizer = build_optimizer(model, cfg)
    return train_with(model, optimizer, schedule(optimizer))


def train_with(model, optimizer, scheduler):
    for tokens in rows().split(BATCH):
        loss_of(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return weights_of(model)


def assert_close(found, expected):
    """Up to the order of float32 sums. One step moves a weight by some 1e-3."""
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


def as_launched():
    """Set the variables that a launcher would have, for trainers that read them."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, NODE_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Unused: the process group is ready.


@contextmanager
def accelerate_with_fsdp(plugin):
    """An `Accelerator` made in this block shards on CPU ranks. By itself Accelerate does so only on GPUs."""
    from accelerate import Accelerator, DistributedType, PartialState

    def init(self, *args, **kwargs):
        own_init(self, *args, **kwargs)
        self.state.fsdp_plugin = plugin
        for state in (PartialState(), self.state):
            state.distributed_type, state.device = DistributedType.FSDP, torch.device("cpu")

    own_init = Accelerator.__init__
    with mock.patch.object(Accelerator, "__init__", init):
        yield
