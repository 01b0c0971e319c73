"""`freeze_norm_stats`."""

import copy
import pickle

import pytest
import torch
from torch import nn

from optfactory import ConfigWarning, all_stages_trainable, build_optimizer
from tests.ranks import run_on_ranks
from tests.saving import through_file

STAGES = [{"steps": 2, "train_only": {"modules": "head"}}, {"steps": 2}, {"frozen_modules": "body"}]
CONFIG = {"name": "sgd", "freeze_norm_stats": True, "stages": STAGES}
MOVES = [False, False, True, True, False]
NORMS = {
    "batch": lambda: nn.BatchNorm1d(4),
    "sync": lambda: nn.SyncBatchNorm(4),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "no parameters": lambda: nn.BatchNorm1d(4, affine=False),
}


def new_model(kind="batch"):
    model = nn.Sequential()
    model.body, model.head = nn.Sequential(nn.Conv1d(3, 4, 1), NORMS[kind]()), nn.Linear(5, 1)
    return model


def statistics_move(model, optimizer, steps, forward=None):
    found, norm = [], model.body[1]
    for _ in range(steps):
        before = norm.running_mean.clone()
        model.train()
        (forward or model)(torch.randn(2, 3, 5)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(not torch.equal(before, norm.running_mean))
        assert norm.training
    return found


@pytest.mark.parametrize("kind", NORMS)
def test_statistics_follow_the_stages(kind):
    model = new_model(kind)
    assert statistics_move(model, build_optimizer(model, CONFIG), 5) == MOVES


def test_a_frozen_norm_uses_its_statistics_and_false_lets_them_move_again():
    model, data = new_model(), torch.randn(2, 3, 5)
    build_optimizer(model, CONFIG)
    assert torch.equal(model.train()(data), model.eval()(data))
    optimizer = build_optimizer(model, {"name": "sgd", "frozen_modules": "body", "freeze_norm_stats": False})
    assert statistics_move(model, optimizer, 1) == [True]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_statistics_follow_the_stages_in_a_copy_and_after_a_resume(duplicate):
    model, fresh = new_model(), new_model()
    optimizer, resumed = build_optimizer(model, CONFIG), build_optimizer(fresh, CONFIG)
    assert statistics_move(*duplicate((model, optimizer)), 5) == MOVES
    assert b"optfactory._" not in pickle.dumps(model)
    statistics_move(model, optimizer, 3)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert statistics_move(fresh, resumed, 2) == MOVES[3:]


@pytest.mark.parametrize("kind", ["batch", "no parameters"])
def test_statistics_follow_the_stages_while_all_stages_are_trainable(kind):
    model = new_model(kind)
    optimizer = build_optimizer(model, CONFIG)
    with all_stages_trainable(optimizer):
        assert statistics_move(model, optimizer, 5) == MOVES


def test_norms_that_are_replaced_after_the_build_are_held_from_the_first_step_on():
    model = new_model()
    optimizer = build_optimizer(model, CONFIG)
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    with pytest.warns(ConfigWarning, match=r"body\.1 were replaced"):
        assert statistics_move(model, optimizer, 5)[1:] == MOVES[1:]


def test_weight_averaging_may_measure_the_statistics_anew():
    model, data = new_model(), torch.randn(2, 3, 5)
    optimizer = build_optimizer(model, CONFIG)
    torch.optim.swa_utils.update_bn([data], model)
    torch.testing.assert_close(model.body[1].running_mean, model.body[0](data).mean((0, 2)))
    assert statistics_move(model, optimizer, 1) == [False]


def test_statistics_follow_the_stages_under_torch_compile():
    model = new_model()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert statistics_move(model, build_optimizer(compiled, CONFIG), 5, compiled) == MOVES


def under_ddp():
    torch.manual_seed(0)
    model = new_model()
    optimizer = build_optimizer(model, CONFIG)
    with all_stages_trainable(optimizer):
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    return statistics_move(model, optimizer, 5, wrapped)


def test_statistics_follow_the_stages_under_ddp():
    assert run_on_ranks(under_ddp) == [MOVES] * 2
