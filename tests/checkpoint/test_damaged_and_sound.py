"""Damage that is easy to miss is refused, and unusual checkpoints that are sound load."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from optfactory import ConfigError, build_optimizer, load_optimizer_state, optim
from tests.models import fill_gradients
from tests.planning import refusal
from tests.runs import assert_equal, mixed_config, new_model
from tests.saving import through_file

BOTH_LOADS = pytest.mark.parametrize(
    "load", [load_optimizer_state, lambda o, saved: o.load_state_dict(saved)]
)


def stepped(model, config, steps=2, **keywords):
    optimizer = build_optimizer(model, config, **keywords)
    for step in range(steps):
        fill_gradients(model, step)
        optimizer.step()
    return optimizer


@BOTH_LOADS
@pytest.mark.parametrize(
    ("name", "state_dtype"),
    [("decoupled_adamw", "bfloat16"), ("decoupled_adamw", "int8"), ("decoupled_lionw", "int8")],
)
def test_narrow_state_without_its_count_is_refused(load, name, state_dtype):
    model, config = nn.Linear(32, 2, bias=False), {"name": name, "state_dtype": state_dtype}
    saved = through_file(stepped(model, config).state_dict())
    del saved["state"][0]["step"]
    with pytest.raises(ConfigError, match="weight lacks step"):
        load(build_optimizer(model, config), saved)


def test_the_bare_adamw_refuses_state_without_its_count():
    model = nn.Linear(2, 2).bfloat16()
    saved = through_file(stepped(model, {"name": "decoupled_adamw"}).state_dict())
    del saved["state"][0]["step"]
    with pytest.raises(ValueError, match="lacks 'step'"):
        optim.DecoupledAdamW(model.parameters()).load_state_dict(saved)


@BOTH_LOADS
@pytest.mark.parametrize("key", ["run_step", "skipped_steps", "stage_step"])
def test_groups_that_disagree_on_the_progress_are_refused(load, key):
    config = mixed_config() | {"schedule": "inverse_sqrt"}
    saved, optimizer = (
        through_file(stepped(new_model(), config).state_dict()),
        stepped(new_model(), config, 0),
    )
    saved["param_groups"][1][key] += 1
    with pytest.raises(ConfigError, match=f"disagree on {key}"):
        load(optimizer, saved)
    assert not optimizer.state


def test_lost_moments_are_noticed_without_param_names():
    saved = through_file(stepped(nn.Linear(2, 2), {"name": "adamw"}).state_dict())
    del saved["param_groups"][0]["param_names"], saved["state"][1]
    with pytest.raises(ConfigError, match="the state of bias is missing"):
        build_optimizer(nn.Linear(2, 2), {"name": "adamw"}).load_state_dict(saved)


@pytest.mark.parametrize("key", ["skipped_steps", "skipped_in_a_row", "run_step", "has_state"])
def test_extra_cannot_set_a_key_that_checkpoints_use(key):
    assert "optfactory fills it in" in refusal(param_groups=[{"ndim": 1, "extra": {key: 7}}])


@pytest.mark.parametrize(
    "config",
    [
        {"name": "decoupled_adamw", "state_dtype": "int8", "backend": "fused"},
        {"name": "adamw", "fused": True},
    ],
)
def test_moments_of_a_channels_last_model_load_into_a_contiguous_one(config):
    model = nn.Conv2d(8, 4, 3, bias=False)
    twin = copy.deepcopy(model)
    saved = through_file(stepped(model, config).state_dict())
    for key, value in saved["state"][0].items():
        if getattr(value, "ndim", 0) == 4:
            saved["state"][0][key] = value.contiguous(memory_format=torch.channels_last)
    unbroken, resumed = stepped(twin, config), build_optimizer(model, config)
    resumed.load_state_dict(saved)
    for each, optimizer in ((model, resumed), (twin, unbroken)):
        fill_gradients(each, 9)
        optimizer.step()
    assert_equal(model.weight, twin.weight)


@pytest.mark.parametrize("other", ["sgd", "optimi.Lion"])
def test_a_mixed_optimizer_keeps_a_users_state_under_a_string_key(other):
    optimizer, resumed = (stepped(new_model(), mixed_config(other), steps) for steps in (2, 0))
    optimizer.state["notes"] = {"best": 3}
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert resumed.state["notes"] == {"best": 3}


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("is_flat", [True, False])
def test_a_pipeline_part_with_nothing_to_train_keeps_its_progress_through_dcp(is_flat, tmp_path):
    def holding(numbers):
        return nn.ModuleDict({"layers": nn.ModuleDict({str(n): nn.Linear(2, 2) for n in numbers})})

    def as_dcp_has_it(part, optimizer):
        return dict(zip(("model", "optim"), get_state_dict(part, optimizer, options=options), strict=True))

    config = {
        "name": "adamw",
        "train_only": {"modules": "layers.3"},
        "drop_frozen": True,
        "schedule": "inverse_sqrt",
    }
    options, part = StateDictOptions(flatten_optimizer_state_dict=is_flat), holding(range(2))
    optimizer, resumed = (stepped(part, config, steps, whole=holding(range(4))) for steps in (3, 0))
    dcp.save(as_dcp_has_it(part, optimizer), checkpoint_id=tmp_path)
    dcp.load(state := as_dcp_has_it(part, resumed), checkpoint_id=tmp_path)
    set_state_dict(
        part, resumed, model_state_dict=state["model"], optim_state_dict=state["optim"], options=options
    )
    for each in (optimizer, resumed):
        each.step()
    assert resumed.state_dict() == optimizer.state_dict()
    assert (resumed.param_groups[0]["run_step"], resumed.param_groups[0]["params"]) == (4, [])
