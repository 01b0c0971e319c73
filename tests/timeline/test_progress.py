"""How far a run has come, through `set_stage`, copies and loads."""

import copy

import pytest
import torch
from torch import nn

from optfactory import (
    ConfigWarning,
    all_stages_trainable,
    build_optimizer,
    load_optimizer_state,
    set_stage,
    step_stats,
)
from tests.models import Decoder, fill_gradients, frozen_names
from tests.saving import through_file


def stepped(model, config, steps):
    optimizer = build_optimizer(model, config)
    for step in range(steps):
        fill_gradients(model, step)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("name", ["decoupled_lionw", "sgd"])
def test_a_load_by_name_says_so_if_the_checkpoint_has_no_count(name):
    model = nn.Linear(2, 2)
    saved = stepped(model, {"name": name}, 8).state_dict()
    with pytest.warns(ConfigWarning, match="does not tell how many steps.*from step 0"):
        load_optimizer_state(build_optimizer(model, {"name": name, "schedule": "inverse_sqrt"}), saved)


@pytest.mark.parametrize("name", ["adamw", "optimi.AdamW"])
def test_an_algorithms_own_count_stands_in(name):
    model, config = nn.Linear(2, 2), {"name": name, "lr": 1}
    optimizer = build_optimizer(model, config | {"schedule": "linear"}, total_steps=8)
    with pytest.warns(ConfigWarning, match=r"from step 6 .* at a rate of 0\.25"):
        load_optimizer_state(optimizer, stepped(model, config, 6).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_layers_that_never_joined_warm_up_in_the_next_stage_also_after_a_resume():
    stages = [{"name": "a", "unfreeze_every": 10}, {"name": "b", "warmup_steps": 4}]
    config, model = {"name": "sgd", "lr": 1, "stages": stages}, Decoder(2)
    set_stage(first := stepped(Decoder(2), config, 1), "b")
    (optimizer := build_optimizer(model, config)).load_state_dict(through_file(first.state_dict()))
    before = copy.deepcopy(model)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    moves = [
        (a.ln_2.bias - b.ln_2.bias).mean().item() for a, b in zip(before.layers, model.layers, strict=True)
    ]
    assert moves == [0.25, 1]


def test_going_back_and_forth_draws_no_warning_at_a_resume():
    stages = [{"name": "a", "steps": 1, "train_only": "output"}, {"name": "b", "unfreeze_every": "10%"}]
    config = {"name": "adamw", "total_steps": 10, "stages": stages}
    optimizer = stepped(Decoder(2), config, 6)
    for name in "ab":
        set_stage(optimizer, name)
    build_optimizer(model := Decoder(2), config).load_state_dict(through_file(optimizer.state_dict()))
    assert "tok_embeddings.weight" in frozen_names(model)


def test_inside_all_stages_trainable_the_monitored_rate_is_that_of_what_trains():
    stages = [{"steps": 1, "train_only": "bias"}, {"train_only": "weight", "warmup_steps": 4}]
    model = nn.Linear(2, 2)
    optimizer = stepped(model, {"name": "sgd", "lr": 1, "monitor_every": 1, "stages": stages}, 1)
    with all_stages_trainable(optimizer):
        fill_gradients(model)
        optimizer.step()
    assert step_stats(optimizer)["lr/default"] == 0.25


def test_a_copy_from_inside_all_stages_trainable_follows_the_stages_with_its_norms():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
    stages = [{"steps": 1, "frozen_modules": "0"}, {}]
    optimizer = build_optimizer(model, {"name": "sgd", "freeze_norm_stats": True, "stages": stages})
    with all_stages_trainable(optimizer):
        twin, its_optimizer = copy.deepcopy((model, optimizer))
        copy.copy(optimizer)
        assert not frozen_names(model)
    assert frozen_names(twin) == {"0.weight", "0.bias"}
    for _ in range(3):
        twin(torch.randn(4, 2)).sum().backward()
        its_optimizer.step()
    assert twin[0].num_batches_tracked == 2


def test_initial_lr_can_be_set_under_lbfgs():
    def trained(lr, initial_lr):
        torch.manual_seed(0)
        model = nn.Linear(2, 1)
        optimizer = build_optimizer(
            model, {"name": "lbfgs", "lr": lr, "schedule": {"name": "constant", "warmup": 2}}
        )
        optimizer.param_groups[0]["initial_lr"] = initial_lr

        def closure():
            optimizer.zero_grad()
            (loss := model(torch.ones(2)).cosh().sum()).backward()
            return loss

        optimizer.step(closure)
        return model.weight

    assert torch.equal(trained(1.0, 0.1), trained(0.1, 0.1))


def test_a_checkpoint_from_before_the_first_step_needs_no_count():
    model = nn.Linear(2, 2)
    optimizer = build_optimizer(model, {"name": "adamw", "schedule": "inverse_sqrt"})
    load_optimizer_state(optimizer, stepped(model, {"name": "adamw"}, 0).state_dict())
    assert optimizer.param_groups[0]["run_step"] == 0


def test_what_never_joined_has_turns_to_take_in_the_next_stage():
    stages = [{"steps": 1, "unfreeze_every": 1}, {"unfreeze_every": 5}]
    with pytest.warns(ConfigWarning) as caught:
        build_optimizer(Decoder(), {"name": "adamw", "stages": stages})
    assert [str(warning.message).partition(".")[0] for warning in caught] == ["stages[0]"]
