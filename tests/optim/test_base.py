"""What all the optimizers share: options, the step's manners, and fresh state."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from optfactory import optim
from tests.optim.cases import (
    CLASSES,
    assert_same,
    every_variant,
    maker,
    parameters,
    params_of,
    run,
    set_grads,
)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *(("decoupled_lionw", "lr", value) for value in (-1, float("nan"), float("inf"), "1e-4", True, None)),
        ("decoupled_lionw", "lr", torch.ones(2)),
        ("decoupled_lionw", "weight_decay", -0.1),
        ("decoupled_lionw", "state_dtype", "float16"),
        ("decoupled_lionw", "state_dtype", torch.bfloat16),
        ("decoupled_lionw", "rounding", "up"),
        ("decoupled_lionw", "backend", "triton"),
        *(("lion", "betas", value) for value in (0.9, (0.9,), (0.9, 1.1), "ab")),
        ("decoupled_adamw", "betas", (0.9, 1.0)),
        ("decoupled_adamw", "eps", -1e-8),
        ("decoupled_adamw", "amsgrad", "false"),
        ("decoupled_sgdw", "momentum", -1),
        ("decoupled_sgdw", "dampening", 2),
        ("decoupled_sgdw", "nesterov", True),
        ("adalr_lion", "timeout", 1.5),
        ("adalr_lion", "lr_penalty", 2),
        ("adalr_lion", "min_scale", -1),
        ("clip_lion", "outlier_threshold", 0),
    ],
)
def test_a_bad_value_is_refused_at_the_top_and_in_a_group(name, key, value):
    first, second, _ = parameters()
    with pytest.raises(ValueError, match=key):
        CLASSES[name]([first], **{"lr": 0.1, key: value})
    optimizer = CLASSES[name]([first], lr=0.1)
    with pytest.raises(ValueError, match=key):
        optimizer.add_param_group({"params": [second], key: value})
    assert len(optimizer.param_groups) == 1


def test_decay_follows_each_groups_own_schedule():
    weights = [nn.Parameter(torch.ones(1)) for _ in range(3)]
    optimizer = optim.DecoupledSGDW(weights[:1], lr=0.1, weight_decay=0.5)
    optimizer.add_param_group({"params": weights[1:2], "lr": 4.0})
    optimizer.add_param_group({"params": weights[2:], "lr": 0})
    optimizer.param_groups[1]["lr"] = 1.0
    set_grads(weights, 0, scale=0)
    optimizer.step()
    assert [weight.item() for weight in weights] == [0.5, 0.875, 0.5]


@every_variant
def test_frozen_and_unused_parameters_stay_still_and_get_no_state(variant):
    frozen, unused, trained = params = parameters()
    set_grads([frozen, trained], 0)
    frozen.requires_grad_(False)
    optimizer = maker(variant)(params)
    optimizer.step()
    assert_same([frozen, unused], parameters()[:2])
    assert trained != parameters()[2]
    assert set(optimizer.state) <= {trained}


@pytest.mark.parametrize("make", [maker("lionw"), optim.NoOp])
def test_the_closure_runs_first_with_gradients_on(make):
    (param,) = parameters([(3,)])
    optimizer = make([param])

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    wanted = param.sum().item()
    with torch.no_grad():
        assert optimizer.step(closure).item() == wanted
    assert (param.sum().item() == wanted) == (make is optim.NoOp)
    assert bool(optimizer.state) == (make is not optim.NoOp)


@pytest.mark.parametrize("variant", ["lionw", "adamw", "clip"])
def test_a_sparse_gradient_is_refused_before_anything_moves(variant):
    params = parameters()
    set_grads(params, 0)
    params[1].grad = params[1].grad.to_sparse()
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        maker(variant)([{"params": [param]} for param in params]).step()
    assert_same(params, parameters())


@every_variant
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_goes_on_alone_and_alike(variant, clone):
    optimizer = maker(variant)(parameters(), backend="reference")
    run(optimizer, range(2))
    twin = clone(optimizer)
    assert twin.backend == "reference"
    assert_same(run(twin, range(2, 4)), run(optimizer, range(2, 4)))
    assert "backend" not in repr(optimizer.state_dict())


def test_a_group_may_change_to_a_rule_with_more_state():
    optimizer = maker("adamw")(parameters())
    param = run(optimizer, range(2))[0]
    optimizer.param_groups[0]["amsgrad"] = True
    run(optimizer, [2])
    assert optimizer.state[param]["step"] == 3
    assert_same(optimizer.state[param]["max_exp_avg_sq"], optimizer.state[param]["exp_avg_sq"])


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dcps_probe_only_makes_state_that_is_all_zero_and_has_every_key(variant, dtype):
    model = nn.ParameterList(parameters(dtype=dtype))
    optimizer = maker(variant)(model.parameters())
    made = copy.deepcopy(get_optimizer_state_dict(model, optimizer)["state"].get("0", {}))
    assert not any(torch.as_tensor(value).any() for value in made.values())
    assert_same(run(optimizer, range(2)), run(maker(variant)(parameters(dtype=dtype)), range(2)))
    assert made.keys() == optimizer.state.get(model[0], {}).keys()


def test_a_compiled_training_step_gives_the_same_weights():
    optimizer = maker("adamw")(parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert_same(run(optimizer, range(3)), run(maker("adamw")(parameters()), range(3)))


@every_variant
def test_maximize_is_descent_on_the_negated_gradient(variant, where):
    up, down = (
        maker(variant)(parameters(device=where.device), backend=where.backend, **o)
        for o in ({"maximize": True}, {})
    )
    for step in range(3):
        set_grads(params_of(up), step)
        set_grads(params_of(down), step, scale=-1)
        up.step()
        down.step()
    assert_same(params_of(up), params_of(down))
    assert "maximize" not in down.param_groups[0]


@pytest.mark.parametrize("name", ["decoupled_adamw", "lion", "adalr_lion"])
def test_betas_may_be_tensors(name):
    betas = (0.5, 0.75)
    plain, tensors = (CLASSES[name](parameters(), betas=b) for b in (betas, tuple(map(torch.tensor, betas))))
    assert_same(run(tensors, range(3)), run(plain, range(3)))
