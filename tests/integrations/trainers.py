"""What the trainers' tests share: the plain loop that each must equal."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import SequentialSampler

from examples.staged_task import BATCH, CONFIG, STEPS, loss_of, new_model, rows
from optfactory import build_optimizer, step_stats
from tests.runs import whole_weights

# Without a length, which each trainer must supply. Every step is clipped.
RECIPE = {
    "name": "decoupled_adamw",
    "lr": 3e-3,
    "eps": 1e-3,
    "weight_decay": 1e-4,
    "schedule": {"name": "cosine", "warmup": "25%", "floor": 0.1},
    "clip_grad_norm": 0.05,
    "param_groups": [
        {"name": "table", "role": "embedding", "schedule": {"name": "linear", "warmup": "0.5ep"}}
    ],
}
WHOLE_RECIPE = RECIPE | {
    "on_nonfinite": "skip",
    "monitor_every": "25%",
    "stages": [
        {"name": "probe", "steps": "0.25ep", "train_only": {"role": "head"}, "lr_scale": 2},
        {"name": "tune", "unfreeze_every": "17%", "warmup_steps": 2},
    ],
}


# Curves, and lengths in samples, which each trainer must supply.
IN_SAMPLES = {
    "name": "adamw",
    "lr": 3e-3,
    "eps": 1e-3,
    "weight_decay": {"from": 0.1, "to": 0.5},
    "schedule": [{"from": 0.1, "to": 1, "steps": f"{3 * BATCH}sp"}, {"name": "sqrt", "to": 0.1}],
    "skip_spikes": 100,
    "clip_grad_norm": 0.05,
}


def plain_recipe(cfg=WHOLE_RECIPE, model=None):
    """The weights, and `step_stats` after each step."""
    model, stats = model or new_model(), []
    optimizer = build_optimizer(model, cfg, total_steps=STEPS, steps_per_epoch=STEPS, samples_per_step=BATCH)
    for tokens in rows().split(BATCH):
        loss_of(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        stats.append(step_stats(optimizer))
    return weights_of(model), stats


def assert_logged(found, stats):
    """`found` has the metrics of each step, counted from 1, in which any norm of a group was logged."""
    assert sorted(found) == [3, 6, 9, 12]
    for step, metrics in found.items():
        expected = {key: value for key, value in stats[step - 1].items() if key != "step"}
        assert {key: float(metrics[key]) for key in expected} == pytest.approx(expected, rel=1e-2)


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


def in_order(trainer, *args):
    """For transformers' `_get_train_sampler`. Version 4 has no argument that turns shuffling off."""
    return SequentialSampler(trainer.train_dataset)


IN_BACKWARD = {
    key: value for key, value in WHOLE_RECIPE.items() if key not in ("clip_grad_norm", "on_nonfinite")
}
IN_BACKWARD["step_in_backward"] = True
