"""`optfactory.optim.AdamW`, and the names that lead to it."""

import copy
import inspect
import pickle

import pytest
import torch
import yaml
from transformers.training_args import OptimizerNames

from optfactory import ConfigError, build_optimizer, optim, register_optimizer
from optfactory._algorithms import registry
from tests.models import Decoder, fill_gradients, weights
from tests.planning import plan, refusal
from tests.runs import STEPS, Run
from tests.saving import through_file


def take_steps(model, optimizer, steps):
    for step in steps:
        fill_gradients(model, step)
        optimizer.step()


def test_it_has_torchs_arguments_and_defaults():
    ours, theirs = (inspect.signature(cls).parameters for cls in (optim.AdamW, torch.optim.AdamW))
    assert [(p.name, p.default, p.kind) for p in theirs.values()] == [
        (p.name, p.default, p.kind) for p in ours.values() if p.name in theirs
    ]


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "maximize": True, "weight_decay": 0.3, "fused": True}]
)
def test_it_steps_as_torchs_does_under_a_scheduler(backend, options):
    model = Decoder(depth=1)
    twin = copy.deepcopy(model)
    for each, optimizer in (
        (model, optim.AdamW(model.parameters(), 1e-2, backend=backend, **options)),
        (twin, torch.optim.AdamW(twin.parameters(), 1e-2, **options)),
    ):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-2, 21)
        for step in range(20):
            take_steps(each, optimizer, [step])
            scheduler.step()
    torch.testing.assert_close(weights(model), weights(twin), rtol=1e-5, atol=1e-6)


MAKERS = {
    "ours": lambda model: optim.AdamW(model.parameters()),
    "torch's": lambda model: torch.optim.AdamW(model.parameters()),
    "ours, built": lambda model: build_optimizer(model, {"name": "adamw", "rounding": "stochastic"}),
    "torch's, built": lambda model: build_optimizer(model, {"name": "adamw"}),
}


@pytest.mark.parametrize("first", MAKERS)
@pytest.mark.parametrize("second", MAKERS)
def test_float32_checkpoints_go_both_ways(first, second):
    model = Decoder(depth=1)
    optimizer = MAKERS[first](model)
    take_steps(model, optimizer, range(3))
    twin = copy.deepcopy(model)
    resumed = MAKERS[second](twin)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    take_steps(model, optimizer, range(3, 6))
    take_steps(twin, resumed, range(3, 6))
    torch.testing.assert_close(weights(model), weights(twin), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("ours_first", [True, False])
def test_sharded_checkpoints_go_both_ways(ours_first, tmp_path):
    from torch.distributed.checkpoint import DefaultLoadPlanner, load
    from torch.distributed.checkpoint.state_dict import set_state_dict

    configs = [{"name": "adamw"}, {"name": "adamw", "rounding": "stochastic"}]
    first, second = Run(configs[ours_first]).until(3), Run(configs[not ours_first])
    first.save_dcp(tmp_path)
    state = second.dcp_state()
    load(state, checkpoint_id=tmp_path, planner=DefaultLoadPlanner(allow_partial_load=not ours_first))
    set_state_dict(
        second.model, second.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    for run in (first, second):
        take_steps(run.model, run.optimizer, range(3, STEPS))
    torch.testing.assert_close(weights(first.model), weights(second.model), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("block", "cls"),
    [
        ({}, torch.optim.AdamW),
        ({"rounding": None, "foreach": True}, torch.optim.AdamW),
        ({"name": "adamw_torch_fused"}, torch.optim.AdamW),
        ({"rounding": "nearest", "foreach": True}, optim.AdamW),
        ({"backend": "reference"}, optim.AdamW),
        ({"name": "AdamW_8bit"}, optim.AdamW),
        ({"name": "optfactory.optim.AdamW"}, optim.AdamW),
        ({"param_groups": {"role": "matrix", "state_dtype": "int8"}}, optim.AdamW),
        ({"param_groups": [{"role": "matrix", "optimizer": "adamw_8bit"}]}, optim.AdamW),
    ],
)
def test_which_class_a_block_gets(block, cls):
    optimizer = build_optimizer(Decoder(depth=1), {"name": "adamw", **block})
    assert type(optimizer) is type(pickle.loads(pickle.dumps(optimizer))) is cls
    assert {group["optimizer"] for group in optimizer.param_groups} == {"adamw"}


def test_another_algorithms_rounding_leaves_adamw_as_it_was():
    rule = {"role": "matrix", "optimizer": "lion", "rounding": "nearest"}
    assert "rounding" not in plan(param_groups=[rule]).groups[0].options


@pytest.mark.parametrize("name", ["adamw", "lion"])
def test_a_short_name_is_the_long_one(name):
    assert (
        plan(name=f"{name}_8bit")
        == plan(name=f"{name}_8bit", state_dtype="int8")
        == plan(name=name, state_dtype="int8")
    )
    assert refusal(name=f"{name}_8bit", state_dtype="float32").startswith("state_dtype: ")


def test_a_registered_class_keeps_a_short_name(monkeypatch):
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    register_optimizer("adamw_8bit")(torch.optim.SGD)
    assert type(build_optimizer(Decoder(depth=1), {"name": "adamw_8bit"})) is torch.optim.SGD


def test_what_our_kernels_cannot_do_is_refused():
    assert refusal(rounding="stochastic", differentiable=True).startswith("differentiable: ")


@pytest.mark.parametrize("name", [name.value for name in OptimizerNames])
def test_each_of_transformers_names_works_or_gives_its_block(name):
    model = Decoder(depth=1)
    try:
        optimizer = build_optimizer(model, {"name": name})
    except ConfigError as error:
        block = yaml.safe_load(str(error).partition("Write ")[2].removesuffix("."))
        if block["name"].startswith(
            ("bitsandbytes.", "galore_torch.", "apollo_torch.", "grokadamw.", "torchao.")
        ):
            return  # Not every environment has these.
        if block["name"].startswith("optimi."):
            block["triton"] = False  # Where Triton is installed, optimi asks it for a GPU.
        optimizer = build_optimizer(model, block | {"lr": 1e-3})
    before = weights(model)
    getattr(optimizer, "train", lambda: None)()
    take_steps(model, optimizer, range(8))
    assert not torch.equal(before["output.weight"], model.output.weight)
