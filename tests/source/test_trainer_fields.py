"""`${trainer:NAME}` where there is no Trainer. With one, see tests/integrations/test_training_arguments.py."""

import pytest
from omegaconf import OmegaConf

from optfactory import ConfigError, build_optimizer, load_config, plan_optimizer
from optfactory._cli import main
from tests.models import Decoder

BLOCK = """\
name: adamw
lr: ${trainer:learning_rate}
param_groups:
- {role: norm, weight_decay: '${trainer:weight_decay}'}
"""


def test_a_build_without_a_trainer_names_each_place_the_adapter_and_the_override(write):
    with pytest.raises(ConfigError) as caught:
        build_optimizer(Decoder(), write(BLOCK))
    first, first_hint, second, second_hint = str(caught.value).splitlines()
    assert "train.yaml:2: lr: '${trainer:learning_rate}' is a field of" in first
    assert "transformers.configure_optimizer" in first_hint
    assert first_hint.endswith("override lr=3e-4.")
    assert "train.yaml:4: param_groups[0].weight_decay:" in second
    assert second_hint.endswith("override param_groups[0].weight_decay=VALUE.")


def test_explain_works_with_the_overrides_that_its_error_names(write, capsys):
    command = ["explain", str(write(BLOCK)), "--model", "tests.models:Decoder", "--json"]
    assert main(command) == 1
    assert "lr=3e-4" in capsys.readouterr().err
    assert main([*command, "lr=3e-4", "param_groups[0].weight_decay=0"]) == 0
    assert '"lr": 0.0003' in capsys.readouterr().out


def test_a_field_outside_the_block_is_an_error_only_if_the_block_reaches_it():
    config = {"rate": "${trainer:learning_rate}", "optimizer": {"name": "sgd", "lr": 0.5}}
    assert plan_optimizer(Decoder(), config).groups[0].options["lr"] == 0.5
    config["optimizer"]["lr"] = "${oc.select:rate,0.1}"
    with pytest.raises(ConfigError, match="TrainingArguments"):
        plan_optimizer(Decoder(), config)


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("${trainer:learning_rate}", "${trainer:learning_rate}"),
        ("${rate}", "${trainer:learning_rate}"),
        ("${trainer:max_steps}/${parts}", "${trainer:max_steps}/4"),
        ("${times:${rate},${parts}}", "${times:${trainer:learning_rate},4}"),
    ],
)
def test_load_config_resolves_all_but_the_trainers_fields(written, kept):
    config = {"rate": "${trainer:learning_rate}", "parts": 4, "optimizer": {"name": "sgd", "lr": written}}
    assert load_config(config) == {"name": "sgd", "lr": kept}


def test_load_config_layers_over_a_name_that_the_trainer_will_give():
    block = load_config({"name": "sgd", "lr": 1}, overrides="name=${trainer:optim}")
    assert block == {"name": "${trainer:optim}", "lr": 1}


@pytest.mark.filterwarnings("ignore:register_new_resolver")  # OmegaConf 2.3 has no other.
def test_the_programs_own_resolver_of_that_name_wins():
    OmegaConf.register_new_resolver("trainer", {"rate": 0.25}.get)
    try:
        assert load_config({"name": "sgd", "lr": "${trainer:rate}"})["lr"] == 0.25
    finally:
        OmegaConf.clear_resolver("trainer")
