"""The driver owns the step, and leaves the optimizer what it was in every other way."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
from torch import nn

from optfactory import build_optimizer, current_stage, register_optimizer
from tests.models import fill_gradients, moved, weights
from tests.ranks import run_on_ranks
from tests.runs import STEPS, Run, assert_same_weights, config, mixed_config, new_model


class Failing(torch.optim.SGD):
    fails = False

    def step(self, closure=None):
        loss = closure and closure()
        if self.fails:
            raise torch.OutOfMemoryError
        super().step()
        return loss


@pytest.mark.parametrize("closure", [None, lambda: 0.0])
def test_a_step_that_raises_in_a_warm_up_leaves_the_groups_whole(closure):
    register_optimizer("failing")(Failing)
    run = Run(config("failing")).until(5)
    groups = list(run.optimizer.param_groups)
    before = copy.deepcopy(run.optimizer.state_dict()["param_groups"])
    run.backward(5)
    run.optimizer.fails = True
    with pytest.raises(torch.OutOfMemoryError):
        run.optimizer.step(closure)
    assert list(map(id, run.optimizer.param_groups)) == list(map(id, groups))
    assert run.optimizer.state_dict()["param_groups"] == before
    run.optimizer.fails = False
    run.optimizer.zero_grad()
    assert_same_weights(run.until(STEPS), Run(config("sgd")).until(STEPS))


@pytest.mark.parametrize("name", ["sgd", "failing"])
def test_hooks_fire_once_and_never_see_split_groups(name):
    register_optimizer("failing")(Failing)
    run, seen = Run(config(name)), []
    run.optimizer.register_step_pre_hook(lambda optimizer, *_: seen.append(len(optimizer.param_groups)))
    run.optimizer.register_step_post_hook(lambda optimizer, *_: seen.append(len(optimizer.param_groups)))
    run.until(STEPS)
    assert seen == [2] * 2 * STEPS


@pytest.mark.parametrize("cfg", [config(), config("decoupled_lionw"), mixed_config()])
@pytest.mark.parametrize("has_scheduler", [False, True])
def test_an_optimizer_is_freed_with_its_state_and_model_without_the_garbage_collector(cfg, has_scheduler):
    def trained():
        model = new_model()
        optimizer = build_optimizer(model, cfg)
        if has_scheduler:
            torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for step in range(4):
            fill_gradients(model, step)
            optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        return [weakref.ref(thing) for thing in (optimizer, optimizer.state[model.output.weight]["exp_avg"])]

    trained()  # Imports and compilers leave frames behind on their first use.
    gc.disable()
    try:
        assert [reference() for reference in trained()] == [None, None]
    finally:
        gc.enable()


def test_a_method_outlives_the_last_name_for_its_optimizer():
    model = new_model()
    step = build_optimizer(model, config()).step
    before = weights(model)
    for number in range(3):
        fill_gradients(model, number)
        step()
    assert "output.weight" in moved(model, before)


def test_step_looks_like_the_classs_method():
    optimizer = build_optimizer(new_model(), config())
    assert optimizer.step.__self__ is optimizer
    assert inspect.signature(optimizer.step) == inspect.signature(
        torch.optim.AdamW(new_model().parameters()).step
    )


def test_a_shallow_copy_is_the_same_run():
    run = Run(config()).until(1)
    original, run.optimizer = run.optimizer, copy.copy(run.optimizer)
    assert_same_weights(run.until(STEPS), Run(config()).until(STEPS))
    assert current_stage(original) == current_stage(run.optimizer) == "full"


def step_at_a_zero_rate(model, optimizer, gradient):
    rates = [group["lr"] for group in optimizer.param_groups]
    for param in model.parameters():
        param.grad = gradient(param) if param.requires_grad else None
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    optimizer.step()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    return optimizer.param_groups[0]["stage_step"]


@pytest.mark.parametrize("name", ["adamw", "decoupled_adamw"])
@pytest.mark.parametrize(("gradient", "counted"), [(torch.zeros_like, 0), (torch.ones_like, 1)])
def test_a_step_that_only_makes_state_is_no_step_of_a_stage(name, gradient, counted):
    model = new_model()
    optimizer = build_optimizer(model, config(name))
    optimizer.load_state_dict(optimizer.state_dict())  # As Accelerate does.
    assert step_at_a_zero_rate(model, optimizer, gradient) == counted
    assert optimizer.state


def zero_on_one_rank():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def gradient(param):
        grad = torch.zeros_like(param)
        grad.to_local().fill_(torch.distributed.get_rank())
        return grad

    first, second = (fully_shard(new_model(), mesh=init_device_mesh("cpu", (2,))) for _ in range(2))
    return [
        step_at_a_zero_rate(model, build_optimizer(model, config()), g)
        for model, g in ((first, torch.zeros_like), (second, gradient))
    ]


def test_ranks_agree_on_whether_a_step_only_makes_state():
    assert run_on_ranks(zero_on_one_rank) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    "name", ["prodigyopt.Prodigy", "pytorch_optimizer.Prodigy", "pytorch_optimizer.AdaBound", "optimi.AdamW"]
)
def test_a_warm_up_gives_any_class_its_share_of_the_move(name):
    def moves(**stage):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()
        stages = [{"steps": 1, "frozen_modules": "0"}, stage]
        optimizer = build_optimizer(model, {"name": name, "lr": 0.1, "stages": stages})
        for step in range(2):
            before = weights(model)
            fill_gradients(model, step)
            optimizer.step()
        return [(layer.weight - before[f"{at}.weight"]).norm().item() for at, layer in enumerate(model)]

    new, old = moves()
    assert moves(warmup_steps=4) == pytest.approx([new / 4, old], rel=1e-6)


def test_a_save_and_a_load_through_the_class_keep_the_marks_and_the_stage():
    run, resumed = Run(config()).until(3), Run(config()).optimizer
    saved = torch.optim.AdamW.state_dict(run.optimizer)
    assert saved["param_groups"] == run.optimizer.state_dict()["param_groups"]
    torch.optim.AdamW.load_state_dict(resumed, saved)
    assert current_stage(resumed) == "tune"


def test_a_lazy_layer_that_has_not_run_yet_is_passed_over():
    model = nn.ModuleDict({"used": nn.Linear(2, 2), "unused": nn.LazyLinear(2)})
    optimizer = build_optimizer(model, {"name": "adamw", "monitor_every": 1, "clip_grad_norm": 1})
    model.used(torch.ones(2)).sum().backward()
    optimizer.step()
    assert len(optimizer.state_dict()["state"]) == 2
