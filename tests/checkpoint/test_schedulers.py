"""A scheduler's state from an optimizer that had an empty group, as llm-foundry's may."""

import gc

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from optfactory import ConfigError, build_optimizer
from tests.models import fill_gradients


def resumed(change_scheduler=lambda saved: None):
    model = torch.nn.Linear(2, 2)
    groups = [{"params": []}, {"params": [model.bias], "lr": 0.01}, {"params": [model.weight], "lr": 0.2}]
    theirs = torch.optim.SGD(groups, lr=1.0)
    saved = LambdaLR(theirs, lambda step: 0.5).state_dict()
    change_scheduler(saved)
    rules = [{"param_str_match": "bias", "lr": 0.01}, {"param_str_match": ".*", "lr": 0.2}]
    optimizer = build_optimizer(model, {"name": "sgd", "lr": 1.0, "param_groups": rules})
    scheduler = LambdaLR(optimizer, lambda step: 0.5)
    optimizer.load_state_dict(theirs.state_dict())
    scheduler.load_state_dict(saved)
    fill_gradients(model, 0)
    return optimizer, scheduler


def test_each_group_keeps_its_rate():
    optimizer, scheduler = resumed()
    optimizer.step()
    scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.005, 0.1]


def test_the_scheduler_is_found_among_the_objects_of_all_imported_libraries():
    gc.unfreeze()  # Undoes `small_heap`.
    test_each_group_keeps_its_rate()


def test_rates_that_fit_no_group_are_refused_before_a_weight_moves():
    optimizer, _ = resumed(lambda saved: saved.update(base_lrs=[1.0, 2.0, 3.0]))
    weight = optimizer.param_groups[1]["params"][0]
    before = weight.clone()
    with pytest.raises(ConfigError, match=r"base rates \[1\.0, 2\.0, 3\.0\], which do not fit"):
        optimizer.step()
    assert torch.equal(weight, before)
