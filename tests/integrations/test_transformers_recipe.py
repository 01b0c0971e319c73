"""The block's schedule, clipping and monitoring under transformers' Trainer."""

import json

import pytest
import torch
from transformers import Trainer, TrainingArguments

from examples.staged_task import BATCH, CUT, STEPS, rows
from examples.train_transformers import Model
from optfactory import ConfigError, ConfigWarning
from optfactory.integrations.transformers import configure_optimizer
from tests.integrations.trainers import (
    IN_BACKWARD,
    IN_SAMPLES,
    RECIPE,
    WHOLE_RECIPE,
    assert_close,
    assert_logged,
    in_order,
    plain_recipe,
    weights_of,
)


@pytest.fixture(autouse=True)
def no_shuffling(monkeypatch):
    monkeypatch.setattr(Trainer, "_get_train_sampler", in_order)


def trainer_for(cfg, folder, data=None, **options):
    defaults = {
        "per_device_train_batch_size": BATCH,
        "num_train_epochs": 1,
        "save_steps": CUT,
        "logging_steps": 1,
    }
    args = TrainingArguments(
        str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **defaults | options
    )
    trainer = Trainer(Model(), args, train_dataset=data or [{"input_ids": row} for row in rows()])
    configure_optimizer(trainer, cfg)
    return trainer


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_trainer_with_a_recipe_equals_the_plain_loop_logs_and_resumes(accumulate, tmp_path):
    sizes = {"per_device_train_batch_size": BATCH // accumulate, "gradient_accumulation_steps": accumulate}
    trainer, resumed = (trainer_for(WHOLE_RECIPE, tmp_path, **sizes) for _ in range(2))
    trainer.train()
    weights, stats = plain_recipe()
    assert_close(weights_of(trainer.model), weights)
    history = trainer.state.log_history
    assert_logged({logs["step"]: logs for logs in history if "update_norm/table" in logs}, stats)
    for logs in (history[2], history[11]):
        assert logs["learning_rate"] == logs["learning_rate/default"] == pytest.approx(logs["lr/default"])
    assert trainer.args.max_grad_norm == 1.0

    resumed.train(str(tmp_path / f"checkpoint-{CUT}"))
    torch.testing.assert_close(weights_of(resumed.model), weights_of(trainer.model), rtol=0, atol=0)


def test_the_trainers_limit_is_applied_after_the_monitor_has_measured(tmp_path):
    cfg = {"name": "sgd", "lr": 1.0, "schedule": "constant", "monitor_every": 1}
    trainer = trainer_for(cfg, tmp_path, max_steps=1, max_grad_norm=0.01)
    trainer.train()
    logs = trainer.state.log_history[0]
    assert logs["grad_norm/default"] == pytest.approx(logs["grad_norm"], rel=1e-3)
    assert logs["update_norm/default"] == pytest.approx(0.01, rel=1e-3)
    assert trainer.args.max_grad_norm == 0.01 < logs["grad_norm"]


def test_the_trainers_default_clipping_does_not_undercut_a_higher_limit(tmp_path):
    cfg = {"name": "sgd", "lr": 1.0, "schedule": "constant", "clip_grad_norm": 100, "monitor_every": 1}
    weights, stats = plain_recipe(cfg)
    assert max(each["grad_norm"] for each in stats) > 1
    trainer = trainer_for(cfg, tmp_path)
    trainer.train()
    assert_close(weights_of(trainer.model), weights)


def test_the_users_own_schedule_and_clipping_are_named_and_not_applied(tmp_path):
    trainer = trainer_for(RECIPE, tmp_path, lr_scheduler_type="cosine", warmup_steps=4, max_grad_norm=0.001)
    with pytest.warns(ConfigWarning) as caught:
        trainer.train()
    assert [str(w.message).partition("ignored: ")[2] for w in caught if w.category is ConfigWarning] == [
        "lr_scheduler_type=cosine, warmup_steps=4.",
        "max_grad_norm=0.001.",
    ]
    assert_close(weights_of(trainer.model), plain_recipe(RECIPE)[0])


def test_a_second_train_says_that_the_schedule_is_over(tmp_path):
    trainer = trainer_for(RECIPE, tmp_path)
    trainer.train()
    with pytest.warns(ConfigWarning, match="starts at step 0, but the optimizer has taken 12"):
        trainer.train()


def test_a_stream_has_no_epochs(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter({"input_ids": row} for row in rows())

    with pytest.raises(ConfigError, match=r"'0\.5ep' needs steps_per_epoch"):
        trainer_for(RECIPE, tmp_path, Stream(), max_steps=STEPS).train()
    trainer = trainer_for(RECIPE | {"steps_per_epoch": STEPS}, tmp_path, Stream(), max_steps=STEPS)
    trainer.train()
    assert_close(weights_of(trainer.model), plain_recipe(RECIPE)[0])


def test_curves_in_samples_equal_the_plain_loop(tmp_path):
    sizes = {"per_device_train_batch_size": BATCH // 2, "gradient_accumulation_steps": 2}
    trainer = trainer_for(IN_SAMPLES | {"clip_grad_norm": None}, tmp_path, max_grad_norm=0.05, **sizes)
    trainer.train()
    assert_close(weights_of(trainer.model), plain_recipe(IN_SAMPLES)[0])
    # The guard has seen the norms from before the Trainer's limit.
    assert min(json.loads(trainer.optimizer.param_groups[0]["skip_spikes_state"])["norms"]) > 0.1


def test_a_resume_with_twice_the_batch_says_where_the_run_now_is(tmp_path):
    trainer_for(RECIPE, tmp_path).train()
    resumed = trainer_for(RECIPE, tmp_path, gradient_accumulation_steps=2)
    with pytest.warns(ConfigWarning, match=f"with steps_per_epoch {STEPS}. That is now {STEPS // 2}"):
        resumed.train(str(tmp_path / f"checkpoint-{CUT}"))


def test_step_in_backward_equals_the_plain_loop_and_resumes(tmp_path):
    trainer, resumed = (trainer_for(IN_BACKWARD, tmp_path, max_grad_norm=0) for _ in range(2))
    trainer.train()
    assert_close(weights_of(trainer.model), plain_recipe(IN_BACKWARD | {"step_in_backward": False})[0])
    norms = [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row]
    assert len(norms) == 4  # Only those that the monitor has measured.
    assert all(norms)
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{CUT}"))
    torch.testing.assert_close(weights_of(resumed.model), weights_of(trainer.model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "Set max_grad_norm=0"),
        ({"max_grad_norm": 0, "gradient_accumulation_steps": 2}, "accumulation_steps=2"),
    ],
)
def test_step_in_backward_is_refused_beside_clipping_and_accumulation(options, words, tmp_path):
    with pytest.raises(ConfigError, match=f"(?s)step_in_backward: .*{words}"):
        trainer_for(IN_BACKWARD, tmp_path, **options).train()
