import pytest
import torch

from tests.models import Decoder, two_towers, with_adapters
from tests.planning import plan, refusal

NORM, BIAS = {"param_str_match": "norm", "lr": 0.5}, {"param_str_match": "bias", "lr": 0.25}


def test_crossing_rules_follow_on_overlap():
    result = plan(param_groups=[NORM, BIAS])
    assert result.group_of("norm.bias").name == "norm"
    assert result.why("norm.bias")[:3] == ("norm", "param_groups[0]", ("param_groups[1]",))
    [warning] = result.warnings
    assert warning.startswith("param_groups[1]: 'bias' crosses param_groups[0] ('norm')")
    assert "share: norm.bias, " in warning
    assert refusal(param_groups=[NORM, BIAS], on_overlap="error") == warning
    assert plan(param_groups=[NORM, BIAS], on_overlap="ignore").warnings == ()


@pytest.mark.parametrize(
    "rules",
    [
        [NORM | {"allow_overlap": True}, BIAS],
        [NORM, BIAS | {"allow_overlap": True}],
        [NORM, BIAS | {"lr": 0.5, "eps": 1e-8}],
        [{"param_str_match": r"norm\.bias", "lr": 1}, BIAS],
    ],
    ids=["first allows", "second allows", "same settings", "specific first"],
)
def test_overlaps_that_are_fine(rules):
    assert len(plan(param_groups=rules, on_overlap="error").groups) == 3


def test_a_hidden_rule_names_those_that_hide_it():
    rules = [{"modules": "wq"}, {"modules": "mlp"}, {"modules": "wo"}, {"modules": "attention"}]
    message = refusal(param_groups=rules)
    assert message.startswith("param_groups[3]: ")
    assert "param_groups[0] ({modules: wq}), param_groups[2] ({modules: wo})." in message


def test_a_rule_hidden_by_a_tie_names_the_tie():
    message = refusal(
        model=Decoder(tied=True), param_groups=[{"modules": "tok_embeddings"}, {"modules": "output"}]
    )
    assert "tok_embeddings.weight and output.weight are tied" in message


@pytest.mark.parametrize("regex", ["router", "attention_norm"])
def test_allow_empty_exempts_a_rule_and_it_gets_no_group(regex):
    result = plan(param_groups=[NORM, {"param_str_match": regex, "allow_empty": True}])
    assert ([group.name for group in result.groups], result.warnings) == (["default", "norm"], ())


def test_a_wholly_frozen_rule_warns_and_keeps_its_group():
    result = plan(disable_grad="norm", param_groups=[NORM])
    assert len(result.groups) == 2
    assert "are frozen" in result.warnings[0]


def test_groups_have_unique_names_made_from_their_selectors():
    rules = [
        {"param_str_match": r"^layers\.0\.mlp"},
        {"modules": "wq", "ndim": 1},
        {"modules": "wq"},
        {"modules": "wo", "name": "wq"},
        {"layers": "1-2", "role": "norm"},
        {"param_str_match": ".*"},
    ]
    found = [group.name for group in plan(param_groups=rules).groups]
    assert found == ["layers.0.mlp", "wq_ndim_1", "wq_2", "wq", "layers_1-2_norm", "rest"]


def test_high_decoupled_decay_warns_once_and_says_how_much():
    [warning] = plan(name="decoupled_adamw", weight_decay=1e-3, param_groups=[NORM]).warnings
    assert warning.startswith("weight_decay: ")
    assert "by 0.999, which leaves 0.368" in warning
    assert plan(name="decoupled_adamw", weight_decay=9e-4).warnings == ()
    assert plan(name="lion", weight_decay=0.1).warnings == ()


@pytest.mark.parametrize("rate", [0, 1e-12])
def test_decay_that_outlives_the_rate_warns(rate):
    block = {"name": "decoupled_lionw", "weight_decay": 1e-4}
    [warning] = plan(**block, param_groups=[NORM | {"lr": rate}]).warnings
    assert warning.startswith("param_groups[0].lr: ")
    assert "leaves 0.905" in warning
    assert plan(**block, param_groups=[NORM | {"lr": rate, "weight_decay": 0}]).warnings == ()
    assert plan(**block, param_groups=[{"role": "norm", "lr_scale": rate}]).warnings == ()


def options_under(top, rule):
    return plan(**top, param_groups=[{"role": "matrix", **rule}]).groups[1].options


def test_another_algorithm_inherits_the_rate_and_nothing_of_its_other_arguments():
    options = options_under({"lr": 0.5, "betas": [0.5, 0.5], "weight_decay": 0.25}, {"optimizer": "lion"})
    assert (options["lr"], options["betas"], options["weight_decay"]) == (0.5, (0.9, 0.99), 0.25)


@pytest.mark.parametrize(("top", "other"), [("adamw", "sgd"), ("decoupled_adamw", "lion"), ("adam", "adamw")])
def test_decay_that_means_something_else_is_not_inherited(top, other):
    rule = {"role": "matrix", "optimizer": other}
    assert "cannot inherit weight_decay" in refusal(name=top, weight_decay=1e-4, param_groups=[rule])
    assert (
        options_under({"name": top, "weight_decay": 1e-4}, rule | {"weight_decay": 0.5})["weight_decay"]
        == 0.5
    )
    assert options_under({"name": top, "weight_decay": 0}, rule)["weight_decay"] == 0


def test_without_a_decay_at_the_top_another_meaning_keeps_its_own_default():
    assert options_under({"name": "adamw"}, {"optimizer": "sgd"})["weight_decay"] == 0


def test_rules_of_one_algorithm_must_agree_on_what_holds_for_all_of_it():
    rules = [
        {"modules": "wq", "optimizer": "lion", "backend": "reference"},
        {"modules": "wo", "optimizer": "lion"},
    ]
    assert "must agree" in refusal(param_groups=rules)


def test_an_optimizer_that_takes_one_group():
    assert "takes only one group" in refusal(name="lbfgs", param_groups=[NORM])


def test_muon_takes_only_matrices_or_names_the_torch_that_has_it():
    message = refusal(model=two_towers(), param_groups=[{"ndim": "2-4", "optimizer": "muon"}])
    if hasattr(torch.optim, "Muon"):
        assert "4-dimensional parameters such as vision.patch_embed.weight" in message
    else:
        assert "param_groups[0].optimizer: muon needs torch 2.9 or later" in message


def test_a_rule_that_only_switches_decay_off_may_be_frozen():
    assert plan(with_adapters(), param_groups=[{"role": "no_decay", "weight_decay": 0}]).warnings == ()


@pytest.mark.parametrize(
    ("block", "place", "meant"),
    [
        ({"lr": "2e5"}, "lr", "2e-5"),
        ({"param_groups": [BIAS | {"lr": "1.5e3"}]}, "param_groups[0].lr", "1.5e-3"),
    ],
)
def test_a_rate_that_has_lost_its_minus_warns(block, place, meant):
    [warning] = plan(**block, layer_decay=0.9).warnings
    assert warning.startswith(f"{place}: ")
    assert f"Did you mean {meant}?" in warning
    assert plan(name="sgd", lr=30).warnings == ()


@pytest.mark.parametrize("rule", [{"role": "no_decay"}, {"name": "no_decay", "ndim": 1}])
def test_a_no_decay_rule_that_sets_nothing_warns_while_the_block_decays(rule):
    assert "Add weight_decay: 0" in plan(param_groups=[rule]).warnings[0]
    assert plan(param_groups=[rule], weight_decay=0).warnings == ()


@pytest.mark.parametrize("top", [{"state_dtype": "int8"}, {"name": "adamw_8bit"}])
def test_a_state_dtype_that_another_algorithm_does_not_inherit_warns(top):
    muon = {"role": "matrix", "optimizer": "decoupled_muon"}
    [warning] = plan(**top, param_groups=[muon]).warnings
    assert warning.startswith("param_groups[0]: decoupled_muon does not inherit state_dtype: int8")
    for own in ("int8", None):
        assert plan(**top, param_groups=[muon | {"state_dtype": own}]).warnings == ()
