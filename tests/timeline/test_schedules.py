"""Schedules, stage rates and gradual unfreezing."""

import copy
import math
import pickle

import pytest
import torch
from torch.optim import lr_scheduler

from optfactory import (
    ConfigError,
    ConfigWarning,
    build_optimizer,
    current_stage,
    load_optimizer_state,
    plan_optimizer,
    register_optimizer,
    set_stage,
)
from tests.models import Decoder, fill_gradients, frozen_names, two_towers, weights
from tests.planning import names, plan, refusal
from tests.runs import new_model
from tests.saving import through_file


def rates(steps, group=0, name="sgd", **block):
    optimizer, seen = build_optimizer(new_model(), {"name": name, "lr": 1, **block}), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[group]["lr"])
        optimizer.step()
    return pytest.approx(seen)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [1, 1, 1, 1, 1, 1]),
        ({"name": "constant", "warmup": "75%"}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ("Linear", [1, 0.75, 0.5, 0.25, 0, 0]),
        ({"name": "linear", "warmup": 4}, [0.25, 0.5, 0.75, 1, 0, 0]),
        ({"name": "cosine", "warmup": 1, "floor": "1/5"}, [1, 1, 0.8, 0.4, 0.2, 0.2]),
        ({"name": "wsd", "decay": "1ep"}, [1, 1, 1, 0.5, 0, 0]),
        ("wsd", [1, 1, 1, 1, 0, 0]),
        ({"name": "inverse_sqrt", "warmup": "2ba"}, [0.5, 1, *(math.sqrt(2 / n) for n in range(3, 7))]),
        ({"name": "step", "milestones": [3, "0.25dur"], "gamma": 0.5}, [1, 0.5, 0.5, 0.25, 0.25, 0.25]),
    ],
)
@pytest.mark.filterwarnings("ignore:total_steps is 4, and this is step 5")
def test_each_shape_of_schedule_gives_its_rates(schedule, expected):
    assert rates(6, schedule=schedule, total_steps="2ep", steps_per_epoch=2) == expected


def test_a_stages_schedule_spans_it_and_a_rules_wins_over_both():
    block = {
        "total_steps": 10,
        "schedule": {"name": "constant", "warmup": 10},
        "stages": [
            {"steps": 2, "schedule": "linear", "lr_scale": 10},
            {"steps": "40%"},
            {"schedule": "linear"},
        ],
        "param_groups": [{"role": "bias", "lr_scale": 0.5, "schedule": "constant"}],
    }
    assert rates(10, **block) == [10, 5, 0.3, 0.4, 0.5, 0.6, 1, 0.75, 0.5, 0.25]
    assert rates(4, group=1, **block) == [5, 5, 0.5, 0.5]


def test_a_stage_that_set_stage_starts_spans_the_rest_of_the_run():
    cfg = {"name": "sgd", "lr": 1, "stages": [{}, {"name": "end", "schedule": "linear"}]}
    optimizer = build_optimizer(new_model(), cfg, total_steps=6)
    optimizer.step(), optimizer.step()
    set_stage(optimizer, "end")
    optimizer.step()
    assert optimizer.param_groups[0]["lr"] == 0.75


def test_decoupled_decay_follows_the_schedule():
    model = new_model(torch.float64)
    cfg = {
        "name": "decoupled_sgdw",
        "lr": 1,
        "weight_decay": 4e-4,
        "schedule": {"name": "constant", "warmup": 4},
    }
    model.norm.weight.grad = torch.zeros_like(model.norm.weight)
    build_optimizer(model, cfg).step()
    assert model.norm.weight[0].item() == pytest.approx(1 - 1e-4, abs=1e-9)


def moves(optimizer, model, steps, scheduler=None, name="norm.weight"):
    found = []
    for _ in range(steps):
        before = weights(model)
        for param in model.parameters():
            param.grad = torch.ones_like(param) if param.requires_grad else None
        optimizer.step()
        found.append((before[name] - model.get_parameter(name)).mean().item())
        if scheduler:
            scheduler.step()
    return pytest.approx(found)


@pytest.mark.parametrize(
    "make", [lambda o: lr_scheduler.LambdaLR(o, lambda _: 1), lambda o: lr_scheduler.StepLR(o, 99)]
)
def test_a_scheduler_that_holds_the_rate_changes_nothing(make):
    model = new_model(torch.float64)
    optimizer = build_optimizer(
        model, {"name": "sgd", "lr": 1, "schedule": {"name": "linear", "warmup": 2}}, total_steps=4
    )
    assert moves(optimizer, model, 4, make(optimizer)) == [0.5, 1, 1, 0.5]


def test_a_scheduler_that_moves_the_rate_is_an_error_before_a_weight_moves():
    model = new_model()
    optimizer = build_optimizer(model, {"name": "sgd", "lr": 1, "schedule": "constant"})
    assert moves(optimizer, model, 1, lr_scheduler.ExponentialLR(optimizer, 0.5)) == [1]
    before = weights(model)
    with pytest.raises(RuntimeError, match=r"changed that to 0\.5\. A run has one schedule"):
        optimizer.step()
    torch.testing.assert_close(weights(model), before)


def test_without_a_schedule_a_stages_scale_multiplies_any_scheduler():
    model = new_model(torch.float64)
    optimizer = build_optimizer(model, {"name": "sgd", "lr": 1, "stages": [{"steps": 2, "lr_scale": 10}, {}]})
    assert moves(optimizer, model, 3, lr_scheduler.ExponentialLR(optimizer, 0.5)) == [10, 5, 0.25]


def test_blocks_join_from_the_top_and_each_warms_up():
    model = Decoder(3).double()
    cfg = {"name": "sgd", "lr": 1, "stages": [{"unfreeze_every": 2, "warmup_steps": 2}]}
    assert set(plan_optimizer(model, cfg).frozen) == names(r"tok_|layers\.[01]", model)
    optimizer = build_optimizer(model, cfg)
    assert frozen_names(model) == names(r"tok_|layers\.[01]", model)
    assert moves(optimizer, model, 6, name="layers.0.ln_2.bias") == [0, 0, 0, 0, 0.5, 1]
    assert moves(optimizer, model, 3, name="tok_embeddings.weight") == [0.5, 1, 1]


def test_only_new_blocks_take_turns_and_what_lies_between_goes_with_the_next():
    model, seen = two_towers(), []
    stages = [{"steps": 1, "train_only": {"modules": "decoder", "layers": "1-3"}}, {"unfreeze_every": 1}]
    optimizer = build_optimizer(model, {"name": "sgd", "stages": stages})
    for _ in range(5):
        optimizer.step()
        seen.append(frozen_names(model))
    waiting = ["^vision", r"^vision\.(patch|blocks\.[01])", r"^vision\.(patch|blocks\.0)", r"^vision\.patch"]
    assert seen == [*(names(regex, model) for regex in waiting), set()]


WSD = {"name": "adamw", "lr": 1, "schedule": {"name": "wsd", "decay": 2}}


def after(steps, cfg, **length):
    model = new_model()
    optimizer = build_optimizer(model, cfg, **length)
    for step in range(steps):
        fill_gradients(model, step)
        optimizer.step()
    return optimizer


def test_a_resume_with_a_longer_run_goes_on_under_it_and_says_so():
    saved, longer = through_file(after(5, WSD, total_steps=6).state_dict()), after(0, WSD, total_steps=20)
    assert saved["param_groups"][0]["lr"] == 0.5
    with pytest.warns(ConfigWarning, match=r"(?s)was 'wsd over 6 steps.*'wsd over 20 steps.*from step 5"):
        longer.load_state_dict(saved)
    assert (longer.param_groups[0]["lr"], longer.param_groups[0]["run_step"]) == (1, 5)


def test_a_schedule_on_one_side_only():
    plain = {"name": "adamw", "lr": 1}
    gaining, losing = after(0, WSD, total_steps=6), after(0, plain)
    with pytest.warns(ConfigWarning, match="(?s)was 'none'.*from step 5"):
        gaining.load_state_dict(after(5, plain).state_dict())
    with pytest.warns(ConfigWarning, match="the config's is 'none'"):
        losing.load_state_dict(after(5, WSD, total_steps=6).state_dict())
    assert [optimizer.param_groups[0]["lr"] for optimizer in (gaining, losing)] == [0.5, 1]
    assert "run_step" not in losing.param_groups[0]


def test_loading_by_name_keeps_the_count_and_warns_if_the_schedule_is_over():
    saved, optimizer = after(5, WSD, total_steps=9).state_dict(), after(0, WSD | {"lr": 2}, total_steps=6)
    with pytest.warns(ConfigWarning, match="goes on from step 5"):
        load_optimizer_state(optimizer, saved)
    assert optimizer.param_groups[0]["lr"] == 1
    with pytest.warns(ConfigWarning, match="already over"):
        load_optimizer_state(after(0, WSD, total_steps=4), saved)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_keeps_the_schedule(duplicate):
    twin = duplicate(after(4, WSD | {"stages": [{"steps": 5, "unfreeze_every": 1}, {}]}, total_steps=6))
    twin.step()
    assert (twin.param_groups[0]["lr"], current_stage(twin)) == (0.5, "stage_1")
    assert b"optfactory._" not in pickle.dumps(twin)


@pytest.mark.parametrize(
    ("block", "place", "fix"),
    [
        (
            {"total_steps": 10, "schedule": {"name": "cosine", "warmup": 11}},
            "schedule.warmup: ",
            "Shorten it",
        ),
        ({"total_steps": 10, "stages": [{"warmup_steps": 11}]}, "stages[0].warmup_steps: ", "Shorten it"),
        (
            {"stages": [{"steps": 3, "schedule": {"name": "linear", "warmup": 4}}]},
            "schedule.warmup",
            "the stage has only 3",
        ),
        ({"schedule": {"name": "constant", "warmup": "5%"}}, "schedule.warmup: ", "Set total_steps"),
        ({"stages": [{"steps": "1ep"}]}, "stages[0].steps: ", "Set steps_per_epoch"),
        ({"schedule": "cosine"}, "schedule: ", "Set total_steps"),
        (
            {"total_steps": 10, "stages": [{"steps": "100%"}, {}]},
            "stages[1]: this stage never starts",
            "Shorten",
        ),
        ({"total_steps": "50%"}, "total_steps: ", "Give steps or epochs"),
        ({"schedule": {"name": "constant", "floor": 2}}, "schedule.floor: ", "a share of each group's rate"),
        ({"schedule": {"name": "constant", "warmup": 0.02}}, "schedule.warmup: ", "write 2%"),
        ({"schedule": {"name": "constant", "warmup": "100sec"}}, "schedule.warmup: ", "Give steps"),
        ({"schedule": {"name": "constant", "decay": 2}}, "schedule.decay: ", "for the wsd schedule"),
        (
            {"schedule": {"name": "constant", "warmup_steps": 2}},
            "schedule.warmup_steps",
            "Did you mean 'warmup'",
        ),
        ({"schedule": "cosin"}, "schedule: ", "Did you mean 'cosine'"),
        ({"schedule": "step"}, "schedule: ", "milestones: ["),
        ({"scheduler": {"name": "cosine"}}, "scheduler: ", "Write schedule"),
        ({"max_grad_norm": 1}, "max_grad_norm: ", "Write clip_grad_norm"),
        ({"clip_grad_norm": 0}, "clip_grad_norm: ", "write null"),
        ({"lr": "1/0"}, "lr: ", "divides by zero"),
        (
            {"param_groups": [{"ndim": 1, "clip_grad_norm": 1}]},
            "param_groups[0].clip_grad_norm",
            "at the top",
        ),
    ],
)
def test_bad_input_gets_its_place_and_a_fix(block, place, fix):
    message = refusal(**block)
    assert place in message
    assert fix in message


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ({"stages": [{"steps": 5, "unfreeze_every": 2}, {}]}, "before 10 of its 13 parts join"),
        ({"stages": [{"train_only": "output", "unfreeze_every": 2}]}, "no turns to take"),
        ({"total_steps": 9, "schedule": {"name": "step", "milestones": 9}}, "before the last milestone"),
        ({"total_steps": 9, "schedule": {"name": "wsd", "warmup": 5, "decay": 5}}, "before the warm-up ends"),
    ],
)
def test_what_cannot_be_meant_is_warned_of(block, words):
    (warning,) = plan(**block).warnings
    assert words in warning


def test_a_fraction_of_two_variables_is_a_scale():
    rule = {"role": "matrix", "lr_scale": "${base_width}/${width}"}
    cfg = {"base_width": 256, "width": 1024, "optimizer": {"name": "adamw", "lr": 1, "param_groups": [rule]}}
    assert plan_optimizer(Decoder(1), cfg).groups[1].options["lr"] == 0.25


def test_the_same_names_in_a_class_or_beside_the_block_are_theirs():
    @register_optimizer("own_schedule")
    class OwnSchedule(torch.optim.Optimizer):
        def __init__(self, params, schedule: str = "", total_steps: int = 0):
            super().__init__(params, {"schedule": schedule, "total_steps": total_steps})

    found = plan(
        name="own_schedule", schedule="mine", total_steps=5, param_groups=[{"ndim": 1, "schedule": "other"}]
    )
    assert ([group.options["schedule"] for group in found.groups], found.recipe) == (["mine", "other"], {})
    beside = plan_optimizer(Decoder(1), {"schedule": "x", "clip_grad_norm": 1, "optimizer": {"name": "sgd"}})
    assert (beside.warnings, beside.recipe) == ((), {})


def test_a_longer_run_says_so_if_blocks_lose_their_turn():
    cfg = {"name": "adamw", "stages": [{"unfreeze_every": "10%"}]}
    short, same, long = (build_optimizer(Decoder(3), cfg, total_steps=total) for total in (10, 10, 100))
    for _ in range(3):
        for param in short.param_groups[0]["params"]:
            param.grad = torch.ones_like(param) if param.requires_grad else None
        short.step()
    same.load_state_dict(short.state_dict())
    with pytest.warns(ConfigWarning, match=r"layers\.0.* are frozen again"):
        long.load_state_dict(short.state_dict())


def test_another_librarys_word_for_the_floor_is_pointed_to_it():
    with pytest.raises(ConfigError, match="Write floor"):
        build_optimizer(
            torch.nn.Linear(2, 2), {"name": "sgd", "schedule": {"name": "cosine", "min_lr": 1e-6}}
        )
