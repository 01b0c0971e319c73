import pytest

from optfactory import ConfigError, ConfigWarning, load_config, plan_optimizer
from tests.models import Decoder
from tests.planning import refusal

BASE = """
variables: {rate: 0.5}
optimizer:
  name: adamw
  lr: ${variables.rate}
  betas: [0.8, 0.9]
  disable_grad: [bias, norm]
  layer_decay: {rate: 0.8, stack: layers}
  param_groups:
  - {modules: mlp, lr: 0.25, eps: 0.125}
"""


@pytest.mark.parametrize(
    "wrap",
    [
        lambda block: block,
        lambda block: {"name": "my run", "optimizer": block},
        lambda block: {"optimizer_config": block},
        lambda block: {"parameters": {"optimizer": block}},
        lambda block: {"presets": {"a": block}, "optimizer": "${presets.a}"},
    ],
)
def test_the_block_is_found(wrap):
    assert plan_optimizer(Decoder(1), wrap({"name": "sgd", "lr": 0.5})).groups[0].options["lr"] == 0.5


def test_two_blocks_are_refused():
    assert "both" in refusal({"optimizer": {"name": "sgd"}, "optimizer_config": {"name": "adam"}})


def test_a_key_indented_out_of_the_block_is_refused(write):
    message = refusal(write("optimizer:\n  name: adamw\ndisable_grad: norm"))
    assert "train.yaml:3: disable_grad stands beside the optimizer block" in message


def test_a_key_beside_the_block_is_fine_when_the_block_refers_to_it(write):
    path = write("optimizer:\n  name: adamw\n  disable_grad: ${disable_grad}\ndisable_grad: ^output")
    assert plan_optimizer(Decoder(), path).frozen == ("output.weight",)


@pytest.mark.parametrize("indent", ["", "optimizer:\n"])
def test_later_files_win_mappings_merge_and_lists_replace(write, indent):
    layer = write(
        f"{indent}  disable_grad: [wq]\n  layer_decay: {{rate: 0.5}}\n  eps: ${{optimizer.lr}}", "b.yaml"
    )
    config = load_config(write(BASE), layer)
    assert config["disable_grad"] == ["wq"]
    assert config["layer_decay"] == {"rate": 0.5, "stack": "layers"}
    assert (config["betas"], config["eps"]) == ([0.8, 0.9], 0.5)
    assert type(config) is dict


def test_a_later_file_may_set_only_a_variable(write):
    assert load_config(write(BASE), write("variables: {rate: 2}", "b.yaml"))["lr"] == 2


@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        ("lr=3e-4", "lr", 3e-4),
        ("optimizer.lr=3e-4", "lr", 3e-4),
        ("variables.rate=3e-4", "lr", 3e-4),
        ("weight_decay=0.5", "weight_decay", 0.5),
        ("betas=[0.5, 0.6]", "betas", [0.5, 0.6]),
        ("betas[1]=0.5", "betas", [0.8, 0.5]),
        ("param_groups.0.lr=1", "param_groups", [{"modules": "mlp", "lr": 1, "eps": 0.125}]),
        ("train_only.layers=0-3", "train_only", {"layers": "0-3"}),
        ("amsgrad=no", "amsgrad", False),
        ("disable_grad=null", "disable_grad", None),
        ("disable_grad=[qkv]_proj", "disable_grad", "[qkv]_proj"),
        ("disable_grad=(?=a)b", "disable_grad", "(?=a)b"),
        ("frozen_modules=*_proj,layers.0", "frozen_modules", "*_proj,layers.0"),
        ("frozen_modules='a,b'", "frozen_modules", "a,b"),
        ("frozen_modules=1.10", "frozen_modules", "1.10"),
    ],
)
def test_overrides(write, override, key, value):
    assert load_config(write(BASE), overrides=[override])[key] == value


@pytest.mark.parametrize(
    "override",
    ["lr", "=1", "param_groups.3.lr=1", "betas=[1, [2]", "optimizer=sgd", "variables.rte=1", "lr.x=1"],
)
def test_a_bad_override_is_named(write, override):
    with pytest.raises(ConfigError) as caught:
        load_config(write(BASE), overrides=[override])
    assert str(caught.value).startswith(f"override '{override}': ")


def test_another_name_drops_the_inherited_arguments_that_it_lacks(write):
    with pytest.warns(ConfigWarning, match="sgd replaces adamw.*dropped: betas, eps"):
        config = load_config(write(BASE), write("name: sgd\nmomentum: 0.9", "b.yaml"))
    assert config.keys() == {"name", "lr", "momentum", "disable_grad", "layer_decay", "param_groups"}
    assert config["param_groups"] == [{"modules": "mlp", "lr": 0.25}]


def test_arguments_given_with_the_new_name_are_never_dropped(write):
    config = load_config(write("name: adamw"), write("name: sgd\nbetas: [0.5, 0.5]", "b.yaml"))
    assert "'betas' is not a known key or an argument of sgd" in refusal(config)


def test_every_open_value_is_listed(write):
    with pytest.raises(ConfigError, match=r"(?s)yaml:2: lr: .*yaml:3: eps: "):
        load_config(write("name: adamw\nlr: ???\neps: ???"))


def test_an_argument_indented_out_of_the_block_warns(write):
    [warning] = plan_optimizer(
        Decoder(1), write("optimizer:\n  name: adamw\n  eps: 1\nlr: 1e-5\neps: 2")
    ).warnings
    assert "train.yaml:4: lr stands beside" in warning


@pytest.mark.parametrize(
    "rest", [{"frozen_modules": "???"}, {"parameters": "${absent}${oc.env:}"}, {"optimizer_config": "???"}]
)
def test_what_is_missing_or_broken_outside_the_block_is_left_alone(rest):
    assert plan_optimizer(Decoder(1), {"optimizer": {"name": "adamw"}, **rest}).warnings == ()


@pytest.mark.parametrize("key", ["disable_grad", "param_groups"])
def test_a_selector_or_rule_without_its_dash_replaces_as_a_list_does(write, key):
    base = write(f"name: adamw\n{key}: {{layers: 0}}")
    assert load_config(base, write(f"{key}: {{role: norm}}", "b.yaml"))[key] == {"role": "norm"}
    assert load_config(base, overrides=[f"{key}={{role: norm}}"])[key] == {"role": "norm"}


@pytest.mark.parametrize(
    ("base", "override"),
    [
        ("{lr: 1, scheduler: {peak: '${lr}'}, optimizer: {name: sgd}}", "lr=2"),
        ("{rate: '${v.r}', v: {r: 1}, optimizer: {name: sgd, lr: '${rate}'}}", "v.r=2"),
        ("parameters: {v: {r: 1}, optimizer: {name: sgd, lr: '${v.r}'}}", "v.r=2"),
        ("parameters: {v: {r: 1}, optimizer: {name: sgd, lr: '${v.r}'}}", "parameters.v.r=2"),
        ("optimizer: {name: sgd, lr: '${rate}'}", "rate=2"),
        ("{r: 1, preset: {name: sgd, lr: '${r}'}, optimizer: '${preset}'}", "r=2"),
        ("{seed: 1, optimizer: {name: sgd, lr: 2}}", "seed=3"),
    ],
)
def test_an_override_goes_where_it_takes_effect(write, base, override):
    assert load_config(write(base), overrides=[override]) == {"name": "sgd", "lr": 2}


@pytest.mark.parametrize(
    "keys", [{"_target_": "torch.optim.SGD", "_partial_": True}, {"_component_": "torch.optim.SGD"}]
)
def test_hydras_and_torchtunes_way_to_name_a_class(keys):
    config = {"optimizer": {**keys, "lr": 0.5}}
    assert load_config(config) == {"name": "torch.optim.SGD", "lr": 0.5}
    assert (
        load_config(config, overrides=["optimizer._target_=torch.optim.Adam"])["name"] == "torch.optim.Adam"
    )


def test_an_override_can_name_a_rule_or_a_stage():
    config = {
        "name": "sgd",
        "param_groups": [{"ndim": 2}, {"name": "no_decay", "ndim": 1}],
        "stages": [{"name": "a"}],
    }
    found = load_config(config, overrides=["param_groups.no_decay.lr_scale=2", "stages.a.steps=5"])
    assert (found["param_groups"][1]["lr_scale"], found["stages"][0]["steps"]) == (2, 5)
    with pytest.raises(ConfigError, match="Did you mean 'no_decay'"):
        load_config(config, overrides=["param_groups.nodecay.lr=2"])


def test_none_in_a_structured_config_is_unset_but_a_blank_is_an_error(write):
    from dataclasses import dataclass, field

    from omegaconf import OmegaConf

    from tests.planning import plan, refusal

    @dataclass
    class Rule:
        role: str | None = "bias"
        modules: str | None = None
        lr: float | None = None
        lr_scale: float | None = None
        name: str | None = None

    @dataclass
    class Block:
        _target_: str = "torch.optim.AdamW"
        lr: float = 0.5
        weight_decay: float | None = None
        on_empty: str | None = None
        on_nonfinite: str | None = None
        param_groups: list[Rule] = field(default_factory=lambda: [Rule()])

    assert plan(**load_config(OmegaConf.structured(Block))) == plan(lr=0.5, param_groups=[{"role": "bias"}])
    assert "expected a number" in refusal(write("name: adamw\nlr:\n"))
