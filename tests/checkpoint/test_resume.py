"""`load_state_dict` is an exact resume, or an error that changes nothing."""

import warnings

import pytest
import torch
from torch import nn

from optfactory import ConfigError, ConfigWarning, build_optimizer, current_stage, list_optimizers
from tests.models import Decoder, fill_gradients
from tests.runs import (
    STAGES,
    STEPS,
    Run,
    assert_equal,
    assert_same_weights,
    batch,
    config,
    loss_of,
    mixed_config,
    new_model,
    snapshot,
)
from tests.saving import through_file

OURS = ["decoupled_lionw", "decoupled_adamw", "decoupled_sgdw", "adalr_lion", "clip_lion", "lion"]
TORCH = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "asgd",
    "nadam",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
]
CONFIGS = {
    **{name: config(name) for name in OURS + TORCH},
    "momentum": config("sgd", momentum=0.9, dampening=0.5),
    "amsgrad": config("decoupled_adamw", amsgrad=True),
    "bf16_state": config("decoupled_adamw", state_dtype="bfloat16"),
    "fp32_state": config("decoupled_lionw", state_dtype="float32"),
    "accumulator": config("adagrad", initial_accumulator_value=0.5),
    "mixed": mixed_config("muon" if "muon" in list_optimizers() else "nadam"),
}


IN_BFLOAT16 = [*OURS, "fp32_state", "adam", "asgd", "nadam", "mixed"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in CONFIGS] + [(name, torch.bfloat16) for name in IN_BFLOAT16],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:torch's ASGD steps bfloat16 weights")
def test_a_run_cut_at_every_step_goes_on_bit_for_bit(name, dtype):
    unbroken, run = Run(CONFIGS[name], new_model(dtype)).until(STEPS), Run(CONFIGS[name], new_model(dtype))
    for step in range(STEPS):
        run = Run(CONFIGS[name], new_model(dtype)).load(run.save()).until(step + 1)
    assert_same_weights(run, unbroken)
    assert snapshot(run)[0]["state"] == snapshot(unbroken)[0]["state"]


def test_tied_weights_resume():
    cfg = config(stages=[{"steps": 2, "train_only": "layers"}, {"warmup_steps": 3}])
    run = Run(cfg, new_model(tied=True))
    resumed = Run(cfg, new_model(tied=True)).load(run.until(3).save())
    assert_same_weights(resumed.until(STEPS), run.until(STEPS))


def test_a_live_optimizer_rolls_back_to_an_earlier_stage():
    run = Run(config()).until(1)
    early, before = run.save(), snapshot(run)
    assert snapshot(run.until(STEPS).load(early)) == before


def sparse_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(32, 32, sparse=True))


@pytest.mark.parametrize(("name", "make"), [("lbfgs", new_model), ("sparseadam", sparse_model)])
def test_optimizers_that_need_a_closure_or_sparse_gradients_resume(name, make):
    def train(run, steps):
        for step in steps:

            def closure(step=step):
                run.optimizer.zero_grad()
                loss = loss_of(run.model, batch(step))
                loss.backward()
                return loss

            run.optimizer.step(closure)
        return run

    cfg = {"name": name, "lr": 0.1} | ({"max_iter": 3} if name == "lbfgs" else {})
    run = train(Run(cfg, make()), range(2))
    resumed = Run(cfg, make()).load(run.save())
    assert_same_weights(train(resumed, range(2, 4)), train(run, range(2, 4)))


def test_state_goes_by_name_when_the_model_defines_its_parts_in_another_order():
    def make(order):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in order})
        return model, build_optimizer(model, {"name": "adamw"})

    (model, optimizer), (other, loaded) = make("ab"), make("ba")
    fill_gradients(model)
    optimizer.step()
    loaded.load_state_dict(through_file(optimizer.state_dict()))
    for name, param in other.named_parameters():
        assert_equal(loaded.state[param], optimizer.state[model.get_parameter(name)])


def test_a_state_without_names_loads_by_position():
    model = new_model()
    plain = torch.optim.AdamW(model.parameters())
    fill_gradients(model)
    plain.step()
    ours = build_optimizer(model, {"name": "adamw"})
    ours.load_state_dict(through_file(plain.state_dict()))
    assert_equal(ours.state_dict()["state"], plain.state_dict()["state"])
    assert ours.param_groups[0]["name"] == "default"
    with pytest.raises(ConfigError, match=r"its groups hold \[28\] parameters.*\n.*no names"):
        Run(config()).optimizer.load_state_dict(plain.state_dict())


def test_a_group_that_the_user_added_trains_and_resumes():
    def make():
        run = Run(config())
        run.model.extra = nn.Linear(2, 2)
        run.optimizer.add_param_group({"params": list(run.model.extra.named_parameters("extra")), "lr": 0.5})
        return run

    def train(run, steps):
        for step in steps:
            fill_gradients(run.model, step)
            run.optimizer.step()
        return run

    run = train(make(), range(3))
    resumed = make().load(run.save())
    assert resumed.model.extra.weight in resumed.optimizer.state
    assert_same_weights(train(resumed, range(3, STEPS)), train(run, range(3, STEPS)))


def test_two_parameters_of_one_name_are_refused():
    run = Run({"name": "adamw"})
    run.optimizer.add_param_group({"params": [("output.weight", nn.Parameter(torch.ones(1)))]})
    with pytest.raises(ConfigError, match=r"several parameters are called output\.weight"):
        run.optimizer.load_state_dict(run.optimizer.state_dict())


def test_saved_settings_win_with_a_warning():
    saved = Run(config(weight_decay=0.5)).until(3).save()
    with pytest.warns(
        ConfigWarning, match=r"default: lr is 0.01, not 0.3, default: weight_decay is 0.5, not 0.01"
    ):
        resumed = Run(config(lr=0.3)).load(saved)
    assert_same_weights(resumed.until(STEPS), Run(config(weight_decay=0.5)).until(STEPS))


@pytest.mark.parametrize("name", ["adamw", "decoupled_lionw"])
@pytest.mark.parametrize("has_scheduler_at_load", [True, False])
def test_what_a_cycling_scheduler_moved_is_no_change_of_settings(name, has_scheduler_at_load):
    def cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.05], total_steps=10)

    optimizer, resumed = (build_optimizer(new_model(), config(name)) for _ in range(2))
    scheduler = cycle(optimizer)
    optimizer.step()
    scheduler.step()
    if has_scheduler_at_load:
        cycle(resumed)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        resumed.load_state_dict(optimizer.state_dict())
    assert resumed.param_groups[1]["betas"] == optimizer.param_groups[1]["betas"]


def test_a_stage_that_the_config_has_shortened_ends_on_loading():
    saved = Run(config()).until(4).save()
    shorter = [STAGES[0], {**STAGES[1], "steps": 2, "warmup_steps": 2}, STAGES[2]]
    assert current_stage(Run(config(stages=shorter)).load(saved).optimizer) == "full"


def test_stages_on_one_side_only_are_warned_of():
    with pytest.warns(ConfigWarning, match="saved in stage 'tune', but the config has no stages"):
        Run(config(stages=[])).load(Run(config()).until(3).save())
    with pytest.warns(ConfigWarning, match="it has no stage, so the run goes on in 'align'"):
        Run(config()).load(Run(config(stages=[])).until(3).save())


def last_state(saved):
    return saved["state"][max(saved["state"])]


def first_group(saved):
    return saved["param_groups"][0]


DAMAGE = {
    "state of .* is missing": lambda saved: saved["state"].popitem(),
    "state of .* lacks exp_avg_sq": lambda saved: last_state(saved).pop("exp_avg_sq"),
    "has momentum_buffer": lambda saved: last_state(saved).update(momentum_buffer=torch.ones(8)),
    r"exp_avg is \(1,\), where \(8,\) is needed": lambda saved: last_state(saved).update(
        exp_avg=torch.ones(1)
    ),
    "exp_avg is a str": lambda saved: last_state(saved).update(exp_avg="ones"),
    "step is a str": lambda saved: last_state(saved).update(step="three"),
    "not a mapping": lambda saved: saved["state"].update({0: 1}),
    "of no group": lambda saved: saved["param_groups"].pop(),
    "expected 'state' and 'param_groups'": lambda saved: saved.pop("state"),
    "does not list its parameters": lambda saved: first_group(saved).pop("params"),
    "list a parameter twice": lambda saved: first_group(saved)["params"].append(0),
    "not one name for each": lambda saved: first_group(saved)["param_names"].pop(),
    "a group lacks betas": lambda saved: first_group(saved).pop("betas"),
    "lr is 'fast'": lambda saved: first_group(saved).update(lr="fast"),
    "stage_step is a str": lambda saved: first_group(saved).update(stage_step="1"),
    "there is no stage 'polish'": lambda saved: first_group(saved).update(stage="polish"),
}


@pytest.mark.parametrize("name", ["adamw", "decoupled_adamw"])
@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_state_is_an_error_that_changes_nothing(name, message):
    saved, run = Run(config(name)).until(6).save()["optimizer"], Run(config(name)).until(1)
    before = snapshot(run)
    DAMAGE[message](saved)
    with pytest.raises(ConfigError, match=message):
        run.optimizer.load_state_dict(saved)
    assert snapshot(run) == before


@pytest.mark.parametrize(
    ("cfg", "make", "message"),
    [
        (config("decoupled_lionw"), new_model, "saved by decoupled_lionw, and is now under adamw"),
        (config(param_groups=[]), new_model, "(?s)laid out otherwise.*load_optimizer_state"),
        (config(drop_frozen=True), new_model, r"it lacks norm\.weight"),
        (config(), lambda: Decoder(depth=3), r"it has layers\.2"),
        (config(), lambda: Decoder(depth=2, width=16), "has the wrong shape"),
    ],
)
def test_another_runs_state_is_an_error_that_changes_nothing(cfg, make, message):
    run = Run(config()).until(1)
    before = snapshot(run)
    with pytest.raises(ConfigError, match=message):
        run.optimizer.load_state_dict(Run(cfg, make()).until(3).save()["optimizer"])
    assert snapshot(run) == before


def test_a_whole_checkpoint_is_told_from_an_optimizers():
    run = Run(config())
    with pytest.raises(ConfigError, match="found model, optimizer, scheduler"):
        run.optimizer.load_state_dict(run.save())


@pytest.mark.parametrize(
    "damage",
    [
        lambda group, state: group.pop("stage_step"),
        lambda group, state: group.update(stage_step=-5),
        lambda group, state: group.update(lr=float("nan")),
        lambda group, state: group.update(betas=(0.9,)),
        lambda group, state: state.update(step=-1),
        lambda group, state: state.update(step=torch.ones(3)),
    ],
)
@pytest.mark.parametrize("name", ["adamw", "decoupled_adamw"])
def test_impossible_values_are_refused(name, damage):
    saved = through_file(Run(config(name)).until(1).optimizer.state_dict())
    damage(saved["param_groups"][0], next(iter(saved["state"].values())))
    with pytest.raises(ConfigError, match="optimizer checkpoint"):
        Run(config(name)).optimizer.load_state_dict(saved)


def test_torchs_adamw_is_foreign_to_the_decoupled_one():
    saved = torch.optim.AdamW(new_model().parameters()).state_dict()
    with pytest.raises(ConfigError, match="weight_decay means something else"):
        build_optimizer(new_model(), "decoupled_adamw").load_state_dict(saved)


@pytest.mark.parametrize("name", ["adamw", "decoupled_lionw", "optimi.Lion"])
def test_what_a_user_keeps_in_the_state_survives(name):
    run, extra = (
        Run(config(name)).until(6),
        {"ema": torch.ones(3), "sum": torch.ones(2).long(), "tag": "kept"},
    )
    run.optimizer.state[run.model.output.weight].update(extra)
    resumed = Run(config(name)).load(run.save())
    state = resumed.optimizer.state[resumed.model.output.weight]
    assert state["tag"] == "kept"
    assert_equal([state["ema"], state["sum"]], [extra["ema"], extra["sum"]])


def test_what_a_user_keeps_in_the_state_survives_before_the_parameters_first_step():
    run = Run(config("decoupled_adamw"))
    run.optimizer.state[run.model.output.weight]["tag"] = "kept"
    resumed = Run(config("decoupled_adamw")).load(run.save())
    assert_same_weights(resumed.until(STEPS), Run(config("decoupled_adamw")).until(STEPS))
    assert resumed.optimizer.state[resumed.model.output.weight]["tag"] == "kept"


def test_state_that_an_option_changed_in_the_run_has_left_behind_is_no_damage():
    run = Run({"name": "sgd", "momentum": 0.9}).until(1)
    run.optimizer.param_groups[0]["momentum"] = 0
    with pytest.warns(ConfigWarning, match="momentum is 0, not 0.9"):
        resumed = Run({"name": "sgd", "momentum": 0.9}).load(run.save())
    assert_same_weights(resumed.until(3), run.until(3))


def test_known_algorithms_need_no_record():
    groups = Run(CONFIGS["mixed"]).until(3).optimizer.state_dict()["param_groups"]
    assert {mark for group in groups for mark in group["has_state"]} == {"0", "1"}


def test_users_hooks_stand_outside_our_checks():
    run, resumed, stages = Run(config()).until(3), Run(config()), []
    run.optimizer.register_state_dict_post_hook(lambda _, saved: {"packed": saved})
    resumed.optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["packed"])
    resumed.optimizer.register_load_state_dict_post_hook(lambda loaded: stages.append(current_stage(loaded)))
    assert_same_weights(resumed.load(run.save()).until(STEPS), run.until(STEPS))
    assert stages == ["tune"]


def test_another_librarys_checkpoint_is_left_as_it_was_and_a_changed_config_is_named():
    cfg = {"name": "optimi.AdamW", "lr": 1e-2}
    saved = Run(cfg).until(2).save()["optimizer"]
    with pytest.warns(ConfigWarning, match=r"win\. default: eps is 1e-06, not 0\.1\.\n"):
        Run(cfg | {"eps": 0.1}).optimizer.load_state_dict(saved)
    assert saved["param_groups"][0]["step"] == 2
    with pytest.raises(ConfigError, match="has the wrong shape"):
        Run(cfg, Decoder(depth=2, width=16)).optimizer.load_state_dict(saved)
    saved["param_groups"][0]["has_state"] = saved["param_groups"][0]["has_state"][:-3]
    with pytest.raises(ConfigError, match="has_state of group 'default' is damaged"):
        Run(cfg).optimizer.load_state_dict(saved)
