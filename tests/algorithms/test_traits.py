"""What a class does is found out once, alone, and then obeyed."""

import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
from torch import nn

from optfactory import build_optimizer, plan_optimizer, register_optimizer
from optfactory.testing import assert_equivalent
from tests.models import fill_gradients
from tests.ranks import run_on_ranks

SCALED = {"weight_decay": 0.1, "param_groups": [{"role": "bias", "lr_scale": 0.5}]}


def test_a_second_plan_takes_no_trial_step():
    steps = []

    @register_optimizer("counting")
    class Counting(torch.optim.SGD):
        def step(self, closure=None):
            steps.append(None)
            return super().step()

    plan_optimizer(nn.Linear(2, 2), {"name": "counting", **SCALED})
    assert steps
    steps.clear()
    plan_optimizer(nn.Linear(2, 2), {"name": "counting", **SCALED})
    assert not steps


def plan_on_the_first_rank_only():
    ranks = dist.new_group()

    @register_optimizer("averaging")
    class Averaging(torch.optim.SGD):
        def __init__(self, params, lr=0.1, momentum=0.5, weight_decay=0.0):
            super().__init__(params, lr, momentum, weight_decay=weight_decay)
            self.own_ranks = dist.new_group()

        def step(self, closure=None):
            dist.barrier()
            for param in (param for group in self.param_groups for param in group["params"]):
                dist.all_reduce(param.grad, async_op=True).wait()
                dist.broadcast(param.grad, 0, group=ranks)
                dist.all_gather([torch.empty_like(param) for _ in range(2)], param.grad, group=self.own_ranks)
            return super().step()

    size = None
    if dist.get_rank() == 0:
        plan = plan_optimizer(nn.Linear(2, 2), {"name": "averaging", **SCALED})
        size = sum(group["state_bytes"] for group in plan.to_dict()["groups"])
    sums = [torch.tensor(dist.get_rank() + 1.0) for _ in range(3)]
    for total, group in zip(sums, (None, ranks, dist.new_group()), strict=True):
        dist.all_reduce(total, group=group)
    return size, [total.item() for total in sums]


def test_planning_a_class_that_communicates_reaches_no_other_rank_and_still_learns_its_state():
    assert run_on_ranks(plan_on_the_first_rank_only) == [(24, [3, 3, 3]), (None, [3, 3, 3])]


def test_rprop_follows_a_schedule_with_a_warm_up():
    def moves(**keys):
        model = nn.Linear(2, 2, bias=False).double()
        optimizer, found = build_optimizer(model, {"name": "rprop", **keys}), []
        for _ in range(4):
            before, model.weight.grad = model.weight[0, 0].item(), torch.ones_like(model.weight)
            optimizer.step()
            found.append(before - model.weight[0, 0].item())
        return torch.tensor(found)

    scheduled = moves(schedule={"name": "linear", "warmup": 2}, total_steps=4)
    torch.testing.assert_close(scheduled, moves() * torch.tensor([0.5, 1, 1, 0.5]))


def test_a_constructor_that_rescales_lr_is_obeyed_in_every_group():
    model = nn.Linear(2, 2)
    config = {"name": "pytorch_optimizer.GrokFastAdamW", "lr": 0.3}
    bare = pytorch_optimizer.GrokFastAdamW(model.parameters(), lr=0.3)
    assert bare.param_groups[0]["lr"] == pytest.approx(0.1)
    assert_equivalent(model, config, bare)
    optimizer = build_optimizer(model, config | SCALED)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.1, 0.05])
    fill_gradients(model)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())


class HalvesEveryRate(torch.optim.SGD):
    made = 0

    def __init__(self, params, lr: float = 0.1):
        super().__init__(params, lr=lr)
        type(self).made += 1
        for options in (self.defaults, *self.param_groups):
            options["lr"] /= 2


def test_a_constructor_that_rescales_its_groups_does_so_once():
    optimizer = build_optimizer(nn.Linear(2, 2), {"name": f"{__name__}.HalvesEveryRate", "lr": 0.4})
    assert optimizer.param_groups[0]["lr"] == 0.2


def test_sparse_gradients_under_a_changing_rate_need_no_new_trials():
    model = nn.Embedding(4, 2, sparse=True)
    optimizer = build_optimizer(model, {"name": f"{__name__}.HalvesEveryRate"})
    scheduler, made = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
    for _ in range(4):
        model(torch.tensor([1])).sum().backward()
        optimizer.step()
        scheduler.step()
        made.append(HalvesEveryRate.made)
    assert len(set(made)) == 1
