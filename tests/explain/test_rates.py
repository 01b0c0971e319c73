"""The recipe in `explain`, the plan's data, snapshots and the schema."""

import json
import pickle

import jsonschema
import pytest
import yaml

from optfactory import build_optimizer
from optfactory._cli import main
from optfactory._explain.rates import Curves
from optfactory.testing import assert_plan_snapshot
from tests.controls.test_gradients import EVERYTHING
from tests.models import Decoder, weights
from tests.planning import plan

BLOCK = {"name": "sgd", **EVERYTHING}


def test_the_rates_are_drawn_with_the_stages_boundaries():
    found = plan(Decoder(2), **BLOCK)
    for page in (str(found), found._repr_html_()):
        assert "▅█|▃▃▃▂▂▁▁" in page
        assert "--|----██▃" in page
        assert "Stages start at: probe 0, tune 2" in page


def test_what_is_drawn_is_what_a_run_does():
    model = Decoder(2).double()
    block = BLOCK | {"clip_grad_norm": None}
    curves, optimizer = Curves(plan(model, **block)._facts.decisions), build_optimizer(model, block)
    for step in range(9):
        before = weights(model)
        for param in model.parameters():
            param.grad = param.new_ones(param.shape) if param.requires_grad else None
        optimizer.step()
        for group in optimizer.param_groups:
            furthest = max(
                (before[name] - model.get_parameter(name)).max().item() for name in group["param_names"]
            )
            assert furthest == pytest.approx(0.01 * (curves.factors(step)[group["name"]] or 0))


def test_plot_saves_a_picture(write, tmp_path, capsys):
    block = BLOCK | {"param_groups": [{"name": r"_a$\frac$", "role": "bias"}]}
    command = ["explain", str(write(yaml.safe_dump(block))), "--model", "tests.models:Decoder", "--plot"]
    assert main([*command, str(tmp_path / "rates.png")]) == 0
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")
    assert main([*command, str(tmp_path / "absent" / "rates.png")]) == 1
    assert "cannot be written" in capsys.readouterr().err


def test_the_plans_data_has_the_recipe_in_steps_and_only_what_is_set():
    found = plan(Decoder(2), **BLOCK)
    whole = json.loads(json.dumps(found.to_dict()))
    assert whole["recipe"]["schedule"] == {"name": "wsd", "warmup": 2, "floor": 0.1, "decay": 3}
    assert whole["groups"][1]["schedule"]["name"] == "cosine"
    assert [(stage.get("lr_scale"), stage.get("unfreeze_every")) for stage in whole["stages"]] == [
        (3, None),
        (None, 2),
    ]
    assert pickle.loads(pickle.dumps(found)) == found != plan(Decoder(2), **BLOCK | {"clip_grad_norm": 2})
    assert "recipe" not in plan().to_dict()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"clip_grad_norm": 1}, "clip_grad_norm: None -> 1"),
        ({"stages": [{"lr_scale": 2}]}, "stage stage_0: lr_scale 1.0 -> 2"),
        ({"param_groups": [{"ndim": 1, "schedule": "constant"}]}, "group ndim_1: schedule None ->"),
    ],
)
def test_a_snapshot_notices_a_new_key(change, words, tmp_path):
    block = {"stages": [{}], "param_groups": [{"ndim": 1}]}
    assert_plan_snapshot(plan(**block), tmp_path / "plan.json", update=True)
    with pytest.raises(AssertionError, match=words):
        assert_plan_snapshot(plan(**block | change), tmp_path / "plan.json")


def test_the_schema_knows_the_keys(capsys):
    main(["schema"])
    validator = jsonschema.Draft202012Validator(json.loads(capsys.readouterr().out))
    assert validator.is_valid(BLOCK | {"lr": "1/4", "total_steps": "2ep"})
    for bad in (
        {"schedule": "cosin"},
        {"schedule": {"name": "cosine", "floor": 2}},
        {"monitor_every": "2sec"},
    ):
        assert not validator.is_valid(BLOCK | bad)
