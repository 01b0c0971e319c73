import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from optfactory._cli import main
from tests.planning import plan, refusal


@pytest.fixture(scope="module")
def validator():
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["schema"]) == 0
    schema = json.loads(printed.getvalue())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("yamls/**/*.yaml")), ids=lambda path: path.name
)
def test_every_recipe_validates(validator, path):
    validator.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    "block",
    [
        {"name": "AdamW", "lr": "1e-3", "betas": "(0.9, 0.95)"},
        {"name": "torch.optim.SGD", "momentum": 0.9},
        {"name": "lion", "eps": 1e-8, "state_dtype": "bfloat16"},
        {"lr": 1, "eps": "${lr}", "disable_grad": None, "frozen_modules": None},
        {"train_only": ["norm", {"layers": [0, "2-3", {"last": 1}], "exclude": {"ndim": [0, 1]}}]},
        {"disable_grad": {"role": "norm, Bias"}, "on_empty": "WARN"},
        {"param_groups": {"role": "matrix", "optimizer": "sgd", "momentum": 0.9}},
        {"layer_decay": {"rate": 0.5, "stack": "layers"}},
        {"name": "adamw_8bit", "rounding": "nearest"},
        {"state_dtype": "int8", "param_groups": {"role": "norm", "state_dtype": "float32"}},
        {
            "on_overlap": "merge",
            "param_groups": [{"ndim": 2, "optimizer": "sgd"}, {"role": "head", "ndim": 2, "momentum": 0.9}],
        },
    ],
)
def test_the_schema_accepts_what_the_parser_accepts(validator, block):
    plan(**block)
    validator.validate({"name": "adamw", **block})


@pytest.mark.parametrize(
    "block",
    [
        {"name": "adam_w"},
        {"name": "AdamW", "lrr": 1},
        {"lr": -1},
        {"lr": "fast"},
        {"momentum": 0.9},
        {"betas": [0.9]},
        {"on_empty": "never"},
        {"disable_grad": {"role": "nrom"}},
        {"disable_grad": [{"module": "mlp"}]},
        {"param_groups": [{"lr": 1}]},
        {"param_groups": [{"role": "norm", "weight_deacy": 0}]},
        {"param_groups": [{"role": "norm", "optimizer": "sgd", "betas": [0.9, 0.9]}]},
        {"stages": [{"steps": 0}]},
        {"block_pattern": {"pattern": ["a"], "blocks": {"a": {"mlp": 0}}}},
    ],
)
def test_the_schema_refuses_what_the_parser_refuses(validator, block):
    assert refusal(**block)
    block = {"name": "adamw", **block}
    assert not validator.is_valid(block)
    assert not validator.is_valid({"seed": 1, "optimizer": block})
