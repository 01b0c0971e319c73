"""The block's schedule, clipping and monitoring under Lightning, and a GAN's two optimizers."""

import csv

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

from examples.train_lightning import Model, new_trainer
from optfactory import ConfigError, ConfigWarning, build_optimizer
from optfactory.integrations.lightning import configure_optimizer
from tests.integrations.trainers import (
    IN_BACKWARD,
    IN_SAMPLES,
    RECIPE,
    WHOLE_RECIPE,
    as_launched,
    assert_close,
    assert_logged,
    plain_recipe,
    weights_of,
)
from tests.models import frozen_names
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class WithRecipe(Model):
    def configure_optimizers(self):
        return configure_optimizer(self, WHOLE_RECIPE)


def logged(folder):
    with (folder / "lightning_logs/version_0/metrics.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_fit_with_a_recipe_equals_the_plain_loop_logs_and_resumes(accumulate, tmp_path):
    model, resumed = WithRecipe(), WithRecipe()
    new_trainer(tmp_path, accumulate_grad_batches=accumulate).fit(model)
    weights, stats = plain_recipe()
    assert_close(weights_of(model), weights)
    assert_logged({int(row["step"]) + 1: row for row in logged(tmp_path) if row["update_norm/table"]}, stats)

    new_trainer(tmp_path, accumulate_grad_batches=accumulate).fit(resumed, ckpt_path=tmp_path / "step=5.ckpt")
    torch.testing.assert_close(weights_of(resumed), weights_of(model), rtol=0, atol=0)


def test_clipping_twice_is_refused_before_anything_is_frozen(tmp_path):
    model = WithRecipe()
    with pytest.raises(ConfigError, match=r"clip_grad_norm: the Trainer has gradient_clip_val=0\.5 too"):
        new_trainer(tmp_path, gradient_clip_val=0.5).fit(model)
    assert not frozen_names(model)


class Counting(LightningModule):
    def __init__(self, **keys):
        super().__init__()
        self.table, self.keys, self.rates = nn.Embedding(10, 2).requires_grad_(False), keys, []

    def training_step(self, batch):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return self.table(batch).sum()

    def configure_optimizers(self):
        return configure_optimizer(self, {"name": "sgd", "lr": 1.0, "enable_grad": {"rows": 3}} | self.keys)

    def fit(self, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        Trainer(accelerator="cpu", **quiet, **options).fit(self, DataLoader(range(10)))
        return self


def test_a_second_fit_holds_the_same_rows():
    model = Counting().fit(max_epochs=1)
    before = model.table.weight.clone()
    assert (model.fit(max_epochs=1).table.weight != before).any(1).nonzero().tolist() == [[3]]


def test_a_fast_dev_run_is_no_run_for_the_warm_up_to_fit_into():
    assert len(Counting(schedule={"name": "cosine", "warmup": 100}).fit(fast_dev_run=True).rates) == 1


def test_the_length_follows_an_accumulation_scheduler():
    model = Counting(schedule="linear").fit(
        max_epochs=2, callbacks=[GradientAccumulationScheduler({0: 10, 1: 4})]
    )
    assert sorted(set(model.rates)) == [0.25, 0.5, 0.75, 1]


def test_going_on_with_a_new_optimizer_is_warned_of():
    model = Counting(schedule="linear").fit(max_epochs=1)
    model.trainer.fit_loop.max_epochs = 2
    with pytest.warns(ConfigWarning, match="starts at step 10, but the optimizer has taken 0"):
        model.trainer.fit(model, DataLoader(range(10)))


def test_a_second_schedule_is_refused(tmp_path):
    class Twice(Model):
        def configure_optimizers(self):
            optimizer = configure_optimizer(self, RECIPE)
            return [optimizer], [{"scheduler": StepLR(optimizer, 1), "interval": "step"}]

    with pytest.raises(RuntimeError, match="A run has one schedule"):
        new_trainer(tmp_path).fit(Twice())


BLOCKS = [
    {
        "name": "adamw",
        "lr": lr,
        "eps": 1e-3,
        "scope": {"modules": scope},
        "schedule": {"name": "linear", "warmup": "25%"},
        "clip_grad_norm": 0.1,
        "monitor_every": 4,
        "stages": [{"steps": "0.5ep", "frozen_modules": f"{scope}.0"}, {}],
    }
    for scope, lr in [("generator", 1e-2), ("critic", 3e-2)]
]
NOISE = torch.linspace(-1, 1, 64).view(16, 4)


class Gan(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))

    def configure_optimizers(self):
        return [configure_optimizer(self, block) for block in BLOCKS]

    def loss(self, noise, side):
        fake = self.critic(self.generator(noise))
        return (fake.square() + (self.critic(noise) - 1).square() if side else (fake - 1).square()).mean()

    def training_step(self, noise):
        for side, optimizer in enumerate(self.optimizers()):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(noise, side))
                optimizer.step()


def plain_gan():
    gan = Gan()
    optimizers = [build_optimizer(gan, block, total_steps=8, steps_per_epoch=4) for block in BLOCKS]
    for noise in NOISE.split(4) * 2:
        for side, optimizer in enumerate(optimizers):
            gan.zero_grad()
            gan.loss(noise, side).backward()
            optimizer.step()
    return weights_of(gan)


def fit_gan(gan, folder, **options):
    options = {"max_epochs": 2, "enable_checkpointing": False, "enable_progress_bar": False} | options
    Trainer(accelerator="cpu", logger=CSVLogger(folder), **options).fit(gan, DataLoader(NOISE, 4))
    return weights_of(gan)


def test_a_gan_gets_two_optimizers_also_in_a_second_fit(tmp_path):
    gan = Gan()
    assert_close(fit_gan(gan, tmp_path), plain_gan())
    rows = logged(tmp_path)
    for number in (0, 1):
        assert [row["step"] for row in rows if row[f"optimizer_{number}/grad_norm"]] == ["3", "7"]

    for optimizer in gan.configure_optimizers():  # As a fit that stops in the first stages leaves it.
        assert len(optimizer.param_groups[0]["params"]) == 4
    assert len(frozen_names(gan)) == 4
    gan.load_state_dict(Gan().state_dict())
    assert_close(fit_gan(gan, tmp_path), plain_gan())


def test_max_steps_is_no_length_for_either_of_two_optimizers(tmp_path):
    with pytest.raises(ConfigError, match="'25%' needs total_steps"):
        fit_gan(Gan(), tmp_path, max_steps=8)


def gan_under_ddp(folder):
    as_launched()
    strategy = DDPStrategy(cluster_environment=LightningEnvironment())
    trainer = {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
    return fit_gan(Gan(), folder, **trainer)


def test_under_ddp_the_stages_of_two_optimizers_are_averaged(tmp_path):
    assert_close(run_on_ranks(gan_under_ddp, tmp_path), [plain_gan()] * 2)


class WithCurves(Model):
    cfg = IN_SAMPLES

    def configure_optimizers(self):
        return configure_optimizer(self, self.cfg)


def test_curves_in_samples_equal_the_plain_loop(tmp_path):
    new_trainer(tmp_path, accumulate_grad_batches=2).fit(model := WithCurves())
    assert_close(weights_of(model), plain_recipe(IN_SAMPLES)[0])


def test_clipping_that_would_hide_spikes_is_refused(tmp_path):
    model = WithCurves()
    model.cfg = IN_SAMPLES | {"clip_grad_norm": None}
    with pytest.raises(ConfigError, match=r"skip_spikes: .*would hide every spike"):
        new_trainer(tmp_path, gradient_clip_val=0.5).fit(model)


class InBackward(Model):
    def configure_optimizers(self):
        return configure_optimizer(self, IN_BACKWARD)

    def on_after_backward(self):
        assert all(param.grad is None for param in self.parameters())


def test_step_in_backward_equals_the_plain_loop(tmp_path):
    new_trainer(tmp_path).fit(model := InBackward())
    assert_close(weights_of(model), plain_recipe(IN_BACKWARD | {"step_in_backward": False})[0])


@pytest.mark.parametrize("option", ["accumulate_grad_batches", "gradient_clip_val"])
def test_step_in_backward_is_refused_beside_clipping_and_accumulation(option, tmp_path):
    with pytest.raises(ConfigError, match=f"step_in_backward: the Trainer has {option}=2"):
        new_trainer(tmp_path, **{option: 2}).fit(InBackward())
