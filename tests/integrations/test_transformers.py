import gc
import os
import weakref

import pytest
import torch
from accelerate import FullyShardedDataParallelPlugin
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    get_linear_schedule_with_warmup,
)

from examples.staged_task import BATCH, CONFIG, CUT, STEPS, rows
from examples.train_transformers import Model, main, new_trainer
from optfactory import ConfigError, ConfigWarning, current_stage
from optfactory.integrations.transformers import configure_optimizer
from tests.integrations.trainers import (
    WHOLE_RECIPE,
    accelerate_with_fsdp,
    as_launched,
    assert_close,
    in_order,
    plain_loop,
    plain_recipe,
    weights_of,
)
from tests.models import frozen_names, moved, weights
from tests.ranks import run_on_ranks

PLAIN = {"max_grad_norm": 0}


@pytest.fixture(autouse=True)
def no_shuffling(monkeypatch):
    monkeypatch.setattr(Trainer, "_get_train_sampler", in_order)


def linear(optimizer):
    return get_linear_schedule_with_warmup(optimizer, 0, STEPS)


def trained(model, folder, resume=None, **options):
    new_trainer(model, folder, **PLAIN | options).train(resume)
    return weights_of(model)


def test_the_example_resumes_in_a_later_stage(tmp_path, capsys):
    main(tmp_path)
    assert "equals the unbroken one" in capsys.readouterr().out


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_trainer_equals_the_plain_loop(accumulate, tmp_path):
    sizes = {"per_device_train_batch_size": BATCH // accumulate, "gradient_accumulation_steps": accumulate}
    assert_close(trained(Model(), tmp_path, **sizes), plain_loop(linear))


def test_each_groups_rate_reaches_the_history_and_the_callbacks_that_report(tmp_path):
    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reported.append(dict(logs))

    reported = []
    args = TrainingArguments(
        tmp_path, use_cpu=True, report_to="none", max_steps=2, logging_steps=1, save_strategy="no"
    )
    trainer = Trainer(
        Model(), args, train_dataset=[{"input_ids": row} for row in rows()], callbacks=[Reporter()]
    )
    configure_optimizer(trainer, CONFIG)
    trainer.train()
    assert current_stage(trainer.optimizer) == "head"
    for logs in (reported, trainer.state.log_history):
        assert [entry["learning_rate/embeddings"] for entry in logs[:2]] == pytest.approx([1.5e-3, 0.75e-3])
        assert logs[1]["learning_rate/default"] == logs[1]["learning_rate"]


def test_arguments_that_will_be_ignored_are_warned_of(tmp_path):
    with pytest.warns(ConfigWarning, match=r"are ignored: learning_rate=0\.1, weight_decay=0\.2\.$"):
        new_trainer(Model(), tmp_path, learning_rate=0.1, weight_decay=0.2)


def test_a_trainer_that_has_an_optimizer_is_refused(tmp_path):
    with pytest.raises(ValueError, match="already has an optimizer"):
        configure_optimizer(new_trainer(Model(), tmp_path), CONFIG)


def test_an_optimizer_that_takes_the_place_of_ours_is_refused(tmp_path):
    trainer = new_trainer(Model(), tmp_path)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
    with pytest.raises(ConfigError, match="about to step a SGD that optfactory did not build"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_new_trainer_resumes_with_the_model_that_the_last_left_in_a_stage(tmp_path):
    class Stop(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            control.should_training_stop = True

    model = Model()
    trainer = new_trainer(model, tmp_path, **PLAIN)
    trainer.add_callback(Stop())
    trainer.train()
    assert frozen_names(model)
    assert_close(trained(model, tmp_path, resume=True), plain_loop(linear))


def test_the_factory_may_be_called_twice(tmp_path):
    trainer = new_trainer(Model(), tmp_path, **PLAIN)
    trainer.create_optimizer()
    trainer.optimizer = None
    trainer.train()
    assert_close(weights_of(trainer.model), plain_loop(linear))


def test_a_pretrained_model_with_tied_weights_and_model_init(tmp_path):
    def make():
        torch.manual_seed(0)
        return GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=8, n_layer=2, n_head=2))

    stages = [{"steps": 1, "train_only": {"layers": 1}}, {"train_only": {"role": "embedding"}}]
    args = TrainingArguments(tmp_path, use_cpu=True, report_to="none", max_steps=2, save_strategy="no")
    trainer = Trainer(
        model_init=make, args=args, train_dataset=[{"input_ids": r, "labels": r} for r in rows()]
    )
    configure_optimizer(trainer, {"name": "decoupled_lionw", "lr": 1e-4, "stages": stages})
    for _ in range(2):
        trainer.train()
        expected = {name for name in weights(make()) if name.startswith(("transformer.h.1", "transformer.w"))}
        assert moved(trainer.model, weights(make())) == expected


def under_ddp(folder):
    as_launched()
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Version 4 cannot load a checkpoint onto "cpu:0".
    Trainer._get_train_sampler = in_order
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
    options["ddp_find_unused_parameters"] = False  # What the Trainer picks with activation checkpointing.
    trainer = new_trainer(Model(), folder, **PLAIN | options)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return weights_of(trainer.model), trained(Model(), folder, str(folder / f"checkpoint-{CUT}"), **options)


def test_the_trainer_under_ddp_equals_one_process_and_resumes(tmp_path):
    (unbroken, resumed), other_rank = run_on_ranks(under_ddp, tmp_path)
    torch.testing.assert_close([resumed, *other_rank], [unbroken] * 3, rtol=0, atol=0)
    assert_close(unbroken, plain_loop(linear))


BY_UNIT = {"name": "sgd", "lr": 0.1, "param_groups": [{"modules": "layers.0", "lr_scale": 0.5}]}
BY_UNIT |= {"schedule": {"name": "linear", "warmup": "25%"}, "clip_grad_norm": 0.05}


def under_fsdp(folder):
    as_launched()
    Trainer._get_train_sampler = in_order

    def sharded_trainer(cfg=CONFIG, **settings):
        plugin = FullyShardedDataParallelPlugin(
            auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=["Block"], **settings
        )
        options = {"per_device_train_batch_size": BATCH // 2, "max_steps": STEPS, "save_steps": CUT}
        args = TrainingArguments(
            folder, use_cpu=True, report_to="none", ddp_backend="gloo", **PLAIN | options
        )
        model, data = Model(), [{"input_ids": row} for row in rows()]
        with accelerate_with_fsdp(plugin):
            trainer = Trainer(model, args, train_dataset=data)
        configure_optimizer(trainer, cfg)
        return trainer

    trainer = sharded_trainer(fsdp_version=2)
    unsharded = [weakref.ref(param) for param in trainer.model.parameters()]
    trainer.train()
    gc.collect()
    assert [param() for param in unsharded] == [None] * len(unsharded)
    resumed = sharded_trainer(fsdp_version=2)
    resumed.train(str(folder / f"checkpoint-{CUT}"))
    with_recipe = sharded_trainer(WHOLE_RECIPE, fsdp_version=2)
    with_recipe.train()
    found = weights_of(trainer.model), weights_of(resumed.model), weights_of(with_recipe.model)

    by_ndim = {"name": "adamw", "param_groups": [{"ndim": 1, "weight_decay": 0}]}
    for cfg in (by_ndim, {"name": "adamw", "disable_grad": "bias"}, CONFIG):
        with pytest.raises(ConfigError, match=r"(?s)flat parameters.*Set use_orig_params"):
            sharded_trainer(cfg, use_orig_params=False).train()
    flat = sharded_trainer(BY_UNIT, use_orig_params=False)
    flat.args.save_strategy = "no"  # On a CPU, FSDP1 cannot gather a state dict.
    flat.train()
    with type(flat.model).summon_full_params(flat.model):
        return *found, [param.detach().clone() for param in flat.model.parameters()]


@pytest.mark.hf_fsdp
def test_the_trainer_under_fsdp_equals_one_process_resumes_and_frees_the_unsharded_weights(tmp_path):
    (unbroken, resumed, with_recipe, flat), _ = run_on_ranks(under_fsdp, tmp_path)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert_close(unbroken, plain_loop(linear))
    assert_close(with_recipe, plain_recipe()[0])
    assert_close(flat, plain_recipe(BY_UNIT)[0])
