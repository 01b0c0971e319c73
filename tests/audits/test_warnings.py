import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, CyclicLR, LambdaLR, OneCycleLR
from torch.utils.checkpoint import checkpoint

from optfactory import ConfigWarning, build_optimizer, plan_optimizer, set_stage
from tests.models import fill_gradients
from tests.runs import batch, config, loss_of, mixed_config, new_model

RATES = {"name": "sgd", "lr": 0.1, "param_groups": [{"name": "slow", "role": "bias", "lr_scale": 0.5}]}


def warnings_in(optimizer, steps, after_step=lambda: None):
    """The step of each warning, with its text."""
    found = []
    for step in range(steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConfigWarning)
            optimizer.step()
        found += [(step, str(warning.message)) for warning in caught]
        after_step()
    return found


@pytest.mark.parametrize("schedule", [lambda o: OneCycleLR(o, 0.1, 300), lambda o: CyclicLR(o, 0.01, 0.1)])
def test_a_scheduler_that_wipes_out_the_rates_is_warned_of_once(schedule):
    optimizer = build_optimizer(new_model(), RATES)
    ((step, text),) = warnings_in(optimizer, 250, schedule(optimizer).step)
    assert step <= 1
    assert "(default 0.1, slow 0.05)" in text


def test_a_loop_that_starts_to_set_one_rate_later_is_warned_of():
    optimizer = build_optimizer(new_model(), RATES)
    assert not warnings_in(optimizer, 50)
    for group in optimizer.param_groups:
        group["lr"] = 0.3
    ((step, text),) = warnings_in(optimizer, 400)
    assert step <= 100
    assert "All groups now have lr 0.3" in text


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: OneCycleLR(o, [0.1, 0.05], 300),
        lambda o: LambdaLR(o, lambda step: max(step - 3, 0)),
        lambda o: CosineAnnealingLR(o, 100),
        lambda o: CosineAnnealingLR(o, 4),
        lambda o: CyclicLR(o, 0.001, [0.1, 0.05]),
    ],
    ids=["a rate a group", "from zero", "down to zero", "often at zero", "from one base"],
)
def test_schedulers_that_keep_the_rates_apart_get_no_warning(schedule):
    optimizer = build_optimizer(new_model(), RATES)
    assert not warnings_in(optimizer, 250, schedule(optimizer).step)


def test_a_parameter_added_after_the_build_is_warned_of_once_at_the_first_step():
    model = new_model()
    optimizer = build_optimizer(model, RATES)
    model.adapter = nn.Linear(1, 1)
    ((step, text),) = warnings_in(optimizer, 250)
    assert step == 0
    assert "in no group, so they will not train: adapter.weight, adapter.bias." in text


def test_a_dropped_parameter_that_is_unfrozen_later_is_warned_of_within_100_steps():
    model = new_model()
    optimizer = build_optimizer(model, RATES | {"disable_grad": "output", "drop_frozen": True})
    assert not warnings_in(optimizer, 20)
    model.output.requires_grad_(True)
    ((step, text),) = warnings_in(optimizer, 250)
    assert step < 100
    assert "output.weight" in text


def test_the_steady_step_does_not_walk_the_model():
    model, walks = new_model(), []
    optimizer = build_optimizer(model, config())
    warnings_in(optimizer, 10)
    walk = model.named_modules
    model.named_modules = lambda *args, **kwargs: walks.append(1) or walk(*args, **kwargs)
    warnings_in(optimizer, 300)
    assert len(walks) == 3


def materialized():
    with torch.device("meta"):
        model = new_model()
    return model, lambda: model.to_empty(device="cpu")


def assigned():
    model = new_model()
    return model, lambda: model.load_state_dict(new_model().state_dict(), assign=True)


@pytest.mark.parametrize("make", [materialized, assigned])
@pytest.mark.parametrize("cfg", [RATES, config()])
def test_parameters_replaced_after_the_build_stop_the_first_step(make, cfg):
    model, replace = make()
    optimizer = build_optimizer(model, cfg)
    replace()
    with pytest.raises(RuntimeError, match=r"no longer uses.*to_empty"):
        optimizer.step(lambda: loss_of(model, batch(0)).backward())


def test_master_weights_in_place_of_the_models_are_fine():
    model = new_model()
    optimizer = build_optimizer(model, RATES)
    for group in optimizer.param_groups:
        group["params"] = [nn.Parameter(param.detach().double()) for param in group["params"]]
        fill_gradients(nn.ParameterList(group["params"]))
    assert not warnings_in(optimizer, 2)


def test_stages_refuse_groups_that_have_been_flattened():
    optimizer = build_optimizer(new_model(), config())
    optimizer.param_groups[0]["params"] = [nn.Parameter(torch.zeros(9))]
    with pytest.raises(RuntimeError, match="use_orig_params=True"):
        optimizer.step()


def test_a_group_at_a_rate_of_zero_that_gets_one_is_warned_of():
    optimizer = build_optimizer(new_model(), RATES | {"param_groups": [{"role": "bias", "lr": 0}]})
    ((step, text),) = warnings_in(optimizer, 3, OneCycleLR(optimizer, 0.1, 300).step)
    assert step == 0
    assert "bias 0" in text


@pytest.mark.parametrize(("decay", "expected"), [(5e-4, ["by 0.9875"]), (1e-5, [])])
def test_one_cycle_that_makes_decoupled_decay_high_is_warned_of(decay, expected):
    optimizer = build_optimizer(new_model(), {"name": "decoupled_adamw", "weight_decay": decay})
    found = warnings_in(optimizer, 9, OneCycleLR(optimizer, 0.1, 300).step)
    assert len(found) == len(expected)
    assert all(words in text for words, (_, text) in zip(expected, found, strict=True))


def trained_with_warnings(model, optimizer, steps, after_step=lambda: None, loss=loss_of):
    """The text of each warning in a real loop."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConfigWarning)
        for step in range(steps):
            loss(model, batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step()
    return [str(warning.message) for warning in caught if warning.category is ConfigWarning]


@pytest.mark.parametrize("length", [4, 100])
def test_a_floor_that_evens_out_the_rates_is_warned_of(length):
    optimizer = build_optimizer(new_model(), RATES)
    ((step, text),) = warnings_in(optimizer, 250, CosineAnnealingLR(optimizer, length, eta_min=0.01).step)
    assert step < 100
    assert "slow (layers.0.attention.wq.bias" in text
    assert "eta_min" in text


def test_a_callback_that_rewrites_one_group_is_warned_of():
    optimizer = build_optimizer(new_model(), RATES)
    assert not warnings_in(optimizer, 130)
    optimizer.param_groups[-1]["lr"] = 1e-4
    ((step, text),) = warnings_in(optimizer, 250)
    assert step < 100
    assert "has lr 0.0001 where the config gives 0.05" in text


def test_rates_that_a_checkpoint_brought_are_the_plan_from_then_on():
    other = build_optimizer(
        new_model(), RATES | {"param_groups": [{"name": "slow", "role": "bias", "lr": 1}]}
    )
    optimizer = build_optimizer(new_model(), RATES)
    with pytest.warns(ConfigWarning, match="settings differ"):
        optimizer.load_state_dict(other.state_dict())
    assert not warnings_in(optimizer, 110)


@pytest.mark.parametrize(
    "cfg", [RATES | {"disable_grad": "output"}, config(stages=[{"disable_grad": "output"}, {}])]
)
def test_a_frozen_parameter_that_other_code_unfreezes_is_warned_of(cfg):
    model = new_model()
    optimizer = build_optimizer(model, cfg)
    assert not trained_with_warnings(model, optimizer, 7)
    model.output.requires_grad_(True)
    (text,) = trained_with_warnings(model, optimizer, 100)
    assert "frozen in the plan, but are training: output.weight." in text


def checkpointed(is_reentrant):
    def loss(model, tokens):
        x = model.tok_embeddings(tokens)
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=is_reentrant)
        return model.output(x).square().mean()

    return loss


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_blocks_that_no_gradient_reaches_are_warned_of(is_reentrant):
    model = new_model()
    optimizer = build_optimizer(model, RATES | {"frozen_modules": "tok_embeddings"})
    found = trained_with_warnings(model, optimizer, 100, loss=checkpointed(is_reentrant))
    assert len(found) == is_reentrant
    assert all("layers.{0-1}" in text and "use_reentrant=False" in text for text in found)


def test_a_block_that_is_mostly_dropped_gets_no_warning():
    model, calls = new_model(), itertools.count(1)

    def loss(model, tokens):
        x = model.layers[0](model.tok_embeddings(tokens))
        return model.output(x if next(calls) % 40 else model.layers[1](x)).square().mean()

    assert not trained_with_warnings(model, build_optimizer(model, RATES), 210, loss=loss)


@pytest.mark.parametrize("bad_step", [0, 30])
def test_a_moment_that_is_not_finite_is_warned_of(bad_step):
    model = new_model()
    optimizer = build_optimizer(model, {"name": "decoupled_lionw"})
    assert not trained_with_warnings(model, optimizer, bad_step)
    model.norm.bias.grad = torch.full_like(model.norm.bias, torch.nan)
    (text,) = trained_with_warnings(model, optimizer, 100)
    assert "exp_avg is not finite for norm.bias," in text


@pytest.mark.parametrize("cfg", [config(layer_decay=0.5), config("decoupled_adamw"), mixed_config()])
def test_a_correct_run_gets_no_warning(cfg):
    model = new_model()
    optimizer = build_optimizer(model, cfg)
    schedule = LambdaLR(optimizer, lambda step: min(step / 20, (210 - step) / 190))
    assert not trained_with_warnings(model, optimizer, 210, schedule.step)


def test_a_rate_that_the_preset_initial_rate_would_undo_is_warned_of():
    optimizer = build_optimizer(new_model(), {"name": "decoupled_adamw", "lr": 1e-2})
    with pytest.warns(ConfigWarning, match="default has lr 0.0001 and initial_lr 0.01"):
        CyclicLR(optimizer, 1e-4, 1e-2)
    optimizer = build_optimizer(new_model(), {"name": "decoupled_adamw", "lr": 1e-2})
    optimizer.param_groups[0].update(lr=0.08, initial_lr=0.08)
    assert LambdaLR(optimizer, lambda step: 1).get_last_lr() == [0.08]


def test_control_characters_in_names_are_spelt_out(caplog):
    model = nn.ModuleDict({"a\x1b[2J\nb": nn.Linear(1, 1), "c": nn.Linear(1, 1)})
    cfg = {"name": "sgd", "stages": [{"name": "s\x1b\nt", "train_only": "c"}]}
    cfg["param_groups"] = [{"name": "g\x07\nh", "role": "bias"}]
    plan = plan_optimizer(model, cfg)
    with caplog.at_level("INFO", "optfactory"):
        optimizer = build_optimizer(model, cfg)
    fill_gradients(model.requires_grad_(True))
    ((_, warning),) = warnings_in(optimizer, 1)
    assert all(text.isprintable() for text in (warning, repr(plan), *caplog.messages))
    for page in (str(plan), plan._repr_html_()):
        assert all(name in page for name in (r"a\x1b[2J\nb", r"s\x1b\nt", r"g\x07\nh"))


def test_naming_the_current_stage_in_every_step_does_not_put_the_checks_off():
    model = new_model()
    optimizer = build_optimizer(model, {"name": "lion", "stages": [{"name": "only"}]})
    model.norm.bias.grad = torch.full_like(model.norm.bias, torch.nan)
    assert len(trained_with_warnings(model, optimizer, 9, lambda: set_stage(optimizer, "only"))) == 1


def test_a_group_that_is_held_still_need_not_follow_the_schedule():
    optimizer = build_optimizer(new_model(), RATES | {"param_groups": [{"role": "bias", "lr_scale": 1e-12}]})
    optimizer.param_groups[0]["lr"] /= 10
    assert not warnings_in(optimizer, 60)
