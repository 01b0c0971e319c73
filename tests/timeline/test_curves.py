"""Curves and functions as a schedule, and curves in place of an optimizer's numbers."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from optfactory import build_optimizer, load_config, step_stats
from optfactory.testing import assert_plan_snapshot
from tests.checkpoint.test_dcp import FLAT, assert_resumes
from tests.models import Decoder, fill_gradients, weights
from tests.planning import plan, refusal
from tests.runs import config

RISE = {"from": 0.1, "to": 0.5}
LEFT = {
    "linear": lambda p: 1 - p,
    "cosine": lambda p: (1 + math.cos(math.pi * p)) / 2,
    "sqrt": lambda p: 1 - math.sqrt(p),
    "power": lambda p: (1 - p) ** 2.5,
}


def seen(steps, key="lr", **block):
    """The default group's option in each step."""
    model = nn.Linear(2, 2)
    optimizer, found = build_optimizer(model, {"name": "sgd", "lr": 1.0} | block), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0][key])
        fill_gradients(model)
        optimizer.step()
    return found


VALUES = st.floats(0.01, 0.99)
PHASES = st.tuples(st.sampled_from([*LEFT, "exponential"]), st.none() | VALUES, VALUES, st.integers(0, 4))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(PHASES, min_size=1, max_size=4), st.integers(0, 4))
def test_each_phase_follows_its_formula_and_the_last_value_holds(phases, open_one):
    written, expected, end = [], [], 1.0
    for at, (name, first, last, steps) in enumerate(phases):
        start, end, steps = first or end, last, steps + (at == open_one)
        keys = {"name": name, "from": first, "to": last, "steps": None if at == open_one else steps}
        written.append(
            {k: v for k, v in keys.items() if v is not None} | ({"power": 2.5} if name == "power" else {})
        )
        for share in (taken / steps for taken in range(steps)):
            expected.append(
                end + (start - end) * LEFT[name](share) if name in LEFT else start * (end / start) ** share
            )
    found = seen(len(expected) + 2, schedule=written, total_steps=max(len(expected), 1))
    assert found == pytest.approx([*expected, end, end], rel=1e-12)


def test_a_curve_that_ends_by_itself_needs_no_length():
    assert seen(4, schedule=[{"from": 0, "to": 1, "steps": 2}, {"name": "constant"}]) == [0, 0.5, 1, 1]
    assert seen(3, schedule={"from": 0.5, "to": 1, "steps": 2}) == [0.5, 0.75, 1]


def test_shares_that_add_up_to_the_whole_fit_though_each_rounds_up():
    curve = [{"from": 0, "to": 1, "steps": "10%"}, {"to": 0, "steps": "90%"}]
    assert plan(schedule=curve, total_steps=25).warnings == ()


def test_a_stages_curve_spans_the_stage_and_a_rules_the_run():
    stages = [{"steps": 2, "schedule": {"to": 0}}, {"schedule": {"from": 0.5, "to": 1}}]
    assert seen(4, stages=stages, total_steps=4) == [1, 0.5, 0.5, 0.75]
    rule = {"ndim": "1-2", "schedule": {"to": 0}}
    assert seen(4, stages=stages, total_steps=4, param_groups=rule) == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("length", "size"), [("{}tok", {"tokens_per_step": 2**22}), ("{} samples", {"samples_per_step": 2**22})]
)
def test_tokens_and_samples(length, size):
    block = {
        "total_steps": length.format(2**32),
        "schedule": {"name": "linear", "warmup": length.format("8.4e6")},
    }
    recipe = plan(**block, **size).recipe
    assert (recipe["total_steps"], recipe["schedule"]["warmup"]) == (1024, 2)
    assert (
        build_optimizer(nn.Linear(2, 2), {"name": "sgd", "lr": 1} | block, **size).param_groups[0]["lr"]
        == 0.5
    )
    assert f"needs {next(iter(size))}" in refusal(**block)


def halving(step, total_steps):
    return 0.5**step


def falling(step, total_steps):
    return 1 - step / total_steps


def too_steep(step, total_steps):
    return 1 - 2 * step / total_steps


def test_a_function_is_a_schedule_and_survives_a_pickle():
    assert seen(3, schedule=f"{__name__}.halving") == [1, 0.5, 0.25]
    block = {"name": "sgd", "lr": 1, "schedule": f"{__name__}:falling", "total_steps": 4}
    twin = pickle.loads(pickle.dumps(build_optimizer(nn.Linear(2, 2), block)))
    twin.step()
    assert twin.param_groups[0]["lr"] == 0.75


@pytest.mark.parametrize(
    ("name", "curves"),
    [
        (
            "adamw",
            {
                "weight_decay": RISE,
                "betas": [RISE, 0.99],
                "eps": {"name": "exponential", "from": 1e-3, "to": 1e-6},
            },
        ),
        (
            "decoupled_lionw",
            {"weight_decay": {"from": 0, "to": 5e-4}, "betas": [0.9, [RISE | {"steps": 2}, {"to": 0.9}]]},
        ),
        ("sgd", {"momentum": {"from": 0, "to": 0.9}}),
        ("decoupled_sgdw", {"momentum": {"from": 0, "to": 0.9}}),
        ("pytorch_optimizer.Lamb", {"weight_decay": RISE}),
    ],
)
def test_an_arguments_curve_is_setting_it_in_the_loop_beside_an_outside_scheduler(name, curves):
    model, block = Decoder(1), {"name": name, "lr": 1e-2}
    twin, planned = copy.deepcopy(model), plan(**block, **curves, total_steps=6)
    values = {key: seen(6, key, **block, **curves, total_steps=6) for key in curves}
    assert all(len(set(each)) == 6 for each in values.values())
    assert all(planned.groups[0].options[key] == each[0] for key, each in values.items())
    ours, plain = build_optimizer(model, block | curves, total_steps=6), build_optimizer(twin, block)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in (ours, plain)]
    for step in range(6):
        plain.param_groups[0].update({key: each[step] for key, each in values.items()})
        for each, scheduler in zip((model, twin), schedulers, strict=True):
            fill_gradients(each, step)
            scheduler.optimizer.step()
            scheduler.step()
        ours.load_state_dict(ours.state_dict())
    torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=0)


def test_rules_inherit_a_curve_replace_it_and_fold_their_scales_into_it():
    rules = [
        {"role": "bias", "weight_decay": 0},
        {"role": "embedding", "optimizer": "decoupled_lionw"},
        {"role": "head", "lr_scale": 0.5},
    ]
    block = {
        "name": "decoupled_adamw",
        "weight_decay": {"from": 2e-4, "to": 4e-4, "steps": 1},
        "param_groups": rules,
    }
    optimizer = build_optimizer(Decoder(1), block | {"on_overlap": "merge", "monitor_every": 1})
    optimizer.step()
    decays = {group["name"]: group["weight_decay"] for group in optimizer.param_groups}
    assert decays == {"default": 4e-4, "bias": 0, "embedding": 4e-4, "head": 2e-4}
    assert step_stats(optimizer)["weight_decay/head"] == 1e-4


@pytest.mark.parametrize("options", [{}, FLAT])
def test_curves_resume_through_dcp_beside_stages(options, tmp_path):
    curves = {"betas": [RISE, 0.99], "eps": {"from": 1e-2, "to": 1e-4, "steps": "2ep"}}
    assert_resumes(config() | curves | {"total_steps": 20, "steps_per_epoch": 2}, tmp_path, **options)


def test_pickles_and_snapshots_hold_curves(tmp_path):
    block = {"name": "adamw", "total_steps": 4, "betas": [RISE, 0.9], "schedule": {"name": "sqrt", "to": 0}}
    data = pickle.dumps(build_optimizer(nn.Linear(2, 2), block))
    assert b"optfactory._" not in data
    (twin := pickle.loads(data)).step()
    assert (twin.param_groups[0]["lr"], twin.param_groups[0]["betas"]) == (5e-4, pytest.approx((0.2, 0.9)))
    assert pickle.loads(pickle.dumps(plan(**block))) == plan(**block)
    assert_plan_snapshot(plan(**block), tmp_path / "plan.json", update=True)
    with pytest.raises(AssertionError, match="group default: curves"):
        assert_plan_snapshot(plan(**block | {"betas": [RISE | {"to": 0.6}, 0.9]}), tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("block", "place", "words"),
    [
        ({"lr": RISE}, "lr", "schedule: [{from: 0"),
        ({"betas": [{"from": 0.9, "to": 1.5}, 0.99]}, "betas[0].to", "from 0 to 1"),
        ({"betas": [{"from": 0.9, "to": 1}, 0.99]}, "betas", "its curve reaches (1.0, 0.99)"),
        ({"betas": RISE}, "betas", "in place of one of them"),
        ({"weight_decay": {"to": 0.1}}, "weight_decay", "where it starts"),
        ({"name": "decoupled_muon", "ns_steps": {"from": 3, "to": 5}}, "ns_steps.from", "whole numbers"),
        (
            {"weight_decay": RISE, "param_groups": {"role": "head", "optimizer": "sgd"}},
            "param_groups",
            "cannot inherit",
        ),
        ({"weight_decay": RISE, "total_steps": None}, "weight_decay", "needs total_steps"),
        ({"schedule": [{"to": 0.5}, {"to": 0}]}, "schedule[1]", "steps: 10%"),
        ({"schedule": [{"to": 0.5, "steps": 60}, {"to": 0, "steps": 60}]}, "schedule", "take 120 steps"),
        ({"schedule": {"name": "cosine", "warmup": 5, "to": 0.1}}, "schedule.warmup", "each part as a phase"),
        ({"schedule": {"name": "exponential", "to": 0}}, "schedule", "above 0"),
        ({"schedule": {"name": "power", "to": 0}}, "schedule", "power: 2"),
        ({"name": "rmsprop", "momentum": {"from": 0, "to": 0.9}}, "momentum", "keep the curve above 0"),
        ({"schedule": "sqrt"}, "schedule", "each part as a phase"),
        ({"schedule": {"to": -1}}, "schedule.to", "0 or more"),
        ({"schedule": []}, "schedule", "at least one phase"),
        ({"schedule": "absent.function"}, "schedule", "cannot be imported"),
        ({"schedule": "torch.optim.lr_scheduler.StepLR"}, "schedule", "(step, total_steps)"),
        ({"schedule": f"{__name__}.too_steep"}, "schedule", "too_steep(99, 100) gives -0.98"),
        ({"schedule": f"{__name__}.falling", "total_steps": None}, "schedule", "needs total_steps"),
        (
            {"total_steps": 1e308, "schedule": {"name": "linear", "warmup": "50%"}},
            "total_steps",
            "up to 1e+19",
        ),
    ],
)
def test_bad_input_gets_its_place_and_a_fix(block, place, words):
    message = refusal(**{"total_steps": 100} | block)
    assert message.startswith(f"{place}: ")
    assert words in message


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ({"schedule": [{"from": 0, "to": 1, "steps": 5}, {"name": "cosine"}]}, "has no to"),
        ({"schedule": [{"steps": 5}, {"name": "constant", "to": 0.1}]}, "give it as from"),
        ({"schedule": [{"steps": 100}, {"to": 0}]}, "leave none"),
        ({"schedule": [{"from": 0, "steps": 10}, {"name": "cosine", "to": 0}]}, "0 throughout"),
        ({"name": "decoupled_adamw", "weight_decay": {"from": 0, "to": 0.4}}, "does not multiply"),
        ({"schedule": {"name": "step", "milestones": [12, 500, 25, 500]}, "total_steps": 30_000}, "30_000"),
    ],
)
def test_what_cannot_be_meant_warns(block, words):
    [warning] = plan(**{"total_steps": 100} | block).warnings
    assert words in warning


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("schedule: {name: step, milestones: [30,000, 60,000]}", "the comma before 000"),
        ("schedule: {name: constant, warmup: 1,000}", "thousands as 1_000"),
        ("total_steps: 1,000", "Write 1_000, with no comma"),
        ("total_steps: 1.000", "1_000 if that point separates thousands"),
        ("total_steps: 10.000ba", "10_000 if that point"),
    ],
)
def test_thousands_separators_are_named(text, words, write):
    assert words in refusal(write(f"name: adamw\n{text}"))


def test_litgpts_block_is_read(write):
    path = write("optimizer:\n  class_path: torch.optim.AdamW\n  init_args: {lr: 4e-4, betas: [0.9, 0.95]}\n")
    expected = {"name": "torch.optim.AdamW", "lr": 1e-3, "betas": [0.9, 0.95]}
    assert load_config(path, overrides=["optimizer.init_args.lr=1e-3"]) == expected
    assert load_config(path, write("optimizer: {init_args: {lr: 1e-3}}", "more.yaml")) == expected
    assert "under init_args too" in refusal({"class_path": "adamw", "lr": 1, "init_args": {"lr": 2}})


@pytest.mark.parametrize("name", ["sgd", "decoupled_sgdw"])
def test_a_momentum_that_starts_at_0_resumes_through_dcp(name, tmp_path):
    assert_resumes(
        {"name": name, "lr": 0.1, "momentum": {"from": 0, "to": 0.9, "steps": 5}}, tmp_path, cuts=(0, 1, 3)
    )


def test_an_argument_without_a_type_takes_a_curve():
    block = {"name": "transformers.Adafactor", "relative_step": False, "lr": 1e-3, "total_steps": 2}
    assert seen(2, "beta1", **block, beta1=RISE) == pytest.approx([0.1, 0.3])


def test_a_later_file_does_not_merge_a_named_schedule_with_a_phase(write):
    phase, named = {"name": "sqrt", "to": 0.1}, {"name": "cosine", "warmup": 5}
    for first, second, expected in [
        (phase, named, named),
        (named, phase, phase),
        (phase, {"to": 0.2}, phase | {"to": 0.2}),
        (named, {"name": "linear"}, named | {"name": "linear"}),
    ]:
        paths = write(f"name: adamw\nschedule: {first}"), write(f"schedule: {second}", "more.yaml")
        assert load_config(*paths)["schedule"] == expected
