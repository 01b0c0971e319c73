"""The block's schedule, clipping and monitoring under Composer's Trainer."""

import pytest
import torch
from torch.utils.data import DataLoader

from examples.staged_task import BATCH, CUT, STEPS, rows
from optfactory import ConfigError, ConfigWarning
from tests.integrations.trainers import (
    IN_BACKWARD,
    IN_SAMPLES,
    RECIPE,
    WHOLE_RECIPE,
    assert_close,
    assert_logged,
    plain_recipe,
    weights_of,
)

pytestmark = [pytest.mark.composer, pytest.mark.filterwarnings("ignore:::composer")]


def trainer_for(cfg, folder, more_algorithms=(), **options):
    from composer import Trainer
    from composer.loggers import InMemoryLogger

    from examples.train_composer import Model
    from optfactory.integrations.composer import StagedTraining, configure_optimizer

    model = Model()
    defaults = {
        "algorithms": [StagedTraining(), *more_algorithms],
        "loggers": [InMemoryLogger()],
        "train_dataloader": DataLoader(rows(), BATCH),
        "max_duration": "1ep",
        "save_folder": str(folder),
        "save_filename": "{batch}.pt",
        "save_interval": f"{CUT}ba",
    }
    optimizer = configure_optimizer(model, cfg)
    return Trainer(model=model, optimizers=optimizer, progress_bar=False, device="cpu", **defaults | options)


def fit(trainer, **options):
    trainer.fit(**options)
    trainer.close()
    return weights_of(trainer.state.model)


@pytest.mark.parametrize("duration", ["1ep", f"{STEPS}ba", f"{STEPS * BATCH}sp"])
def test_a_fit_with_a_recipe_equals_the_plain_loop_logs_and_resumes(duration, tmp_path):
    trainer = trainer_for(WHOLE_RECIPE, tmp_path / "first", max_duration=duration)
    unbroken, (weights, stats) = fit(trainer), plain_recipe()
    assert_close(unbroken, weights)
    found = {}
    for key, values in trainer.logger.destinations[0].data.items():
        for time, value in values if key in stats[-1] else ():
            found.setdefault(int(time.batch), {})[key] = value
    assert_logged(found, stats)

    resumed = trainer_for(
        WHOLE_RECIPE, tmp_path, max_duration=duration, load_path=str(tmp_path / f"first/{CUT}.pt")
    )
    torch.testing.assert_close(fit(resumed), unbroken, rtol=0, atol=0)


def test_the_length_may_come_with_fit(tmp_path):
    trainer = trainer_for(RECIPE, tmp_path, max_duration=None, train_dataloader=None)
    found = fit(trainer, duration="1ep", train_dataloader=DataLoader(rows(), BATCH))
    assert_close(found, plain_recipe(RECIPE)[0])


def test_a_run_that_is_made_longer_says_so(tmp_path):
    trainer = trainer_for(RECIPE, tmp_path)
    trainer.fit()
    with pytest.warns(ConfigWarning, match="The run now has 24 steps, and goes on from step 12"):
        fit(trainer, duration="1ep")
    resumed = trainer_for(RECIPE, tmp_path / "on", max_duration="2ep", load_path=str(tmp_path / f"{CUT}.pt"))
    with pytest.warns(ConfigWarning, match="was 'cosine over 12 steps.*is 'cosine over 24 steps"):
        fit(resumed)


def test_the_users_scheduler_is_named_and_not_applied(tmp_path):
    from composer.optim import ConstantScheduler, LinearScheduler

    with pytest.warns(ConfigWarning, match="Composer's scheduler is switched off"):
        trainer = trainer_for(RECIPE, tmp_path / "linear", schedulers=LinearScheduler())
    assert_close(fit(trainer), plain_recipe(RECIPE)[0])
    assert_close(fit(trainer_for(RECIPE, tmp_path, schedulers=ConstantScheduler())), plain_recipe(RECIPE)[0])


def test_what_cannot_work_is_refused_before_a_step(tmp_path):
    from composer.algorithms import GradientClipping

    with pytest.raises(ConfigError, match="would be clipped twice"):
        trainer_for(RECIPE, tmp_path, [GradientClipping("norm", 1.0)])
    for cfg, options, error, words in [
        (RECIPE, {"max_duration": "1000tok"}, ConfigError, "'25%' needs total_steps"),
        (RECIPE | {"schedule": {"name": "cosine", "warmup": 99}}, {}, ConfigError, "warmup: .*99"),
        (RECIPE, {"algorithms": []}, RuntimeError, r"algorithms=\[StagedTraining"),
    ]:
        trainer = trainer_for(cfg, tmp_path, **options)
        with pytest.raises(error, match=words):
            trainer.fit()
        trainer.close()
        assert trainer.state.timestamp.batch == 0


def test_curves_in_samples_equal_the_plain_loop(tmp_path):
    assert_close(fit(trainer_for(IN_SAMPLES, tmp_path)), plain_recipe(IN_SAMPLES)[0])


def test_step_in_backward_equals_the_plain_loop_unless_microbatches_or_clipping_rule_it_out(tmp_path):
    from composer.algorithms import GradientClipping

    expected, _ = plain_recipe(IN_BACKWARD | {"step_in_backward": False})
    assert_close(fit(trainer_for(IN_BACKWARD, tmp_path / "whole")), expected)
    with pytest.raises(ConfigError, match="step_in_backward: Composer has device_train_microbatch_size=2"):
        fit(trainer_for(IN_BACKWARD, tmp_path / "parts", device_train_microbatch_size=2))
    with pytest.raises(ConfigError, match="step_in_backward: Composer has the gradient_clipping"):
        trainer_for(IN_BACKWARD, tmp_path / "clipped", [GradientClipping("norm", 1.0)])
