"""What the block reads of transformers' TrainingArguments, and what it is said to ignore."""

import pytest
from omegaconf import OmegaConf
from transformers import Trainer, TrainingArguments

from examples.staged_task import rows
from examples.train_transformers import Model
from optfactory import ConfigError, ConfigWarning, build_optimizer, load_config
from optfactory.integrations.transformers import configure_optimizer

BLOCK = """\
name: ${trainer:optim}
lr: ${trainer:learning_rate}
clip_grad_norm: ${trainer:max_grad_norm}
schedule: {name: '${trainer:lr_scheduler_type}', warmup: '${trainer:warmup_steps}'}
param_groups:
- {name: head, role: head, eps: '${trainer:adam_epsilon}', lr_scale: 10}
"""


def new_trainer(folder, cfg=None, **options):
    defaults = {"max_steps": 4, "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    args = TrainingArguments(str(folder), use_cpu=True, report_to="none", **defaults | options)
    data = [{"input_ids": row} for row in rows()]
    trainer = Trainer(model_init=lambda: Model(), args=args, train_dataset=data, eval_dataset=data[:1])
    if cfg:
        configure_optimizer(trainer, cfg)
    return trainer


def logged_rates(trainer, group="default"):
    return [logs[f"learning_rate/{group}"] for logs in trainer.state.log_history if "learning_rate" in logs]


@pytest.mark.parametrize("form", [str, OmegaConf.load, load_config], ids=["file", "omegaconf", "dict"])
def test_the_block_reads_fields_at_the_top_in_rules_and_in_the_schedule(form, write, tmp_path):
    options = {"optim": "adagrad", "learning_rate": 0.02, "adam_epsilon": 1e-5, "max_grad_norm": 0.5}
    trainer = new_trainer(tmp_path, form(write(BLOCK)), lr_scheduler_type="cosine", warmup_steps=2, **options)
    trainer.train()
    plain = {
        "name": "adagrad",
        "lr": 0.02,
        "schedule": {"name": "cosine", "warmup": 2},
        "clip_grad_norm": 0.5,
    }
    plain["param_groups"] = [{"name": "head", "role": "head", "eps": 1e-5, "lr_scale": 10}]
    expected = new_trainer(tmp_path, plain)
    expected.train()
    assert trainer.state.log_history[:-1] == expected.state.log_history[:-1]
    assert trainer.optimizer.param_groups[1]["eps"] == 1e-5


@pytest.mark.parametrize("unit", ["", "dur"])
def test_a_warmup_below_one_is_a_fraction_of_the_run(unit, tmp_path):
    field = "warmup_ratio" if "warmup_ratio" in TrainingArguments.__dataclass_fields__ else "warmup_steps"
    block = {
        "name": "sgd",
        "lr": 0.1,
        "schedule": {"name": "constant", "warmup": f"${{trainer:{field}}}{unit}"},
    }
    trainer = new_trainer(tmp_path, block, **{field: 0.5})
    expected = new_trainer(tmp_path, block | {"schedule": {"name": "constant", "warmup": 2}})
    trainer.train()
    expected.train()
    assert logged_rates(trainer) == logged_rates(expected) != [0.1] * 4


def test_a_max_grad_norm_of_zero_is_no_clipping(tmp_path):
    block = {"name": "sgd", "lr": 1.0}
    trainer = new_trainer(tmp_path, block | {"clip_grad_norm": "${trainer:max_grad_norm}"}, max_grad_norm=0)
    assert (
        trainer.train().training_loss == new_trainer(tmp_path, block, max_grad_norm=0).train().training_loss
    )


def test_an_unknown_field_is_refused_with_the_nearest(tmp_path):
    trainer = new_trainer(tmp_path, {"name": "sgd", "lr": "${trainer:learning_rat}"})
    with pytest.raises(
        ConfigError, match=r"^lr: .* no field 'learning_rat'.\n  Did you mean 'learning_rate'"
    ):
        trainer.train()


def test_only_what_the_block_neither_reads_nor_repeats_is_called_ignored(tmp_path):
    block = {"name": "adamw", "lr": "${trainer:learning_rate}", "weight_decay": "1e-2", "betas": [0.8, 0.9]}
    with pytest.warns(ConfigWarning, match=r"are ignored: adam_beta2=0\.95\.$"):
        trainer = new_trainer(
            tmp_path, block, learning_rate=0.1, weight_decay=0.01, adam_beta1=0.8, adam_beta2=0.95
        )
    trainer.train()  # It is not said again.


def test_an_argument_that_is_set_after_the_call_is_called_ignored_too(tmp_path):
    trainer = new_trainer(tmp_path, {"name": "sgd", "lr": 0.1})
    trainer.args.learning_rate = 0.5
    with pytest.warns(ConfigWarning, match=r"are ignored: learning_rate=0\.5"):
        trainer.train()


def test_a_block_without_lr_says_which_rate_it_takes(tmp_path):
    trainer = new_trainer(tmp_path, {"name": "adamw", "param_groups": [{"role": "head", "lr": 0.1}]})
    with pytest.warns(ConfigWarning, match=r"default, 0\.001, .*\n  Write lr: \$\{trainer:learning_rate\}"):
        trainer.train()
    assert logged_rates(trainer)[0] == 1e-3


@pytest.mark.parametrize(
    "block",
    [
        {"name": "adadelta"},
        {"name": "adamw", "train_only": {"role": "head"}, "param_groups": [{"role": "head", "lr": 0.1}]},
    ],
)
def test_no_lr_is_needed_where_the_algorithm_or_the_rules_find_every_rate(block, tmp_path):
    assert new_trainer(tmp_path, block).train().global_step == 4


def test_an_optimizer_with_a_schedule_that_is_given_to_the_trainer_names_the_adapter(tmp_path):
    model, args = Model(), new_trainer(tmp_path).args
    optimizer = build_optimizer(model, {"name": "adamw", "schedule": "cosine"}, total_steps=4)
    data = [{"input_ids": row} for row in rows()]
    with pytest.raises(RuntimeError, match=r"without optimizers=, and call .*configure_optimizer"):
        Trainer(model, args, train_dataset=data, optimizers=(optimizer, None)).train()


def search(trainer, **choices):
    """Tries each value in turn, and returns the first step's rate in each trial."""
    import optuna

    def objective(metrics):
        rates.append(logged_rates(trainer)[0])
        return 0.0

    rates = []
    trainer.hyperparameter_search(
        lambda trial: {key: trial.suggest_categorical(key, values) for key, values in choices.items()},
        objective,
        n_trials=2,
        backend="optuna",
        sampler=optuna.samplers.GridSampler(choices),
    )
    return sorted(rates)


def test_each_trial_of_a_search_gets_its_own_value(tmp_path):
    trainer = new_trainer(tmp_path, {"name": "sgd", "lr": "${trainer:learning_rate}"})
    assert search(trainer, learning_rate=[0.01, 0.02], max_grad_norm=[0.5]) == [0.01, 0.02]


@pytest.mark.parametrize(
    "choices",
    [{"learning_rate": [0.1, 0.2]}, {"warmup_steps": [0, 2]}, {"max_grad_norm": [0.5, 2.0]}],
    ids=str,
)
def test_a_search_over_what_the_block_ignores_draws_one_warning(choices, tmp_path):
    trainer = new_trainer(tmp_path, {"name": "sgd", "lr": 0.1, "schedule": "constant", "clip_grad_norm": 2})
    with pytest.warns(ConfigWarning) as caught:
        assert search(trainer, **choices) == [0.1, 0.1]
    [message] = [str(warning.message) for warning in caught if warning.category is ConfigWarning]
    assert "hyperparameter_search" in message
    assert f"Write ${{trainer:{next(iter(choices))}}}" in message
