"""`load_optimizer_state` carries state into an optimizer from another config."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from optfactory import ConfigError, build_optimizer, current_stage, load_optimizer_state
from tests.models import Decoder, fill_gradients
from tests.runs import STEPS, Run, assert_equal, config, new_model, snapshot

PLAIN = {"name": "adamw", "lr": 1e-2}
NAMES = [name for name, _ in new_model().named_parameters()]


def states(optimizer):
    return {
        name: optimizer.state[param]
        for group in optimizer.param_groups
        for name, param in zip(group["param_names"], group["params"], strict=True)
        if param in optimizer.state
    }


@pytest.mark.parametrize("save", [Run.save, Run.dcp_state])
def test_state_follows_names_across_regrouping_and_the_config_wins(save):
    old = Run(config(stages=[], weight_decay=0.5)).until(2)
    new = Run(
        {"name": "adamw", "lr": 0.3, "layer_decay": 0.5, "param_groups": [{"role": "norm", "eps": 0.1}]}
    )
    groups = snapshot(new)[0]["param_groups"]
    report = load_optimizer_state(new.optimizer, save(old)["optimizer"])
    assert_equal(states(new.optimizer), states(old.optimizer))
    assert (set(report.loaded), report.fresh, report.dropped) == (
        set(states(old.optimizer)),
        ("norm.weight", "norm.bias"),
        (),
    )
    for before, after in zip(groups, snapshot(new)[0]["param_groups"], strict=True):
        assert after | {"has_state": before["has_state"]} == before


@pytest.mark.parametrize("drop_frozen", [False, True])
def test_another_frozen_set(drop_frozen):
    old = Run(PLAIN | {"disable_grad": "output", "drop_frozen": drop_frozen}).until(2)
    new = Run(PLAIN | {"disable_grad": "tok_embeddings", "drop_frozen": drop_frozen}).until(1)
    report = load_optimizer_state(new.optimizer, old.save()["optimizer"])
    assert (report.fresh, report.dropped) == (("output.weight",), ("tok_embeddings.weight",))
    assert report.loaded == tuple(NAMES[1:-1]) == tuple(states(new.optimizer))


def test_a_model_that_has_grown():
    new = Run(PLAIN, Decoder(depth=3))
    report = load_optimizer_state(new.optimizer, Run(PLAIN).until(1).save()["optimizer"])
    assert report.loaded == tuple(NAMES)
    assert {name.split(".")[1] for name in report.fresh} == {"2"}


def checkpointed(model):
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    return model


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, checkpointed, nn.DataParallel, lambda model: nn.ModuleDict({"model": model})],
    ids=["compile", "checkpoint", "parallel", "prefix"],
)
def test_another_wrapper_on_either_side(wrap):
    old, wrapped, bare = Run(PLAIN).until(2), build_optimizer(wrap(new_model()), PLAIN), Run(PLAIN)
    assert not load_optimizer_state(wrapped, old.save()["optimizer"]).fresh
    assert not load_optimizer_state(bare.optimizer, wrapped.state_dict()).fresh
    assert_equal(states(bare.optimizer), states(old.optimizer))


def test_a_parameter_under_another_algorithm_starts_fresh():
    new = Run(PLAIN | {"weight_decay": 0, "param_groups": [{"modules": "output", "optimizer": "adagrad"}]})
    report = load_optimizer_state(new.optimizer, Run(PLAIN).until(2).save()["optimizer"])
    assert report.fresh == report.dropped == ("output.weight",)
    assert states(new.until(1).optimizer)["output.weight"]["step"] == 1
    assert states(new.optimizer)["norm.weight"]["step"] == 3


def test_an_option_that_needs_more_state_starts_it_fresh():
    report = load_optimizer_state(
        Run(PLAIN | {"amsgrad": True}).optimizer, Run(PLAIN).until(1).save()["optimizer"]
    )
    assert report.fresh == report.dropped == tuple(NAMES)


@pytest.mark.parametrize("save", [Run.save, Run.dcp_state])
def test_the_position_and_the_state_of_resting_parameters_come_along(save):
    old, new = Run(config()).until(3), Run(config())
    report = load_optimizer_state(new.optimizer, save(old)["optimizer"])
    assert current_stage(new.optimizer) == "tune"
    assert report.fresh == ("tok_embeddings.weight",)
    assert_equal(states(new.optimizer), states(old.optimizer))


def test_other_stages_start_from_their_first():
    new = Run(config(stages=[{"name": "new", "steps": 1, "disable_grad": "output"}, {"name": "newer"}]))
    load_optimizer_state(new.optimizer, Run(config()).until(STEPS).save()["optimizer"])
    assert current_stage(new.optimizer) == "new"


def truncated():
    saved = Run(PLAIN).until(1).save()["optimizer"]
    del saved["state"][5]
    return saved


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (truncated, "is missing"),
        (lambda: Run({"name": "lion"}).until(1).save()["optimizer"], "lacks exp_avg_sq"),
        (lambda: Run(PLAIN, Decoder(2, width=4)).until(1).save()["optimizer"], "wrong shape"),
        (
            lambda: build_optimizer(nn.Sequential(nn.Linear(1, 1)), PLAIN).state_dict(),
            "none of its parameters",
        ),
        (
            lambda: torch.optim.AdamW(new_model().parameters()).state_dict(),
            r"no parameter names.\s+Pass like=",
        ),
        (lambda: "optimizer.pt", "found a str"),
    ],
)
def test_a_state_that_does_not_fit_is_an_error_that_changes_nothing(make, message):
    run = Run(config()).until(1)
    before = snapshot(run)
    with pytest.raises(ConfigError, match=message):
        load_optimizer_state(run.optimizer, make())
    assert snapshot(run) == before


@pytest.mark.parametrize(
    "load", [load_optimizer_state, lambda optimizer, state: optimizer.load_state_dict(state)]
)
def test_a_name_of_this_model_is_not_taken_for_a_wrapped_one(load):
    def optimizer_for(path):
        model = nn.ModuleDict({"head": nn.Linear(2, 2), "aux": nn.ModuleDict({"head": nn.Linear(2, 2)})})
        optimizer = build_optimizer(
            model, {"name": "adamw", "train_only": {"modules": path}, "drop_frozen": True}
        )
        fill_gradients(model)
        optimizer.step()
        return optimizer

    with pytest.raises(ConfigError, match=r"aux\.head\.weight"):
        load(optimizer_for("^head"), optimizer_for("aux").state_dict())


@pytest.mark.filterwarnings("error:.*casts non-step state")
@pytest.mark.parametrize("torch_casts", [True, False])
@pytest.mark.parametrize("name", ["adamw", "nadam", "optimi.AdamW"])
def test_carried_state_gets_the_dtypes_of_a_new_run_whether_or_not_torch_casts_it(
    name, torch_casts, monkeypatch
):
    """torch has announced that `load_state_dict` will keep the saved dtypes."""
    if not torch_casts:
        keep = staticmethod(lambda param, value, *others, **more: value)
        monkeypatch.setattr(torch.optim.Optimizer, "_process_value_according_to_param_policy", keep)
    cfg = {"name": name, "lr": 0.1} | ({"kahan_sum": False, "triton": False} if "optimi" in name else {})
    saved, fresh = (Run(cfg, new_model(dtype)).until(1) for dtype in (torch.float32, torch.bfloat16))
    run = Run(cfg, new_model(torch.bfloat16))
    load_optimizer_state(run.optimizer, saved.optimizer.state_dict())
    found, expected = (
        {
            key: value.dtype
            for key, value in each.optimizer.state[each.model.output.weight].items()
            if value is not None
        }
        for each in (run, fresh)
    )
    assert found == expected
    run.until(1)
