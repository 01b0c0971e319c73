"""Run by `test_extending.py`, on a copy of the package that has the examples of `docs/architecture.md`."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from optfactory import ConfigError, build_optimizer, plan_optimizer, step_stats

CONTROLLED = {"name": "sgd", "lr": 1, "momentum": 0.5, "skip_above_mean": 3}


def new_model():
    torch.manual_seed(0)
    return nn.Linear(32, 4, bias=False)


def train(optimizer, sizes):
    (weight,) = optimizer.param_groups[0]["params"]
    for size in sizes:
        weight.grad = size * torch.linspace(-1, 2, weight.numel()).view_as(weight)
        optimizer.step()
        optimizer.zero_grad()
    return weight.detach().clone()


def test_a_control_is_planned_and_acts():
    plan = plan_optimizer(new_model(), CONTROLLED)
    assert plan.recipe == {"skip_above_mean": 3}
    assert "skip_above_mean: 3" in str(plan)
    optimizer = build_optimizer(new_model(), CONTROLLED)
    assert torch.equal(train(optimizer, [1, 1]), train(optimizer, [10]))
    assert step_stats(optimizer) == {"skipped_steps": 1}
    with pytest.raises(ConfigError, match="optfactory fills it in"):
        plan_optimizer(
            new_model(), CONTROLLED | {"param_groups": [{"ndim": 2, "extra": {"skip_above_mean_state": 1}}]}
        )


def test_a_controls_state_survives_every_kind_of_save(tmp_path):
    model = new_model()
    optimizer = build_optimizer(model, CONTROLLED)
    train(optimizer, [1, 1])
    resumed = [pickle.loads(pickle.dumps(optimizer)), build_optimizer(copy.deepcopy(model), CONTROLLED)]
    resumed[-1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for is_flat in (False, True):
        options, twin = StateDictOptions(flatten_optimizer_state_dict=is_flat), copy.deepcopy(model)
        dcp.save(
            get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path / str(is_flat)
        )
        resumed.append(build_optimizer(twin, CONTROLLED))
        dcp.load(
            state := get_optimizer_state_dict(twin, resumed[-1], options=options),
            checkpoint_id=tmp_path / str(is_flat),
        )
        set_optimizer_state_dict(twin, resumed[-1], state, options=options)
    expected = train(optimizer, [10, 1])
    for other in resumed:
        assert torch.equal(train(other, [10, 1]), expected)
        assert step_stats(other) == {"skipped_steps": 1}


def test_a_controls_damaged_state_is_refused():
    optimizer = build_optimizer(new_model(), CONTROLLED)
    for text in ('{"norms": 1}', "{}", "{"):
        saved = optimizer.state_dict()
        saved["param_groups"][0]["skip_above_mean_state"] = text
        with pytest.raises(ConfigError, match="skip_above_mean_state is damaged"):
            optimizer.load_state_dict(saved)


def test_a_formula_with_a_new_moment_takes_eight_bit_state_and_resumes():
    config = {"name": "optfactory.optim._sign.Signum", "lr": 0.1, "backend": "fused", "state_dtype": "int8"}
    model = new_model()
    start, optimizer = model.weight.detach().clone(), build_optimizer(model, config)
    torch.testing.assert_close((train(optimizer, [1, 1]) - start).abs(), torch.full_like(start, 0.2))
    assert optimizer.state[model.weight].keys() == {"velocity_codes", "velocity_scales", "step"}
    resumed = build_optimizer(copy.deepcopy(model), config)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert torch.equal(train(resumed, [-1, -1]), train(optimizer, [-1, -1]))


def test_a_subclass_of_the_base_is_clipped_keeps_frozen_rows_and_resumes():
    config = {
        "name": "optfactory.optim._averaged.AveragedSGD",
        "lr": 1,
        "clip_grad_norm": 0.5,
        "disable_grad": {"rows": 0},
    }
    model = new_model()
    start, optimizer = model.weight.detach().clone(), build_optimizer(model, config)
    move = train(optimizer, [100]) - start
    assert move.norm().item() == pytest.approx(0.5)
    assert not move[0].any()
    resumed = build_optimizer(copy.deepcopy(model), config)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert torch.equal(train(resumed, [-1]), train(optimizer, [-1]))


def test_an_adapter_gives_the_length_takes_over_clipping_and_refuses_stages():
    from optfactory.integrations.toy import configure_optimizer

    trainer = SimpleNamespace(model=new_model(), max_steps=4)
    with pytest.raises(ConfigError, match="stages: this trainer settles once"):
        configure_optimizer(trainer, {"name": "sgd", "stages": [{"steps": 1}, {}]})
    configure_optimizer(trainer, {"name": "sgd", "lr": 1, "schedule": "linear", "clip_grad_norm": 0.5})
    assert (train(trainer.optimizer, [1]) - new_model().weight).norm() > trainer.max_norm == 0.5
    assert trainer.optimizer.param_groups[0]["lr"] == 0.75
