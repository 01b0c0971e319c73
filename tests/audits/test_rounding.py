"""The warning of updates that bfloat16 rounds away."""

import warnings

import pytest
import torch
from torch import nn

from optfactory import ConfigWarning, build_optimizer

MUON = ["muon"] if hasattr(torch.optim, "Muon") else []


def run(cfg, dtype=torch.bfloat16, scheduler=lambda optimizer: None):
    """The share of weights that three steps have moved, and the warnings."""
    torch.manual_seed(0)
    model = nn.Linear(64, 64, bias=False, dtype=dtype)
    start, grad = nn.init.normal_(model.weight, std=0.05).clone(), torch.randn_like(model.weight)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = build_optimizer(model, cfg)
        scheduler(optimizer)
        for _ in range(3):
            model.weight.grad = grad.clone()
            optimizer.step()
    said = [str(warning.message) for warning in caught if warning.category is ConfigWarning]
    return (model.weight != start).float().mean(), said


@pytest.mark.parametrize("name", ["adamw", "adam", "adamax", "adagrad", "adafactor", "sgd", *MUON])
@pytest.mark.parametrize("lr", [2e-5, 1e-2])
def test_it_warns_just_where_most_weights_stand_still(name, lr):
    moved, said = run({"name": name, "lr": lr})
    assert (moved < 0.5) == (lr == 2e-5) == bool(said)
    assert all("rounding: stochastic" in text for text in said)


def test_other_dtypes_and_our_classes_draw_nothing():
    assert run({"name": "adamw", "lr": 2e-5}, torch.float32)[1] == []
    for rounding in ("stochastic", "nearest"):
        assert run({"name": "adamw", "lr": 2e-5, "rounding": rounding})[1] == []


def test_a_warm_up_is_judged_by_its_peak():
    def warm_up(optimizer):
        torch.optim.lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=1000)

    for lr in (1e-2, 2e-5):
        own = {"name": "adamw", "lr": lr, "schedule": {"name": "constant", "warmup": 1000}}
        assert len(run(own)[1]) == len(run({"name": "adamw", "lr": lr}, scheduler=warm_up)[1]) == (lr == 2e-5)


def test_weights_that_a_scale_holds_still_draw_nothing():
    assert run({"name": "adamw", "param_groups": [{"ndim": 2, "lr_scale": 1e-12}]})[1] == []


def test_master_weights_in_the_groups_draw_nothing():
    model = nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
    optimizer = build_optimizer(model, {"name": "adamw", "lr": 2e-5})
    master = optimizer.param_groups[0]["params"][0] = model.weight.detach().float().requires_grad_()
    master.grad = torch.ones_like(master)
    optimizer.step()
    assert (master != model.weight).all()
