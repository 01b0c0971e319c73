"""Several algorithms behind one optimizer behave as that many separate optimizers."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from optfactory import ConfigError, build_optimizer, register_optimizer
from optfactory.optim import DecoupledLionW
from tests.models import fill_gradients, weights
from tests.runs import assert_equal, batch, loss_of, new_model
from tests.saving import through_file

HAS_MUON = hasattr(torch.optim, "Muon")
OTHER = torch.optim.Muon if HAS_MUON else torch.optim.SGD
OPTIONS = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}
# The rule after the other algorithm's makes the two alternate in the groups.
CONFIG = {
    "name": "adamw",
    "lr": 0.01,
    "param_groups": [
        {"name": "matrices", "role": "matrix", "optimizer": OTHER.__name__, **OPTIONS},
        {"name": "biases", "role": "bias", "weight_decay": 0},
    ],
}


def mixed():
    model = new_model()
    return model, build_optimizer(model, CONFIG)


def separate():
    model = new_model()
    named = dict(model.named_parameters())
    matrices = [
        named.pop(name) for name in list(named) if name.startswith("layers") and named[name].ndim == 2
    ]
    biases = [named.pop(name) for name in list(named) if name.endswith("bias")]
    adamw = torch.optim.AdamW([{"params": named.values()}, {"params": biases, "weight_decay": 0}], lr=0.01)
    return model, adamw, OTHER(matrices, **OPTIONS)


def train(model, *steppers, steps=range(4)):
    for step in steps:
        fill_gradients(model, step)
        for stepper in steppers:
            stepper.step()
    return weights(model)


def test_muon_is_there_or_the_error_names_the_torch_that_has_it():
    cfg = {"name": "adamw", "param_groups": [{"role": "matrix", "optimizer": "muon"}]}
    if HAS_MUON:
        groups = build_optimizer(new_model(), cfg).param_groups
        assert [group["optimizer"] for group in groups] == ["adamw", "muon"]
    else:
        with pytest.raises(ConfigError, match=r"muon needs torch 2\.9"):
            build_optimizer(new_model(), cfg)


def test_a_mixed_optimizer_steps_as_the_separate_optimizers_do():
    model, optimizer = mixed()
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert_equal(train(model, optimizer), train(*separate()))


def own_rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 3),
        lambda o: lr_scheduler.OneCycleLR(o, own_rates(o), 10),
        lambda o: lr_scheduler.CyclicLR(o, own_rates(o), [2 * rate for rate in own_rates(o)], 2),
    ],
    ids=["cosine", "lambda", "one cycle", "cyclic"],
)
def test_schedulers_reach_every_algorithms_rate_and_momentum(schedule):
    (model, optimizer), (twin, *optimizers) = mixed(), separate()
    expected = train(twin, *optimizers, *map(schedule, optimizers))
    assert_equal(train(model, optimizer, schedule(optimizer)), expected)


def test_hooks_and_the_closure_run_once():
    model, optimizer = mixed()
    calls = []
    kinds = ["step_pre", "step_post", "state_dict_pre", "state_dict_post"]
    kinds += ["load_state_dict_pre", "load_state_dict_post"]
    for kind in kinds:
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))

    def closure():
        calls.append("closure")
        loss_of(model, batch(0)).backward()
        return 3.0

    with register_optimizer_step_post_hook(lambda *_: calls.append("global")), torch.no_grad():
        assert optimizer.step(closure) == 3
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["step_pre", "closure", "step_post", "global", *kinds[2:]]


def test_a_scaler_unscales_for_all_and_an_overflow_in_one_skips_all():
    (model, optimizer), (twin, *optimizers) = mixed(), separate()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for overflows in (False, True):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch(0))).backward()
        if overflows:
            model.layers[0].mlp[0].weight.grad[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
    loss_of(twin, batch(0)).backward()
    for other in optimizers:
        other.step()
    assert_equal(weights(model), weights(twin))
    assert scaler.get_scale() == 512


def test_after_a_resume_the_scheduler_still_reaches_the_groups():
    def start():
        model, optimizer = mixed()
        return model, optimizer, lr_scheduler.OneCycleLR(optimizer, own_rates(optimizer), 10)

    run, resumed = start(), start()
    train(*run)
    for part, new in zip(run, resumed, strict=True):
        new.load_state_dict(through_file(part.state_dict()))
    assert_equal(train(*resumed, steps=range(4, 8)), train(*run, steps=range(4, 8)))


def test_a_failed_load_of_one_algorithms_state_changes_neither():
    model, optimizer = mixed()
    train(model, optimizer)
    saved, before = through_file(optimizer.state_dict()), copy.deepcopy(optimizer.state_dict()["state"])
    saved["state"][0]["exp_avg"] += 1
    saved["state"][saved["param_groups"][1]["params"][0]]["momentum_buffer"] = torch.ones(1)
    with pytest.raises(ConfigError, match="wrong shape"):
        optimizer.load_state_dict(saved)
    assert_equal(optimizer.state_dict()["state"], before)


def test_groups_cleared_and_added_again_with_new_parameters_as_composer_does_under_fsdp():
    model, optimizer = mixed()
    model.load_state_dict(new_model().state_dict(), assign=True)
    groups = [
        g | {"params": [model.get_parameter(n) for n in g["param_names"]]} for g in optimizer.param_groups
    ]
    optimizer.param_groups.clear()
    optimizer.state.clear()
    for group in groups:
        optimizer.add_param_group(group)
    assert_equal(train(model, optimizer), train(*separate()))


def test_an_added_group_gets_its_algorithms_defaults():
    _, optimizer = mixed()
    optimizer.add_param_group({"params": [("a", torch.ones(2, 2))]})
    optimizer.add_param_group({"params": [("b", torch.ones(2, 2))], "optimizer": OTHER.__name__.lower()})
    assert [("betas" in group, "nesterov" in group) for group in optimizer.param_groups[-2:]] == [
        (True, False),
        (False, True),
    ]
    with pytest.raises(ValueError, match="but not 'lion'"):
        optimizer.add_param_group({"params": [("c", torch.ones(1))], "optimizer": "lion"})
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [("d", optimizer.param_groups[1]["params"][0])]})


def test_metrics_come_from_each_parameters_own_algorithm():
    model, twin = new_model(), new_model()
    rule = {"modules": "output", "optimizer": "decoupled_lionw", "lr": 0.5}
    optimizer = build_optimizer(model, {"name": "sgd", "param_groups": [rule]})
    lion = DecoupledLionW(twin.output.parameters(), lr=0.5)
    train(model, optimizer)
    train(twin, lion)
    metrics = {}
    for name, param in model.named_parameters():
        optimizer.report_per_parameter_metrics(param, name, metrics)
    expected = lion.report_per_parameter_metrics(twin.output.weight, "output.weight", {})
    assert len(expected) == 4
    assert_equal(metrics, expected)
    reduced = optimizer.dist_reduce_metrics(optimizer.pre_reduce_metrics(metrics))
    torch.testing.assert_close(reduced, expected, check_dtype=False)


def test_the_default_rate_is_the_blocks_also_without_a_default_group():
    rules = [{"role": "embedding", "lr_scale": 0.01}, {"param_str_match": ".", "optimizer": "lion"}]
    assert (
        build_optimizer(new_model(), {"name": "adamw", "lr": 0.5, "param_groups": rules}).defaults["lr"]
        == 0.5
    )


def test_maximize_holds_under_every_algorithm_or_is_refused():
    def build(other):
        rules = [{"role": "matrix", "optimizer": other}]
        return build_optimizer(new_model(), {"name": "adamw", "maximize": True, "param_groups": rules})

    assert [group["maximize"] for group in build("lion").param_groups] == [True, True]
    with pytest.raises(ConfigError, match="has no maximize, so it would descend"):
        build("optimi.Lion")


class Counting(torch.optim.Optimizer):
    """It keeps its count under a name, and has two modes."""

    stride = 1

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "mode": None})

    def train(self):
        self.param_groups[0]["mode"] = "train"

    def eval(self):
        self.param_groups[0]["mode"] = "eval"

    def step(self, closure=None):
        self.state["count"] = self.state.get("count", 0) + self.stride
        self.param_groups[0]["seen"] = self.state["count"]


class Leaping(Counting):
    stride = 10


def test_modes_and_state_under_names_reach_each_algorithm():
    register_optimizer("counting")(Counting)
    register_optimizer("leaping")(Leaping)
    cfg = {"name": "counting", "param_groups": [{"role": "bias", "optimizer": "leaping"}]}
    optimizer, resumed = (build_optimizer(new_model(), cfg) for _ in range(2))
    optimizer.step()
    saved = through_file(optimizer.state_dict())
    resumed.load_state_dict(saved)
    resumed.step()
    for mode in ("train", "eval"):
        getattr(resumed, mode)()
        assert [(group["seen"], group["mode"]) for group in resumed.param_groups] == [(2, mode), (20, mode)]
    del saved["state"]["count"]
    with pytest.raises(ConfigError, match="its state lacks count"):
        resumed.load_state_dict(saved)


def test_metrics_do_not_search_the_groups_for_each_parameter():
    class Watched(list):
        walks = 0

        def __iter__(self):
            Watched.walks += 1
            return super().__iter__()

    model = new_model()
    optimizer = build_optimizer(
        model, {"name": "lion", "param_groups": [{"role": "bias", "optimizer": "sgd"}]}
    )
    train(model, optimizer)
    optimizer.param_groups[0]["params"] = Watched(optimizer.param_groups[0]["params"])
    metrics = {}
    for name, param in model.named_parameters():
        optimizer.report_per_parameter_metrics(param, name, metrics)
    assert (len(metrics), Watched.walks) == (4 * len(optimizer.param_groups[0]["params"]), 1)
