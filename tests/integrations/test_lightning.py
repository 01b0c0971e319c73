import csv

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import CosineAnnealingLR

from examples.staged_task import CONFIG, STEPS, new_model
from examples.train_lightning import Model, main, new_trainer
from optfactory import ConfigError, ConfigWarning, build_optimizer, current_stage, set_stage
from optfactory.integrations.lightning import configure_optimizer
from tests.integrations.trainers import as_launched, assert_close, plain_loop, weights_of
from tests.models import frozen_names
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

# No stages, but other flags than the module comes with.
SWAP = {"name": "sgd", "lr": 0.1, "enable_grad": "output", "disable_grad": "embeddings"}


def cosine(optimizer):
    return CosineAnnealingLR(optimizer, STEPS)


def fitted(model, folder, **options):
    new_trainer(folder, **options).fit(model)
    return weights_of(model)


def test_the_example_resumes_in_a_later_stage_and_logs_rates_by_group_name(tmp_path):
    main(tmp_path)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        first = next(csv.DictReader(file))
    rates = {
        name: float(first[f"lr-DecoupledAdamW/{name}"]) for name in ("default", "no_decay", "embeddings")
    }
    assert rates == pytest.approx({"default": 3e-3, "no_decay": 3e-3, "embeddings": 1.5e-3})


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_fit_equals_the_plain_loop(accumulate, tmp_path):
    assert_close(fitted(Model(), tmp_path, accumulate_grad_batches=accumulate), plain_loop(cosine))


def test_a_second_fit_trains_what_the_first_left_frozen(tmp_path):
    model, trainer = Model(), new_trainer(tmp_path / "first", limit_train_batches=2, max_epochs=1)
    trainer.fit(model)
    assert len(frozen_names(model)) == len(list(model.parameters())) - 1
    model.model.load_state_dict(new_model().state_dict())
    assert_close(fitted(model, tmp_path / "second"), plain_loop(cosine))


def test_a_failed_second_build_leaves_the_flags_as_they_were():
    model = Model()
    configure_optimizer(model, CONFIG)
    frozen = frozen_names(model)
    with pytest.raises(ConfigError):
        configure_optimizer(model, {"name": "sgd", "frozen_modules": "nothing"})
    assert frozen_names(model) == frozen


def test_set_stage_takes_lightnings_wrapper(tmp_path):
    class Hurried(Model):
        def on_train_start(self):
            set_stage(self.optimizers(), "all")

    trainer = new_trainer(tmp_path, limit_train_batches=1, max_epochs=1)
    trainer.fit(Hurried())
    assert current_stage(trainer.optimizers[0]) == "all"


class Swapping(Model):
    def __init__(self, build=configure_optimizer):
        super().__init__()
        self.model.output.requires_grad_(False)
        self.build = build

    def configure_optimizers(self):
        optimizer = self.build(self, SWAP)
        return [optimizer], [{"scheduler": cosine(optimizer), "interval": "step"}]


def under_ddp(folder):
    as_launched()

    def ddp():
        return {"strategy": DDPStrategy(cluster_environment=LightningEnvironment()), "devices": 2}

    model, resumed = Model(), Model()
    found = {"staged": fitted(model, folder / "first", **ddp())}
    new_trainer(folder / "second", **ddp()).fit(resumed, ckpt_path=folder / "first/step=5.ckpt")
    found["resumed"] = weights_of(resumed)
    model.model.load_state_dict(new_model().state_dict())
    found["again"] = fitted(model, folder / "third", accumulate_grad_batches=2, **ddp())
    found["swapped"] = fitted(Swapping(), folder / "fourth", **ddp())
    with pytest.raises(RuntimeError, match=r"(?s)would drift apart.*optfactory\.integrations"):
        fitted(Swapping(build_optimizer), folder / "fifth", **ddp())
    return found


def test_a_fit_under_ddp_equals_one_process_and_resumes(tmp_path):
    first, second = run_on_ranks(under_ddp, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first["resumed"], first["staged"], rtol=0, atol=0)
    assert_close([first["staged"], first["again"]], [plain_loop(cosine)] * 2)
    assert_close(first["swapped"], plain_loop(cosine, model=Swapping().model, cfg=SWAP))


class Sharded(Model):
    def configure_model(self):
        self.double()  # In float32, torch 2.7 on gloo sums the gradients and does not average.
        for module in (*self.model.layers, self.model):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def under_fsdp2(folder):
    as_launched()

    def fit(is_distributed, name, **options):
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=is_distributed)
        strategy.cluster_environment, model = LightningEnvironment(), Sharded()
        new_trainer(folder / name, strategy=strategy, devices=2).fit(model, **options)
        return weights_of(model)

    return [
        (fit(is_distributed, name), fit(is_distributed, "resumed", ckpt_path=folder / name / "step=5.ckpt"))
        for is_distributed, name in [(True, "sharded"), (False, "whole")]
    ]


def test_a_fit_under_fsdp2_equals_one_process_and_resumes_from_both_formats(tmp_path):
    for unbroken, resumed in run_on_ranks(under_fsdp2, tmp_path)[0]:
        assert_close(unbroken, plain_loop(cosine, new_model().double()))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


class Plain(Model):
    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.lr, self.backbone = cfg, 1e-3, self.model.layers

    def configure_optimizers(self):
        return configure_optimizer(self, self.cfg)


def test_the_rate_finder_is_named_before_decoupled_decay_wipes_the_weights(tmp_path):
    tuner = Tuner(new_trainer(tmp_path))
    with pytest.warns(ConfigWarning, match="initial_lr is 1e-08.*lr_find"):
        tuner.lr_find(Plain({"name": "decoupled_adamw"}), num_training=4, update_attr=False)


def test_backbone_finetuning_is_named(tmp_path):
    cfg = {"name": "sgd", "lr": 0.1, "param_groups": [{"modules": "output", "lr_scale": 2}]}
    trainer = new_trainer(tmp_path, limit_train_batches=2)
    trainer.callbacks.append(BackboneFinetuning(1, lambda epoch: 1))
    with pytest.warns() as caught:
        trainer.fit(Plain(cfg))
    said = [str(warning.message) for warning in caught if warning.category is ConfigWarning]
    assert ["frozen in the plan" in text for text in said] == [True, False]
    assert "BackboneFinetuning" in said[1]
