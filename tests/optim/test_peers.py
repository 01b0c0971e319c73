"""The same weights, defaults, checkpoints and metrics as llm-foundry's and Composer's optimizers."""

import inspect
import math

import pytest
import torch

from optfactory.optim import NoOp
from tests.optim.cases import (
    CLASSES,
    VARIANTS,
    assert_same,
    copies,
    every_variant,
    maker,
    parameters,
    params_of,
    run,
    set_grads,
)
from tests.oracle import oracle_optimizer
from tests.saving import through_file

pytestmark = pytest.mark.composer


def both(variant, **options):
    """Ours and theirs, each with two groups."""

    def groups():
        first, *others = parameters()
        return [{"params": [first]}, {"params": others, "lr": 0.03, "weight_decay": 0.0}]

    return maker(variant)(groups(), **options), maker(variant, oracle_optimizer)(groups())


def scheduled(optimizer, steps, spikes=()):
    for step in steps:
        for group, peak in zip(optimizer.param_groups, (0.01, 0.03), strict=True):
            group["lr"] = peak * min(step / 10, 0.6 + 0.4 * math.cos(step / 30))
        set_grads(params_of(optimizer), step, scale=500 if step in spikes else 1)
        optimizer.step()
    return params_of(optimizer)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def resume(target, source, weights_only=True):
    for param, saved in zip(params_of(target), copies(params_of(source)), strict=True):
        param.data = saved.data
    target.load_state_dict(through_file(source.state_dict(), weights_only))


@pytest.mark.parametrize("name", [*CLASSES, "no_op"])
def test_class_names_and_defaults(name):
    ours, theirs = CLASSES.get(name, NoOp), oracle_optimizer(name)
    assert ours.__name__ == theirs.__name__
    positional = [p for p in inspect.signature(ours).parameters.values() if p.kind is not p.KEYWORD_ONLY]
    for mine, peers in zip(positional, inspect.signature(theirs).parameters.values(), strict=name != "lion"):
        assert mine.name == peers.name
        assert mine.default == peers.default or (mine.default is mine.empty and mine.name == "lr")


@every_variant
@pytest.mark.parametrize("backend", ["reference", "fused"])
def test_a_hundred_scheduled_steps(variant, backend):
    ours, theirs = both(variant, backend=backend)
    assert_close(scheduled(ours, range(100)), scheduled(theirs, range(100)))
    keys = [
        {k for s in o.state.values() for k, value in s.items() if value is not None} for o in (ours, theirs)
    ]
    assert keys[0] == keys[1] | ({"step"} if variant == "dampened" else set())


@pytest.mark.parametrize("variant", ["adalr", "clip"])
def test_outliers_before_and_after_taking_over_a_peers_run(variant, monkeypatch):
    ours, theirs = both(variant)
    if variant == "clip":  # As released, it calls a method that does not exist at its first outlier.
        detector = inspect.getmodule(theirs).OutlierDetector
        monkeypatch.setattr(detector, "get_slow_mva", detector.get_delayed_mva, raising=False)
    spikes = {100, 520, 521, 590, 1010, 1050}
    assert_close(scheduled(ours, range(1020), spikes), scheduled(theirs, range(1020), spikes))
    resumed, _ = both(variant)
    resume(resumed, theirs, weights_only=False)
    wanted = scheduled(theirs, range(1020, 1120), spikes)
    for optimizer in (ours, resumed):
        assert_close(scheduled(optimizer, range(1020, 1120), spikes), wanted)
        key = {"adalr": "outlier_timestamp", "clip": "clipped_batches"}[variant]
        outliers = [optimizer.state[param][key] for param in params_of(optimizer)]
        assert outliers == [theirs.state[param][key] for param in wanted]
        assert any(outliers)
    through_file(resumed.state_dict(), weights_only=True)


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant not in ("adalr", "clip")])
@pytest.mark.parametrize("order", [1, -1], ids=["ours there", "theirs here"])
def test_checkpoints_resume_across(variant, order):
    source, target = both(variant)[::order]
    scheduled(source, range(20))
    resume(target, source)
    assert_close(scheduled(target, range(20, 40)), scheduled(source, range(20, 40)))


def test_a_peers_checkpoint_takes_on_the_state_dtype_and_the_names_that_it_lacks():
    ours, theirs = both("lionw", state_dtype="bfloat16")
    ours.param_groups[0]["name"] = "first"
    wanted = theirs.state[scheduled(theirs, range(3))[0]]["exp_avg"].bfloat16()
    resume(ours, theirs)
    assert_same(ours.state[params_of(ours)[0]]["exp_avg"], wanted)
    assert ours.param_groups[0]["name"] == "first"


@pytest.mark.parametrize("variant", ["lionw", "adamw", "adalr", "clip"])
def test_metrics_agree_where_there_is_one_group_and_no_decay(variant):
    metrics = []
    for make in (maker(variant), maker(variant, oracle_optimizer)):
        optimizer = make(parameters(), weight_decay=0.0)
        found = optimizer.report_per_parameter_metrics(run(optimizer, range(5))[0], "w", {})
        metrics.append({name: float(value) for name, value in found.items()})
    assert metrics[0] == pytest.approx(metrics[1], rel=1e-5)
