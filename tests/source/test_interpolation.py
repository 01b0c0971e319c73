"""Interpolations mean what they mean to OmegaConf, which is the oracle here."""

import io

import pytest
import torch
from omegaconf import OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from optfactory import ConfigError, build_optimizer, load_config, plan_optimizer
from tests.models import Decoder, fill_gradients
from tests.planning import refusal

AROUND = """
rate: 0.25
key: rate
layer: 3
nested: {list: [1, {deep: 2}], again: '${rate}', up: '${..layer}', twin: '${.again}'}
alias: ${nested}
unset: ???
"""


@pytest.mark.parametrize(
    "text",
    [
        "${rate}",
        "${ rate }",
        "${${key}}",
        "${nested.list}",
        "${nested.list[1].deep}",
        "${nested.list.0}",
        "${alias.twin}",
        "${nested.up}",
        "${..rate}",
        "${.name}",
        "${optimizer.name}",
        r"layers\.${layer}\.[a-z]{2}$",
        r"\${rate}",
        r"\\${rate}",
        "${oc.env:OPTFACTORY_TEST_RATE}",
        "${oc.env:OPTFACTORY_TEST_ABSENT,${rate}}",
        "${oc.decode:${oc.env:OPTFACTORY_TEST_RATE}}",
        "${oc.select:rate,1}",
        "${oc.select:absent,1.5}",
        "${oc.select:unset,${layer}}",
        "${oc.select:absent}",
        "${optfactory_test_times:${rate},4}",
    ],
)
@pytest.mark.filterwarnings("ignore:register_new_resolver")  # OmegaConf 2.3 has no other.
def test_interpolations_resolve_as_in_omegaconf(write, monkeypatch, text):
    monkeypatch.setenv("OPTFACTORY_TEST_RATE", "0.5")
    OmegaConf.register_new_resolver("optfactory_test_times", lambda a, b: a * b, replace=True)
    path = write(AROUND + f"optimizer:\n  name: adamw\n  value: '{text}'\n")
    assert load_config(path) == OmegaConf.to_container(OmegaConf.load(path).optimizer, resolve=True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("${rat}", "Did you mean 'rate'?"),
        ("${unset}", "'???'"),
        ("${optimizer.lr}", "64"),
        ("${rate", "does not close"),
        ("${oc.env:OPTFACTORY_TEST_ABSENT}", "OPTFACTORY_TEST_ABSENT"),
        ("${eval:1 + 1}", "resolver eval failed"),
        ("${oc.create:a}", "not supported"),
    ],
)
def test_a_broken_interpolation_is_reported_where_it_stands(write, text, words):
    message = refusal(write(f"optimizer:\n  name: adamw\n  lr: {text}\n" + AROUND))
    assert "train.yaml:3: lr: " in message
    assert words in message


def test_a_launchers_parameters_are_a_root_too(write):
    path = write(
        "parameters:\n  rate: 0.5\n  optimizer: {name: sgd, lr: '${rate}', momentum: '${parameters.rate}'}"
    )
    assert load_config(path) == {"name": "sgd", "lr": 0.5, "momentum": 0.5}


def training_config():
    config = OmegaConf.create(
        {
            "token": "hunter2",
            "rate": 0.25,
            "absent": "???",
            "optimizer": {
                "name": "decoupled_adamw",
                "lr": "${rate}",
                "betas": ["${rate}", 0.95],
                "param_groups": [{"role": "norm", "betas": [0.5, "${rate}"]}],
            },
        }
    )
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config, True)
    return config


@pytest.mark.parametrize(
    "part",
    [
        lambda config: config,
        lambda config: config.optimizer,
        lambda config: config.optimizer.copy(),
        lambda config: dict(config.optimizer),
        lambda config: {"optimizer": config.optimizer},
    ],
)
def test_a_locked_dictconfig_is_read_and_nothing_of_it_is_kept(part):
    config, model = training_config(), Decoder(1)
    optimizer = build_optimizer(model, part(config))
    assert [group["betas"] for group in optimizer.param_groups] == [(0.25, 0.95), (0.5, 0.25)]
    assert OmegaConf.to_container(config) == OmegaConf.to_container(training_config())

    fill_gradients(model)
    optimizer.step()
    saved = io.BytesIO()
    torch.save(optimizer.state_dict(), saved)
    assert b"hunter2" not in saved.getvalue()
    assert b"omegaconf" not in saved.getvalue()


@pytest.mark.composer
def test_a_config_composed_by_hydra(write, tmp_path):
    import hydra

    (tmp_path / "optimizer").mkdir()
    write("name: adamw\nlr: ${rate}\nbetas: [0.8, 0.9]", "optimizer/adamw.yaml")
    write("defaults: [{optimizer: adamw}, _self_]\nrate: 1\nout: ${hydra:runtime.cwd}")
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        config = hydra.compose("train", ["rate=3e-4"])
    options = plan_optimizer(Decoder(1), config).groups[0].options
    assert (options["lr"], options["betas"]) == (3e-4, (0.8, 0.9))


@pytest.mark.filterwarnings("ignore:register_new_resolver")
def test_a_resolver_sees_the_root_of_a_dictconfig():
    OmegaConf.register_new_resolver(
        "optfactory_test_root", lambda key, _root_: _root_.get(key, 5), replace=True
    )
    config = training_config()
    with read_write(config):
        config.optimizer.lr = "${optfactory_test_root:rate}"
    assert plan_optimizer(Decoder(1), config).groups[0].options["lr"] == config.optimizer.lr == 0.25


@pytest.mark.parametrize("value", ["${typo}", "${unfilled}", "x${typo}", "???", 0.5])
def test_select_gives_its_default_only_where_omegaconf_does(value):
    config = {"a": value, "unfilled": "???", "optimizer": {"name": "sgd", "lr": "${oc.select:a,1e-3}"}}
    try:
        expected = OmegaConf.create(config).optimizer.lr
    except OmegaConfBaseException:
        with pytest.raises(ConfigError, match=r"refers to nothing|still '\?\?\?'"):
            load_config(config)
    else:
        assert load_config(config)["lr"] == expected
