import copy
import pickle

import pytest
import torch
from torch import nn

from optfactory import (
    ConfigError,
    all_stages_trainable,
    build_optimizer,
    current_stage,
    register_optimizer,
    set_stage,
)
from tests.models import fill_gradients, frozen_names, moved, weights, with_adapters
from tests.runs import (
    STEPS,
    Run,
    assert_equal,
    assert_same_weights,
    batch,
    config,
    loss_of,
    mixed_config,
    new_model,
)

NAMES = {name for name, _ in new_model().named_parameters()}


def under(*prefixes):
    return {name for name in NAMES if name.startswith(prefixes)}


TRAINED = {"align": under("layers.1"), "tune": under("layers.0", "output"), "full": NAMES - under("norm")}
SCHEDULE = ["align"] * 2 + ["tune"] * 3 + ["full"] * 2


@pytest.mark.parametrize("cfg", [config(), config("decoupled_lionw", weight_decay=1e-4), mixed_config()])
def test_each_step_moves_what_its_stage_trains_and_nothing_else(cfg):
    run = Run(cfg)
    layout = [list(group["param_names"]) for group in run.optimizer.param_groups]
    for step, stage in enumerate(SCHEDULE):
        assert current_stage(run.optimizer) == stage
        assert NAMES - frozen_names(run.model) == TRAINED[stage]
        before = weights(run.model)
        assert moved(run.until(step + 1).model, before) == TRAINED[stage]
        assert [group["param_names"] for group in run.optimizer.param_groups] == layout


def test_the_optimizer_is_of_exactly_its_own_class():
    assert type(Run(config()).optimizer) is torch.optim.AdamW


def test_state_is_made_when_first_needed():
    run = Run(config()).until(2)
    assert {name for name, p in run.model.named_parameters() if p in run.optimizer.state} == TRAINED["align"]


def test_a_zeroed_gradient_does_not_keep_a_resting_parameter_moving():
    run = Run(config())
    for step in range(4):
        before = weights(run.model)
        run.optimizer.zero_grad(set_to_none=False)
        loss_of(run.model, batch(step)).backward()
        run.optimizer.step()
    assert moved(run.model, before) == TRAINED["tune"]


@pytest.mark.parametrize("call", ["plain", "closure", "keyword"])
def test_warm_up_ramps_the_newly_unfrozen_on_top_of_the_scheduler(call):
    run = Run(config("sgd"), new_model(torch.float64))
    params = dict(run.model.named_parameters())
    shares = {
        "layers.1.ln_2.weight": [1, 1, 0, 0, 0, 1 / 2, 1],
        "layers.0.ln_2.weight": [0, 0, 1 / 3, 2 / 3, 1, 1, 1],
        "layers.0.ln_2.bias": [0, 0, 1 / 6, 2 / 6, 1 / 2, 1 / 2, 1 / 2],
        "tok_embeddings.weight": [0, 0, 0, 0, 0, 1 / 2, 1],
    }

    def closure():
        assert len(run.optimizer.param_groups) == 2  # Callbacks run in here, and see the usual groups.
        for param in params.values():
            param.grad = torch.ones_like(param) if param.requires_grad else None
        return 7.0

    for step in range(STEPS):
        before = weights(run.model)
        if call == "plain":
            closure()
            run.optimizer.step()
        else:
            assert (
                run.optimizer.step(closure) if call == "closure" else run.optimizer.step(closure=closure)
            ) == 7
        for name, share in shares.items():
            assert (before[name] - params[name]).mean().item() == pytest.approx(
                1e-2 * 0.9**step * share[step]
            )
        assert run.optimizer.param_groups[0]["lr"] == pytest.approx(1e-2 * 0.9**step)
        run.scheduler.step()


def test_warm_up_ramps_decoupled_decay_too():
    model = new_model(torch.float64)
    stages = [{"name": "only", "warmup_steps": 4}]
    optimizer = build_optimizer(
        model, {"name": "decoupled_sgdw", "lr": 1, "weight_decay": 4e-4, "stages": stages}
    )
    model.norm.weight.grad = torch.zeros_like(model.norm.weight)
    optimizer.step()
    assert model.norm.weight[0].item() == pytest.approx(1 - 1e-4, abs=1e-9)


def test_a_step_that_raises_does_not_count():
    run = Run(config("decoupled_adamw")).until(2)
    run.model.output.weight.grad = torch.ones_like(run.model.output.weight).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        run.optimizer.step()
    run.optimizer.zero_grad()
    assert len(run.optimizer.state_dict()["param_groups"]) == 2
    assert_same_weights(run.until(STEPS), Run(config("decoupled_adamw")).until(STEPS))


class Wrapping(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def test_a_subclass_that_calls_its_base_counts_each_step_once():
    register_optimizer("wrapping_sgd")(Wrapping)
    expected = Run(config("sgd")).until(STEPS)  # From here on, the base's step runs hooks too.
    assert_same_weights(Run(config("wrapping_sgd")).until(STEPS), expected)


def test_a_stage_without_steps_lasts_until_set_stage():
    stages = [
        {"name": "head", "train_only": "output"},
        {"name": "body", "steps": 2, "disable_grad": "output"},
    ]
    run = Run({"name": "sgd", "lr": 0.1, "stages": [*stages, {"name": "all"}]}).until(8)
    assert current_stage(run.optimizer) == "head"
    fill_gradients(run.model)
    set_stage(run.optimizer, "body")
    assert frozen_names(run.model) == {"output.weight"}
    assert run.model.output.weight.grad is None
    set_stage(run.until(9).optimizer, "body")  # This must not start the count again.
    assert current_stage(run.until(10).optimizer) == "all"
    set_stage(run.optimizer, "head")
    assert frozen_names(run.model) == NAMES - {"output.weight"}


def test_the_last_stage_outlasts_its_steps():
    run = Run({"name": "sgd", "lr": 0.1, "stages": [{"name": "only", "steps": 1}]})
    assert current_stage(run.until(3).optimizer) == "only"


def test_set_stage_suggests_the_nearest_name():
    with pytest.raises(ConfigError, match=r"no stage 'tuen'.\n  Did you mean 'tune'\?"):
        set_stage(Run(config()).optimizer, "tuen")


def test_without_stages():
    run = Run({"name": "sgd", "disable_grad": "output"})
    assert current_stage(run.optimizer) is None
    with all_stages_trainable(run.optimizer):
        assert frozen_names(run.model) == {"output.weight"}
    with pytest.raises(ConfigError, match="has no stages"):
        set_stage(run.optimizer, "tune")
    with pytest.raises(TypeError, match=r"not made by optfactory\.build_optimizer"):
        current_stage(torch.optim.SGD(run.model.parameters()))


def test_a_stage_can_enable_what_came_frozen():
    model = with_adapters()
    optimizer = build_optimizer(model, {"name": "sgd", "stages": [{"steps": 1}, {"enable_grad": "output"}]})
    frozen = frozen_names(model)
    optimizer.step()
    assert frozen - frozen_names(model) == {"output.weight"}


def test_all_stages_trainable_nests_and_survives_an_error():
    run = Run(config())
    with all_stages_trainable(run.optimizer):
        with pytest.raises(KeyError), all_stages_trainable(run.optimizer):
            raise KeyError
        assert frozen_names(run.model) == under("norm")
        loss_of(run.model, batch(0)).backward()
    assert {name for name, param in run.model.named_parameters() if param.grad is not None} == TRAINED[
        "align"
    ]
    assert NAMES - frozen_names(run.model) == TRAINED["align"]


def test_steps_inside_all_stages_trainable_still_follow_the_stages():
    run = Run(config())
    with all_stages_trainable(run.optimizer):
        run.until(4)
    assert_same_weights(run.until(STEPS), Run(config()).until(STEPS))


@pytest.mark.parametrize("cfg", [config(), config("adalr_lion"), mixed_config()])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_goes_through_the_stages_on_its_own(cfg, duplicate):
    run = Run(cfg).until(1)
    twin = duplicate(duplicate(run)).until(STEPS)
    assert current_stage(run.optimizer) == "align"
    assert_same_weights(twin, run.until(STEPS))


def test_a_compiled_step_follows_the_stages():
    run = Run(config("sgd", momentum=0.5))
    step = torch.compile(run.optimizer.step, backend="eager")
    for number in range(STEPS):
        loss_of(run.model, batch(number)).backward()
        step()
        run.optimizer.zero_grad()
        run.scheduler.step()
    torch.testing.assert_close(
        weights(run.model), weights(Run(config("sgd", momentum=0.5)).until(STEPS).model)
    )


def test_a_step_that_the_scaler_skips_does_not_count():
    run, scaler = Run(config()).until(1), torch.amp.GradScaler("cpu")
    before = weights(run.model)
    scaler.scale(loss_of(run.model, batch(0)) * torch.inf).backward()
    scaler.step(run.optimizer)
    assert current_stage(run.optimizer) == "align"
    assert_equal(weights(run.model), before)


@pytest.mark.parametrize(
    "keys",
    [
        {"stages": [{"steps": 1}, {"disable_grad": "output"}]},
        {"param_groups": [{"role": "bias", "optimizer": "sgd"}]},
    ],
)
def test_lbfgs_is_refused_where_it_would_move_frozen_weights_or_fail_to_step(keys):
    model = new_model()
    with pytest.raises(ConfigError, match="lbfgs moves all its parameters as one vector"):
        build_optimizer(model, {"name": "lbfgs", "disable_grad": "tok_embeddings", **keys})
    assert not frozen_names(model)


def test_a_rate_that_a_pre_hook_sets_is_ramped():
    model = nn.Linear(1, 1)
    stages = [{"steps": 1, "train_only": "bias"}, {"warmup_steps": 10}]
    optimizer = build_optimizer(model, {"name": "sgd", "stages": stages})
    optimizer.register_step_pre_hook(lambda o, *_: [g.update(lr=1.0) for g in o.param_groups] and None)
    optimizer.step()
    before, model.weight.grad = model.weight.item(), torch.ones(1, 1)
    optimizer.step()
    assert before - model.weight.item() == pytest.approx(0.1)
