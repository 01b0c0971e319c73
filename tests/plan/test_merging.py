"""`on_overlap: merge`"""

import pickle
import re

import pytest
import rich
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optfactory import ConfigError, build_optimizer
from optfactory.testing import assert_plan_snapshot
from tests.models import Decoder, fill_gradients, weights
from tests.planning import plan, refusal
from tests.saving import through_file

NO_DECAY = {"role": "no_decay", "weight_decay": 0}
FIRST = {"name": "first", "layers": 0, "lr_scale": 10}
MERGE = {"lr": 1e-3, "weight_decay": 0.1, "on_overlap": "merge"}
BOTH = "layers.0.attention_norm.weight"

REGEXES = ["norm", "bias", r"layers\.0\.", r"layers\.[12]\.mlp", "weight", "output|tok_", "w[qo]"]
SETTINGS = {
    "lr": st.sampled_from([1e-2, 1e-4]),
    "weight_decay": st.sampled_from([0, 0.5]),
    "betas": st.sampled_from([(0.5, 0.6), (0.7, 0.8)]),
    "lr_scale": st.sampled_from([0, 1, 0.5, 3]),
    "schedule": st.sampled_from(["constant", "inverse_sqrt"]),
    "optimizer": st.sampled_from(["adamw", "lion"]),
}
RULES = st.fixed_dictionaries({"param_str_match": st.sampled_from(REGEXES)}, optional=SETTINGS)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(RULES, max_size=5), st.sampled_from([None, 0.5]))
def test_each_parameter_gets_each_setting_from_the_first_rule_that_gives_it(rules, layer_decay):
    model = Decoder(depth=3)
    model.always_trains = torch.nn.Parameter(torch.ones(1))
    result = plan(model, **MERGE, param_groups=rules, on_empty="ignore", layer_decay=layer_decay)
    unruled = plan(model, **MERGE, layer_decay=layer_decay)
    combinations = {}
    for name, _ in model.named_parameters():
        own = [(at, rule) for at, rule in enumerate(rules) if re.search(rule["param_str_match"], name)]
        wanted = {key: (at, rule[key]) for at, rule in reversed(own) for key in SETTINGS if key in rule}
        values = {key: value for key, (_, value) in wanted.items()}
        group, scale = result.group_of(name), unruled.group_of(name).options["lr"] / 1e-3
        betas = (0.9, 0.99) if values.get("optimizer") == "lion" else (0.9, 0.999)
        assert group.optimizer == values.get("optimizer", "adamw")
        assert group.options["lr"] == pytest.approx(
            values.get("lr", 1e-3) * values.get("lr_scale", 1) * scale
        )
        assert group.options["weight_decay"] == values.get("weight_decay", 0.1)
        assert group.options["betas"] == values.get("betas", betas)
        assert (group.schedule and group.schedule["name"]) == values.get("schedule")
        assert (name in result.frozen) == (values.get("lr_scale") == 0)
        assert result.why(name).given_by == {key: f"param_groups[{at}]" for key, (at, _) in wanted.items()}
        assert combinations.setdefault((tuple(at for at, _ in own), scale), group.name) == group.name
    assert len(result.groups) == len(combinations)


def test_groups_follow_the_order_of_their_rules_and_are_named_after_them():
    result = plan(**MERGE, param_groups=[NO_DECAY, FIRST])
    assert [group.name for group in result.groups] == ["default", "no_decay", "no_decay_and_first", "first"]
    assert result.warnings == ()


def test_rules_that_do_not_meet_give_the_same_plan_as_without_merge():
    rules = [
        NO_DECAY,
        {"role": "embedding", "lr_scale": 0.5},
        {"modules": "output", "rows": 0, "lr_scale": 2},
    ]
    assert plan(**MERGE, param_groups=rules) == plan(**MERGE | {"on_overlap": "error"}, param_groups=rules)


def test_why_and_explain_say_which_rule_gave_which_setting(capsys):
    result = plan(**MERGE, param_groups=[NO_DECAY, FIRST, {"layers": "0-1", "lr_scale": 2}])
    given_by = {"weight_decay": "param_groups[0]", "lr_scale": "param_groups[1]"}
    for each in (result, pickle.loads(pickle.dumps(result))):
        group, rule, lost, frozen_by = reason = each.why(BOTH)
        assert (group, rule, frozen_by) == ("no_decay_and_first_and_layers_0-1", "param_groups[0]", None)
        assert (lost, reason.given_by) == (("param_groups[2]",), given_by)
        assert each.to_dict()["params"][BOTH]["given_by"] == given_by
    rich.print(result.__rich__(with_params=True))
    assert "lr_scale: param_groups[1]" in capsys.readouterr().out


def test_a_snapshot_shows_a_merge_that_is_taken_away(tmp_path):
    rules = [NO_DECAY, FIRST]
    assert_plan_snapshot(plan(**MERGE, param_groups=rules), tmp_path / "plan.json", update=True)
    assert_plan_snapshot(plan(**MERGE, param_groups=rules), tmp_path / "plan.json")
    with pytest.raises(AssertionError, match="no_decay_and_first -> no_decay"):
        assert_plan_snapshot(
            plan(**MERGE | {"on_overlap": "warn"}, param_groups=rules), tmp_path / "plan.json"
        )


def test_rules_that_cross_with_two_values_warn_unless_that_is_meant():
    bias = {"role": "bias", "lr_scale": 2, "eps": 1e-6}
    [warning] = plan(**MERGE, param_groups=[bias, FIRST | {"weight_decay": 0}]).warnings
    assert warning.startswith("param_groups[1].lr_scale: ")
    for rules in (
        [bias, FIRST | {"allow_overlap": True}],
        [bias, FIRST | {"lr_scale": 2}],
        [bias | {"layers": 0}, FIRST],
    ):
        assert plan(**MERGE, param_groups=rules).warnings == ()


def test_a_rule_whose_settings_all_lose_falls_under_on_empty():
    rules = [{"layers": "0-3", "lr_scale": 2}, FIRST]
    assert "gets lr_scale from param_groups[0]" in refusal(**MERGE, param_groups=rules)
    assert len(plan(**MERGE, param_groups=rules, on_empty="warn").warnings) == 1
    assert plan(**MERGE, param_groups=[rules[0], FIRST | {"allow_empty": True}]).warnings == ()


def test_a_first_match_names_merge_only_where_that_would_keep_a_setting():
    assert "its lr_scale as well, set on_overlap: merge" in plan(param_groups=[NO_DECAY, FIRST]).warnings[0]
    assert "on_overlap: merge" in refusal(param_groups=[FIRST, NO_DECAY | {"layers": 0}])
    assert "merge" not in plan(param_groups=[{"role": "bias", "lr_scale": 2}, FIRST]).warnings[0]


MUON = {"role": "matrix", "optimizer": "decoupled_muon", "weight_decay": 1e-5}


def test_a_rule_reaches_the_algorithm_that_another_names():
    rules = [
        {"modules": "wq", "role": "matrix", "weight_decay": 0},
        MUON,
        {"role": "matrix", "layers": 0, "momentum": 0.5},
        FIRST,
    ]
    options = plan(**MERGE, param_groups=rules).group_of("layers.0.attention.wq.weight").options
    assert (options["weight_decay"], options["momentum"], options["lr"]) == (0, 0.5, 1e-2)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"amsgrad": True}, "whose optimizer, decoupled_muon, has no amsgrad"),
        ({"momentum": 0.5}, "whose optimizer, adamw, has no momentum"),
        ({"weight_decay": 0.05}, "written for adamw, where it is multiplied by lr"),
    ],
)
def test_a_setting_that_the_algorithm_lacks_or_means_otherwise_is_an_error(setting, words):
    message = refusal(**MERGE, param_groups=[{"layers": 0, **setting}, MUON])
    assert message.startswith(f"param_groups[0].{next(iter(setting))}: ")
    assert words in message


def test_no_decay_fits_an_algorithm_that_has_none():
    result = plan(**MERGE, param_groups=[{"layers": 0, "optimizer": "rprop"}, NO_DECAY])
    assert (result.group_of(BOTH).optimizer, result.warnings) == ("rprop", ())


def test_a_slip_in_a_rule_that_selects_nothing_is_still_found():
    with pytest.raises(ConfigError, match="weight_decy"):
        plan(**MERGE, param_groups=[{"modules": "absent", "allow_empty": True, "weight_decy": 0}])


def test_keys_under_extra_merge_one_by_one():
    model, rules = Decoder(), [{"layers": 0, "extra": {"a": 1}}, {"role": "norm", "extra": {"b": 2}}]
    optimizer = build_optimizer(model, {"name": "adamw", **MERGE, "param_groups": rules})
    assert [(g.get("a"), g.get("b")) for g in optimizer.param_groups] == [
        (None, None),
        (1, None),
        (1, 2),
        (None, 2),
    ]


def test_only_a_rule_that_is_frozen_in_all_its_groups_warns():
    rules = [{"role": "norm", "lr": 1e-4}, FIRST]
    assert plan(**MERGE, param_groups=rules, disable_grad={"layers": 0, "role": "norm"}).warnings == ()
    [warning] = plan(**MERGE, param_groups=rules, disable_grad={"layers": 0}).warnings
    assert warning.startswith("param_groups[1]: all the parameters")


def test_a_merged_run_with_stages_and_two_algorithms_resumes_exactly():
    stages = [{"steps": 1, "train_only": {"layers": 0}}, {"warmup_steps": 2}]
    cfg = {
        "name": "adamw",
        **MERGE,
        "stages": stages,
        "param_groups": [NO_DECAY, MUON, FIRST | {"schedule": "inverse_sqrt"}],
    }
    results = []
    for cut in (None, 2):
        torch.manual_seed(0)
        model = Decoder(depth=2)
        optimizer = build_optimizer(model, cfg)
        for step in range(4):
            if step == cut:
                saved, optimizer = through_file(optimizer.state_dict()), build_optimizer(model, cfg)
                optimizer.load_state_dict(saved)
            fill_gradients(model, step)
            optimizer.step()
        results.append(weights(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_an_exception_that_would_get_the_other_algorithms_rate_warns():
    general = MUON | {"lr": 0.02, "weight_decay": 0}
    exception = {"layers": 0, "role": "matrix", "optimizer": "adamw"}
    [warning] = plan(**MERGE, param_groups=[exception, general]).warnings
    assert warning.startswith("param_groups[1].lr: this is written for decoupled_muon")
    assert plan(**MERGE, param_groups=[exception | {"lr": 1e-3}, general]).warnings == ()


def test_a_scale_that_reaches_an_algorithm_without_a_rate_is_named():
    message = refusal(**MERGE, param_groups=[{"role": "bias", "optimizer": "no_op"}, FIRST])
    assert message.startswith("param_groups[1]: a scale is folded into lr")
