"""A second build on one model, which starts from the flags that the first has left."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from optfactory import ConfigError, ConfigWarning, build_optimizer, freeze, plan_optimizer
from optfactory.integrations._adapter import Runtime, build_afresh
from tests.models import Decoder, fill_gradients, frozen_names, moved, weights, with_adapters
from tests.planning import names

MORE, LESS = {"disable_grad": {"layers": "0-1"}}, {"disable_grad": {"layers": 0}}
PROBE = {"stages": [{"steps": 1, "train_only": "output"}, {}]}


def build(model, **keys):
    return build_optimizer(model, {"name": "sgd", "lr": 0.1, **keys})


def plan_warnings(model, **keys):
    return plan_optimizer(model, {"name": "sgd", **keys}).warnings


def built(keys, model=None):
    model = model or Decoder(3)
    build(model, **keys)
    return model


def run(model, optimizer, steps):
    """For each step, the number of elements that moved in each parameter that did."""
    history = []
    for step in range(steps):
        before = weights(model)
        fill_gradients(model, step)
        optimizer.step()
        history.append({n: int((model.get_parameter(n) != before[n]).sum()) for n in moved(model, before)})
    return history


@pytest.mark.parametrize(
    "first",
    [
        MORE,
        {"frozen_modules": "layers.1"},
        {"train_only": {"exclude": {"layers": 1}}},
        {"param_groups": [{"layers": 1, "lr_scale": 0}]},
        {"stages": [{"steps": 5, **MORE}, {}]},
        MORE | {"drop_frozen": True},
    ],
)
def test_what_an_earlier_build_left_frozen_is_named_and_stays_frozen(first):
    model = built(first)
    for _ in range(2):
        with pytest.warns(ConfigWarning, match=r"left 12 tensors frozen .* train: layers\.1\.attention"):
            build(model, **LESS)
        assert frozen_names(model) == names(r"layers\.[01]", model)


@pytest.mark.parametrize(
    ("before", "keys", "frozen"),
    [
        (lambda model: model.requires_grad_(True), LESS, r"layers\.0"),
        (lambda model: None, LESS | {"enable_grad": {"layers": 1}}, r"layers\.0"),
        (lambda model: None, {"disable_grad": [{"layers": 0}, r"layers\.1\."]}, r"layers\.[01]"),
        (lambda model: freeze(model, {"layers": 1}), LESS, r"layers\.[01]"),
    ],
    ids=["requires_grad_", "enable_grad", "disable_grad", "freeze"],
)
def test_each_way_out_works(before, keys, frozen):
    model = built(MORE)
    before(model)
    build(model, **keys)
    assert frozen_names(model) == names(frozen, model)


def test_unfreezing_everything_is_not_advised_where_the_model_came_partly_frozen():
    assert "requires_grad_(True)" in plan_warnings(built(MORE), **LESS)[0]
    (warning,) = plan_warnings(built(MORE, with_adapters(3)), **LESS)
    assert "left 2 tensors frozen" in warning
    assert "requires_grad_" not in warning


def test_the_error_for_nothing_left_to_train_names_the_earlier_build():
    with pytest.raises(ConfigError, match=r"An earlier build .* train: norm\.weight"):
        build(built({"train_only": "output"}), train_only="^norm")


def test_what_an_earlier_build_left_unfrozen_is_named():
    model = built({"enable_grad": {"modules": "output", "rows": 0}}, with_adapters())
    (warning,) = plan_warnings(model)
    assert "unfrozen that this config would not unfreeze: output.weight." in warning
    assert not plan_warnings(model, enable_grad="output")
    freeze(model, "output")
    assert not plan_warnings(model)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (Decoder, MORE),
        (Decoder, PROBE),
        (Decoder, PROBE | LESS),
        (Decoder, {"stages": [{"steps": 1, "train_only": "output"}, {"train_only": {"layers": 1}}]}),
        (Decoder, {"stages": [{"unfreeze_every": 1}]}),
        (with_adapters, {"stages": [{"steps": 1}, {"enable_grad": "output"}]}),
        (with_adapters, {"enable_grad": {"modules": "output", "rows": 0}}),
    ],
)
def test_the_same_freezing_built_again_trains_the_same(make, keys, steps):
    model, new = make(3), make(3)
    run(model, build(model, **keys), steps)
    new.load_state_dict(model.state_dict())
    assert run(model, build(model, lr=0.2, **keys), 3) == run(new, build(new, lr=0.2, **keys), 3)


def test_a_trainer_that_builds_for_each_fit_is_warned_only_once_the_config_freezes_less():
    model = Decoder(3)
    for steps in (0, 2, 0):
        run(model, build_afresh(model, {"name": "sgd"} | PROBE | MORE, Runtime()), steps)
    with pytest.warns(ConfigWarning, match=r"left 12 tensors frozen .* train: layers\.1"):
        build_afresh(model, {"name": "sgd"} | PROBE | LESS, Runtime())


def test_planning_again_sets_no_flag_and_forgets_nothing():
    model = built(PROBE)
    frozen = frozen_names(model)
    assert not plan_warnings(model, **PROBE)
    assert len(plan_warnings(model)) == len(plan_warnings(model)) == 1
    assert frozen_names(model) == frozen


def test_a_plan_or_a_refused_build_is_no_earlier_build():
    model = Decoder(3)
    plan_warnings(model, **MORE)
    with pytest.raises(ConfigError):
        build(model, nesterov=True, **MORE)
    model.layers[1].requires_grad_(False)
    assert not plan_warnings(model, **LESS)


@pytest.mark.parametrize(
    "first", [MORE, PROBE, {"stages": [{"steps": 1, "train_only": "output"}, {"train_only": "^norm"}]}]
)
def test_a_model_that_other_code_has_since_frozen_throughout_draws_no_warning(first):
    model = built(first).requires_grad_(False)
    model.adapter = nn.Linear(1, 1)
    assert not plan_warnings(model)


def test_one_layer_frozen_by_hand_neither_is_named_nor_hides_the_rest():
    model = built(MORE)
    model.output.requires_grad_(False)
    (warning,) = plan_warnings(model, **LESS)
    assert "left 12 tensors frozen" in warning


def test_optimizers_with_other_scopes_neither_warn_nor_hide_each_other():
    model = built({"scope": {"layers": "0-2"}, **MORE})
    build(model, scope={"modules": "^norm,output"}, disable_grad="output")
    (warning,) = plan_warnings(model, scope={"layers": "0-2"}, **LESS)
    assert "left 12 tensors frozen" in warning


def test_the_model_may_be_given_in_another_container():
    (warning,) = plan_warnings({"net": built(MORE)}, **LESS)
    assert "net.layers.1" in warning


def test_nothing_is_kept_on_the_model_and_nothing_keeps_it():
    model = Decoder(3)
    twin = copy.deepcopy(model)
    build(model, **MORE)
    assert [vars(param) for param in model.parameters()] == [{}] * len(list(twin.parameters()))
    assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in twin.modules()]
    assert b"optfactory" not in pickle.dumps(model)
    torch.utils.swap_tensors(
        model.output.weight, twin.output.weight
    )  # It refuses a weakly referenced tensor.
    frozen = weakref.ref(model.layers[0].ln_2.weight)
    del model
    gc.collect()
    assert frozen() is None


def test_what_the_user_freezes_after_a_staged_run_stays_frozen():
    model, config = Decoder(2), {"name": "adamw", "stages": [{"steps": 1, "train_only": "output"}, {}]}
    build_optimizer(model, config).step()
    model.tok_embeddings.requires_grad_(False)
    assert "tok_embeddings.weight" not in plan_optimizer(model, config).stages[1].trainable
