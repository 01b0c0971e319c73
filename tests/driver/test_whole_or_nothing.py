"""A step or a load that is refused or broken off leaves the run as it was."""

import contextlib
import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import optfactory
from optfactory import build_optimizer, current_stage
from optfactory._driver.methods import driven
from tests.models import fill_gradients, moved, weights
from tests.runs import STEPS, Run, assert_same_weights, config, mixed_config, snapshot


@pytest.mark.parametrize("first", ["decoupled_adamw", "adamw", "sgd"])
@pytest.mark.parametrize("second", ["decoupled_lionw", "adam", None])
def test_a_sparse_gradient_that_a_later_group_refuses_moves_nothing(first, second):
    model = nn.ModuleDict({"dense": nn.Linear(2, 2), "table": nn.Embedding(4, 2, sparse=True)})
    rule = {"modules": "table", "weight_decay": 1e-4} | ({"optimizer": second} if second else {})
    optimizer, before = build_optimizer(model, {"name": first, "param_groups": [rule]}), weights(model)
    model.dense(model.table(torch.tensor([1]))).sum().backward()
    with pytest.raises(RuntimeError, match=r"(?i)sparse"):
        optimizer.step()
    assert not moved(model, before)
    assert not optimizer.state


def test_a_member_that_was_not_told_to_train_refuses_before_torchs_class_moves():
    model = nn.Linear(2, 2)
    rule = {"role": "bias", "optimizer": "schedulefree.AdamWScheduleFree"}
    optimizer, before = build_optimizer(model, {"name": "sgd", "param_groups": [rule]}), weights(model)
    fill_gradients(model)
    with pytest.raises(Exception, match="train"):
        optimizer.step()
    assert not moved(model, before)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"monitor_every": 1},
        {"clip_grad_norm": 1},
        {"on_nonfinite": "skip"},
        {"disable_grad": {"rows": 0}},
    ],
)
@pytest.mark.parametrize("which", ["weight", "grad", "moment"])
def test_freed_storage_is_an_error_in_an_audited_step_under_any_control(keys, which):
    model = nn.Linear(256, 256, bias=False)
    optimizer = build_optimizer(model, {"name": "decoupled_adamw", **keys})
    fill_gradients(model)
    for _ in range(4):
        optimizer.step()
    tensors = {
        "weight": model.weight,
        "grad": model.weight.grad,
        "moment": optimizer.state[model.weight]["exp_avg"],
    }
    tensors[which].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="memory freed"):
        optimizer.step()


def test_a_storage_that_shrinks_and_gets_its_old_address_back_is_an_error():
    param = nn.Parameter(
        torch.ones(2**24)
    )  # So large that the allocator maps it, and maps the next at that address.
    param.grad, optimizer = torch.ones_like(param), optfactory.optim.DecoupledSGDW([param], lr=1)
    optimizer.step()
    param.untyped_storage().resize_(0).resize_(param.nbytes - 4)
    with pytest.raises(RuntimeError, match="memory freed"):
        optimizer.step()


@pytest.mark.parametrize(
    "cfg", [config(), mixed_config(momentum=0.9) | {"schedule": "inverse_sqrt"}], ids=["torch", "mixed"]
)
def test_ctrl_c_anywhere_in_a_load_leaves_the_old_run_or_the_new(cfg):
    def started(steps):
        run = Run(cfg)
        run.scheduler = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda _: 1)
        return run.until(steps)

    def load(stop_at):
        run, calls = started(1), []

        def trace(frame, *_):
            if frame.f_code.co_filename.startswith(folder):
                calls.append(None)
                if len(calls) == stop_at:
                    raise KeyboardInterrupt

        sys.settrace(trace)
        with contextlib.suppress(KeyboardInterrupt):
            run.optimizer.load_state_dict(copy.deepcopy(saved))
        sys.settrace(None)
        return len(calls), (snapshot(run), current_stage(run.optimizer))

    folder, saved = str(Path(optfactory.__file__).parent), started(6).save()["optimizer"]
    load(0)  # The first load fills caches, and so makes more calls than the others.
    (calls, new), (_, old) = load(0), load(1)
    assert new != old
    assert all(load(stop_at)[1] in (old, new) for stop_at in range(calls, 1, -calls // 25))
    assert all(load(stop_at)[1] in (old, new) for stop_at in range(calls - 60, calls, 3))


@pytest.mark.parametrize("cfg", [config(), config("decoupled_adamw"), mixed_config(momentum=0.9)])
def test_updates_of_some_parameters_and_an_advance_are_a_step(cfg):
    run = Run(cfg)
    optimizer, driver = driven(run.optimizer)
    params = list(run.model.parameters())
    for step in range(STEPS):
        run.backward(step)
        for part in (params[::2], params[1::2]):
            driver.update(optimizer, part)
        driver.advance(optimizer)
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
    assert_same_weights(run, Run(cfg).until(STEPS))


def test_a_member_that_was_not_told_to_train_refuses_before_another_librarys_class_moves():
    model = nn.Linear(2, 2)
    rule = {"role": "bias", "optimizer": "schedulefree.AdamWScheduleFree"}
    optimizer = build_optimizer(model, {"name": "optimi.AdamW", "lr": 0.1, "param_groups": [rule]})
    before = weights(model)
    fill_gradients(model)
    with pytest.raises(Exception, match="train"):
        optimizer.step()
    assert not moved(model, before)


def test_a_weight_that_has_moved_before_a_later_member_raises_keeps_its_state():
    model = nn.Linear(2, 2)
    rule = {"role": "bias", "optimizer": "adam"}
    optimizer = build_optimizer(model, {"name": "sgd", "momentum": 0.9, "param_groups": [rule]})
    optimizer.state[model.bias] = {"step": torch.tensor(1.0)}  # Adam raises for want of its moments.
    fill_gradients(model)
    with pytest.raises(KeyError):
        optimizer.step()
    assert "momentum_buffer" in optimizer.state[model.weight]


def test_freed_storage_is_an_error_at_a_rate_of_0_and_in_composers_metrics():
    model = nn.Linear(256, 256, bias=False)
    optimizer = build_optimizer(model, {"name": "decoupled_adamw"})
    fill_gradients(model)
    optimizer.step()
    waiting = build_optimizer(model, {"name": "decoupled_adamw", "lr": 0, "weight_decay": 0})
    model.weight.grad.untyped_storage().resize_(0)
    for call in (waiting.step, lambda: optimizer.report_per_parameter_metrics(model.weight, "weight", {})):
        with pytest.raises(RuntimeError, match="weight has had its memory freed"):
            call()
    model.weight.grad = None
