"""A group that the user adds under a name that is in use is a group of its own."""

import math

import pytest
import torch
from torch import nn

from optfactory import build_optimizer, step_stats
from tests.models import moved, weights


def with_added_group(first_gradient, **keys):
    model = nn.ModuleDict({"old": nn.Linear(4, 4, bias=False)})
    optimizer = build_optimizer(model, {"name": "sgd", "lr": 1, **keys})
    model["new"] = nn.Linear(4, 4, bias=False)
    optimizer.add_param_group(
        {"params": list(model.new.named_parameters("new")), "name": "default", "lr": 0.1}
    )
    model.old.weight.grad, model.new.weight.grad = torch.full((4, 4), first_gradient), torch.full((4, 4), 1.0)
    return model, optimizer


def test_both_are_clipped_and_measured():
    _, optimizer = with_added_group(100.0, clip_grad_norm=1, monitor_every=1)
    optimizer.step()
    stats = step_stats(optimizer)
    assert [stats[f"grad_norm/{name}"] for name in ("default", "default_1")] == [400, 4]
    assert stats["update_norm/default"] == pytest.approx(1, rel=1e-3)
    assert [stats[f"lr/{name}"] for name in ("default", "default_1")] == [1, 0.1]


def test_the_first_is_guarded_against_nan():
    model, optimizer = with_added_group(math.nan, on_nonfinite="skip")
    before = weights(model)
    optimizer.step()
    assert not moved(model, before)


@pytest.mark.parametrize(("keys", "factor"), [({}, 1), ({"schedule": "linear", "total_steps": 8}, 0.25)])
def test_each_keeps_its_own_rate_without_a_warning(keys, factor):
    _, optimizer = with_added_group(1.0, **keys)
    for _ in range(6):
        optimizer.step()
    assert [group["lr"] for group in optimizer.param_groups] == [factor, 0.1 * factor]
