import numpy as np
import pytest
import torch

from tests.planning import plan, refusal


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ({"name": "adam_w"}, ["name: 'adam_w' is not a known optimizer", "'adamw'"]),
        ({"weight_deacy": 0}, ["weight_deacy: ", "Did you mean 'weight_decay'"]),
        ({"disable_grads": "norm"}, ["Did you mean 'disable_grad'"]),
        ({"params": []}, ["params cannot be set"]),
        ({"lr_scale": 2}, ["belongs in a rule"]),
        ({"on_empty": "wran"}, ["Did you mean 'warn'"]),
        ({"drop_frozen": "maybe"}, ["true or false"]),
        ({"name": "decoupled_sgdw"}, ["needs a value for lr"]),
        ({"lr": object()}, ["lr: a config cannot hold"]),
        ({"disable_grad": "*.bias"}, ["not a valid regex", r"as a regex that is '\.bias'"]),
        ({"disable_grad": {}}, ["no parameters are selected"]),
        ({"disable_grad": {"module": "mlp"}}, ["disable_grad.module: ", "Did you mean 'modules'"]),
        ({"disable_grad": {"layers": "3-1"}}, ["runs backwards"]),
        ({"disable_grad": {"layers": {"last": 0}}}, ["disable_grad.layers.last: "]),
        ({"disable_grad": {"ndim": -1}}, ["0 or more"]),
        ({"disable_grad": {"role": "norms"}}, ["Did you mean 'norm'"]),
        ({"disable_grad": {"modules": []}}, ["at least one"]),
        ({"frozen_modules": "a..b"}, ["not a module path"]),
        ({"train_only": []}, ["nothing to train"]),
        ({"param_groups": ["norm"]}, ["param_groups[0]: expected a mapping"]),
        ({"param_groups": [{"lr": 1}]}, ["param_groups[0]: ", "param_str_match"]),
        ({"param_groups": [{"role": "norm", "name": "default"}]}, ["param_groups[0].name: "]),
        (
            {"param_groups": [{"role": r, "name": "a"} for r in ("head", "bias")]},
            ["the name of param_groups[0]"],
        ),
        ({"param_groups": [{"role": "norm", "requires_grad": False}]}, ["disable_grad"]),
        ({"param_groups": [{"role": "norm", "stages": []}]}, ["belongs at the top"]),
        ({"param_groups": [{"role": "norm", "lr_scale": -1}]}, ["param_groups[0].lr_scale: "]),
        ({"name": "lion", "param_groups": [{"role": "norm", "backend": "fused"}]}, ["the whole of lion"]),
        ({"layer_decay": 0}, ["layer_decay: "]),
        ({"layer_decay": {"stack": "layers"}}, ["rate must be given"]),
        ({"stages": [{"name": "a"}, {"name": "a"}]}, ["stages[1].name: "]),
        ({"stages": [{"steps": 1.5}]}, ["stages[0].steps: ", "whole number"]),
        ({"stages": [{"lr": 1}]}, ["not a key of a stage"]),
    ],
)
def test_a_mistake_in_a_block_is_named(block, words):
    message = refusal(**block)
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("adamw", "lr", -1),
        ("adamw", "betas", [0.9, 1.0]),
        ("adamw", "betas", [0.9]),
        ("adamw", "eps", -1),
        ("adamw", "amsgrad", 2),
        ("sgd", "nesterov", True),
        ("rmsprop", "alpha", -1),
        ("rmsprop", "alpha", 2),
        ("sgd", "momentum", 9),
        ("sgd", "differentiable", True),
        ("lbfgs", "line_search_fn", "wolfe"),
        ("decoupled_lionw", "weight_decay", -1),
        ("decoupled_lionw", "state_dtype", "int4"),
        ("clip_lion", "outlier_threshold", -1),
        ("adalr_lion", "timeout", 1.5),
    ],
)
def test_a_bad_value_is_refused_in_a_group_as_at_the_top(name, key, value):
    assert refusal(name=name, **{key: value}).startswith(f"{key}: ")
    assert refusal(name=name, param_groups=[{"role": "norm", key: value}]).startswith(
        f"param_groups[0].{key}: "
    )


def test_one_error_lists_every_problem_with_its_line(write):
    text = """\
name: adamw
betas: [0.9, 1.0]
disable_grad: [nrom, '(']
frozen_modules: tik_embeddings
param_groups:
- modules: mpl
  weight_deacy: 0
- role: nrom
"""
    lines = [line.partition("train.yaml:")[2] for line in refusal(write(text)).splitlines()]
    assert sorted(": ".join(line.split(": ")[:2]) for line in lines if line) == [
        "2: betas",
        "3: disable_grad[0]",
        "3: disable_grad[1]",
        "4: frozen_modules",
        "6: param_groups[0].modules",
        "7: param_groups[0].weight_deacy",
        "8: param_groups[1].role",
    ]


def test_a_block_without_a_name_gets_a_guess():
    assert "Is 'optimiser' meant to be 'optimizer'?" in refusal({"optimiser": {"name": "adamw"}})
    assert "both choose the optimizer" in refusal({"_target_": "torch.optim.AdamW", "name": "sgd"})


@pytest.mark.parametrize("name", ["lion", "decoupled_lionw", "adalr_lion", "clip_lion"])
def test_eps_given_to_a_lion_is_only_a_warning(name):
    result = plan(name=name, eps=1e-8)
    assert result.warnings == (f"eps: eps has no effect on {name}.\n  It can be removed.",)
    assert "eps" not in result.groups[0].options


def test_values_from_numpy_and_torch_become_plain():
    block = {"lr": torch.tensor(0.5), "betas": (np.float32(0.5), 0.75), "state_dtype": torch.bfloat16}
    options = plan(name="lion", **block).groups[0].options
    assert (options["lr"], options["betas"], options["state_dtype"]) == (0.5, (0.5, 0.75), "bfloat16")
    assert {type(options["lr"]), *map(type, options["betas"])} == {float}


def test_null_means_none():
    keys = ["disable_grad", "frozen_modules", "train_only", "enable_grad", "param_groups", "stages"]
    assert plan(**dict.fromkeys([*keys, "layer_decay", "block_pattern"])) == plan()
