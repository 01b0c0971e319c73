import copy
import logging
import re
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optfactory
from optfactory import ConfigError, ConfigWarning, build_optimizer, freeze, plan_optimizer
from optfactory.optim import DecoupledLionW
from tests.models import Decoder, fill_gradients, frozen_names, moved, weights, with_adapters
from tests.oracle import oracle_param_groups
from tests.planning import names

ARGUMENTS = {"lr": 0.5, "disable_grad": "bias", "param_groups": [{"param_str_match": "norm", "lr": 0.25}]}
BLOCK = {"name": "decoupled_lionw", **ARGUMENTS}


def test_the_public_names():
    assert len(optfactory.__all__) == 14
    assert all(callable(getattr(optfactory, name)) for name in optfactory.__all__)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: build_optimizer(model, BLOCK),
        lambda model: build_optimizer(model=model, cfg=BLOCK),
        lambda model: build_optimizer(model, "decoupled_lionw", ARGUMENTS),
        lambda model: build_optimizer(model, "decoupled_lionw", BLOCK),
        lambda model: build_optimizer(model=model, name="decoupled_lionw", optimizer_config=ARGUMENTS),
    ],
)
def test_call_forms(call):
    model = Decoder(1)
    optimizer = call(model)
    assert type(optimizer) is DecoupledLionW
    assert [(g["name"], g["lr"], g["initial_lr"]) for g in optimizer.param_groups] == [
        ("default", 0.5, 0.5),
        ("norm", 0.25, 0.25),
    ]
    assert frozen_names(model) == names("bias", model)


def test_calls_that_make_no_sense():
    with pytest.raises(ConfigError, match="the call says 'sgd'"):
        build_optimizer(Decoder(1), "sgd", BLOCK)
    with pytest.raises(ConfigError, match="Did you mean 'adamw'"):
        build_optimizer(Decoder(1), "adamww")
    with pytest.raises(TypeError, match="the model itself"):
        build_optimizer(Decoder(1).parameters(), BLOCK)
    with pytest.raises(TypeError, match="Give a config"):
        build_optimizer(Decoder(1))


def test_a_stale_gradient_does_not_move_a_frozen_parameter():
    model = Decoder(1)
    fill_gradients(model)
    before = weights(model)
    optimizer = build_optimizer(model, {"name": "sgd", "momentum": 0.9, "train_only": "mlp"})
    optimizer.step()
    assert moved(model, before) == names("mlp", model)
    assert len(optimizer.state) == 4


def test_options_of_one_group_do_not_leak_into_another_of_its_algorithm():
    rules = [{"modules": "wq", "optimizer": "sgd", "momentum": 0.9}, {"modules": "wo", "optimizer": "sgd"}]
    groups = build_optimizer(Decoder(1), {"name": "adamw", "param_groups": rules}).param_groups
    assert [group.get("momentum") for group in groups] == [None, 0.9, 0]


class Fussy(torch.optim.SGD):
    def __init__(self, params, lr=1.0):
        super().__init__(params, lr)
        if len(self.param_groups[0]["params"]) > 1:
            raise RuntimeError("too many")


def test_a_constructor_that_fails_late_leaves_the_model_alone():
    model = Decoder(1)
    fill_gradients(model)
    with pytest.raises(ConfigError, match="too many"):
        build_optimizer(model, {"name": f"{__name__}.Fussy", "disable_grad": "bias"})
    assert all(param.requires_grad and param.grad is not None for param in model.parameters())


def test_warnings_point_at_the_caller_and_as_errors_change_nothing():
    model, block = Decoder(), {"name": "adamw", "disable_grad": "layers.1"}
    with pytest.raises(ConfigWarning):
        build_optimizer(model, block)
    assert not frozen_names(model)
    with pytest.warns(ConfigWarning) as caught:
        build_optimizer(model, block)
    assert caught[0].filename == __file__


def test_a_build_logs_on_the_first_rank_only(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "optfactory")
    build_optimizer(Decoder(1), BLOCK)
    assert caplog.messages == [
        "trainable: 9 tensors, 920 elements (93.50%); frozen: 7 tensors, 64 elements (6.50%)",
        "group default: decoupled_lionw lr=0.5 weight_decay=0; 12 tensors, 952 elements (96.75%)",
        "group norm: decoupled_lionw lr=0.25 weight_decay=0; 4 tensors, 32 elements (3.25%)",
    ]
    caplog.clear()
    monkeypatch.setenv("RANK", "1")
    build_optimizer(Decoder(1), BLOCK)
    assert caplog.messages == []


def test_planning_touches_nothing_and_works_on_meta():
    model = Decoder(1)
    generator_state = torch.get_rng_state()
    plan = plan_optimizer(model, BLOCK)
    assert not frozen_names(model)
    assert torch.equal(generator_state, torch.get_rng_state())
    with torch.device("meta"):
        assert plan_optimizer(Decoder(1), BLOCK).to_dict() == plan.to_dict()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
@pytest.mark.parametrize("name", ["adamw", "sgd", "decoupled_adamw"])
def test_a_plan_does_not_depend_on_torchs_modes(mode, name):
    model = Decoder(1)
    with mode():
        inside = plan_optimizer(model, {"name": name}).to_dict()
    assert inside == plan_optimizer(model, {"name": name}).to_dict()


def test_freeze_returns_what_it_froze():
    model = with_adapters()
    fill_gradients(model)
    assert freeze(model, {"layers": 0}) == [f"layers.0.attention.lora_{x}.weight" for x in "AB"]
    assert {name for name, p in model.named_parameters() if p.grad is not None} == names(r"1.*lora", model)


def test_freeze_with_a_dead_pattern_freezes_nothing():
    model = Decoder(1)
    with pytest.raises(ConfigError, match=r"selector\[1\]: 'mpl' .*\n  Did you mean 'mlp'\?$"):
        freeze(model, ["norm", "mpl"])
    assert not frozen_names(model)


REGEXES = st.sampled_from(
    ["norm", "bias", "weight", "mlp", r"\.0\.", "^output", "tok", "w[qo]", ".", "absent"]
)
RULES = st.lists(st.fixed_dictionaries({"param_str_match": REGEXES, "lr": st.floats(0.1, 1)}), max_size=4)
BLOCKS = st.fixed_dictionaries(
    {"name": st.sampled_from(["adamw", "decoupled_lionw"]), "param_groups": RULES},
    optional={
        "disable_grad": st.lists(REGEXES, max_size=2),
        "train_only": REGEXES,
        "on_empty": st.sampled_from(["ignore", "error"]),
        "on_overlap": st.sampled_from(["ignore", "error"]),
        "drop_frozen": st.booleans(),
    },
)


@settings(max_examples=300)
@given(BLOCKS, st.booleans())
def test_a_build_partitions_the_model_by_first_match_or_changes_nothing(block, tied):
    model, original = Decoder(2, tied=tied), copy.deepcopy(block)
    fill_gradients(model)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConfigWarning)
            groups = build_optimizer(model, block).param_groups
    except ConfigError:
        assert all(param.requires_grad and param.grad is not None for param in model.parameters())
        return
    finally:
        assert block == original

    assert all(group["params"] for group in groups)
    assert len({group["name"] for group in groups}) == len(groups)
    for name, param in model.named_parameters():
        homes = [group for group in groups if any(param is other for other in group["params"])]
        assert len(homes) == (param.requires_grad or not block.get("drop_frozen"))
        aliases = [alias for alias, other in model.named_parameters(remove_duplicate=False) if other is param]
        rates = [
            r["lr"] for r in block["param_groups"] if any(re.search(r["param_str_match"], a) for a in aliases)
        ]
        for home in homes:
            assert home["lr"] == (*rates, 1e-3 if block["name"] == "adamw" else 1e-4)[0]
            assert home["params"][home["param_names"].index(name)] is param


@pytest.mark.composer
@settings(max_examples=200)
@given(RULES, st.lists(REGEXES.filter(lambda regex: regex not in (".", "weight")), max_size=2))
def test_the_groups_are_llm_foundrys_without_its_empty_ones(rules, frozen):
    ours, theirs = Decoder(2), Decoder(2)
    config = {"param_groups": rules, "disable_grad": frozen}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConfigWarning)
        groups = build_optimizer(ours, "decoupled_lionw", {**config, "on_empty": "ignore"}).param_groups
    name_of = {param: name for name, param in theirs.named_parameters()}
    expected = [
        ([name_of[param] for param in group["params"]], group.get("lr", 1e-4))
        for group in oracle_param_groups(theirs, copy.deepcopy(config))
    ]
    assert [(group["param_names"], group["lr"]) for group in groups] == [
        group for group in expected if group[0]
    ]
    assert frozen_names(ours) == frozen_names(theirs)
