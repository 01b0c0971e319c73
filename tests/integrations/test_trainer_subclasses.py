"""A Trainer subclass's own optimizer code is named where something of it is lost, and only there."""

from dataclasses import dataclass

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from examples.staged_task import rows
from examples.train_transformers import Model
from optfactory import ConfigWarning
from optfactory.integrations.transformers import configure_optimizer
from tests.integrations.trainers import weights_of

BLOCK = {"name": "adamw", "lr": 1e-3, "weight_decay": 0.1}


@dataclass
class Arguments(TrainingArguments):
    table_lr: float | None = None
    final_factor: float | None = None
    unrelated: int = 0


@dataclass
class Extras:
    bias_ratio: float | None = None


def tables(model):
    return [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]


class WithOptions(Trainer):
    """Like axolotl's and LLaMA-Factory's, it is the plain Trainer until an option is set."""

    def __init__(self, *args, bias_ratio=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.extras = Extras(bias_ratio)

    def create_optimizer(self):
        optimizer = super().create_optimizer()
        if self.extras.bias_ratio:
            optimizer.param_groups[1]["lr"] *= self.extras.bias_ratio
        if self.args.table_lr:
            own, first = set(tables(self.model)), optimizer.param_groups[0]
            first["params"] = [param for param in first["params"] if param not in own]
            optimizer.add_param_group({"params": [*own], "lr": self.args.table_lr, "weight_decay": 0.1})
        return optimizer

    def create_scheduler(self, num_training_steps, optimizer=None):
        if self.args.final_factor is None:
            return super().create_scheduler(num_training_steps, optimizer)
        self.lr_scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1, self.args.final_factor)
        return self.lr_scheduler


def trained(kind, folder, cfg=BLOCK, keywords={}, **options):  # noqa: B006
    args = Arguments(
        str(folder),
        use_cpu=True,
        report_to="none",
        max_steps=2,
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    trainer = kind(Model(), args, train_dataset=[{"input_ids": row} for row in rows()], **keywords)
    configure_optimizer(trainer, cfg)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    ("cfg", "options"),
    [
        (BLOCK | {"schedule": "cosine"}, {"unrelated": 1}),
        (BLOCK, {"final_factor": 0.5}),
        (BLOCK | {"param_groups": [{"role": "embedding", "lr": 0.25}]}, {"table_lr": 0.25}),
        (BLOCK | {"param_groups": [{"role": "embedding", "lr": "${trainer:table_lr}"}]}, {"table_lr": 0.25}),
    ],
    ids=["no option", "its scheduler runs", "the block does the same", "the block reads the option"],
)
def test_a_subclass_that_loses_nothing_draws_no_warning(cfg, options, tmp_path):
    assert trained(WithOptions, tmp_path, cfg, **options).state.global_step == 2


@pytest.mark.parametrize("rate", [0.25, TrainingArguments.learning_rate])
def test_an_option_in_the_arguments_is_named_with_its_effect(rate, tmp_path):
    message = rf"WithOptions\.create_optimizer\. It would give lr={rate} to model\.tok_.*: table_lr={rate}\. "
    with pytest.warns(ConfigWarning, match=message):
        trained(WithOptions, tmp_path, table_lr=rate, unrelated=1)


def test_an_option_in_the_trainers_other_arguments_is_named(tmp_path):
    with pytest.warns(ConfigWarning, match=r"no effect: bias_ratio=16\. .* or unset bias_ratio\.$"):
        trained(WithOptions, tmp_path, keywords={"bias_ratio": 16})


def test_a_schedule_of_the_subclass_is_named_where_the_block_has_one(tmp_path):
    with pytest.warns(ConfigWarning, match=r"bypasses WithOptions\.create_scheduler\. .*final_factor=0\.5"):
        trained(WithOptions, tmp_path, BLOCK | {"schedule": "cosine"}, final_factor=0.5)


class OtherClass(Trainer):
    @staticmethod
    def get_optimizer_cls_and_kwargs(args, model=None):
        return torch.optim.RMSprop, {"lr": args.learning_rate}


class NoDecay(Trainer):
    def get_decay_parameter_names(self, model):
        return []


class Temperature(Trainer):
    temperature = torch.nn.Parameter(torch.ones(()))

    def create_optimizer(self):
        super().create_optimizer().add_param_group({"params": [self.temperature]})


class Hooked(Trainer):
    def create_optimizer(self):
        self.handle = super().create_optimizer().register_step_post_hook(print)


class NeedsValues(Trainer):
    def create_optimizer(self):
        self.largest = max(param.max().item() for param in self.model.parameters())


class Meddling(Trainer):
    def create_optimizer(self):
        for param in tables(self.model):
            param.requires_grad = False
        for param in self.model.parameters():
            param.data.zero_()
        self.args.max_grad_norm = torch.rand(()).item() * 1e-9
        return super().create_optimizer()


@pytest.mark.parametrize(
    ("kind", "effect"),
    [
        (OtherClass, "get_optimizer_cls_and_kwargs. It would use RMSprop"),
        (NoDecay, "get_decay_parameter_names. It would give weight_decay=0.0 to"),
        (Temperature, "create_optimizer. It would train tensors that are outside the model"),
        (Hooked, "create_optimizer. It would hook into the optimizer; set the trainer's handle"),
        (NeedsValues, "create_optimizer. What it would do is unknown"),
        (Meddling, "create_optimizer. It would leave out model"),
    ],
)
def test_what_an_override_would_do_is_named_and_does_not_happen(kind, effect, tmp_path):
    with pytest.warns(ConfigWarning, match=rf"bypasses {kind.__name__}\.{effect}"):
        trainer = trained(kind, tmp_path)
    expected = trained(Trainer, tmp_path)
    torch.testing.assert_close(weights_of(trainer.model), weights_of(expected.model), rtol=0, atol=0)


class Averaging(TrainerCallback):
    def __init__(self, model):
        self.averages = [param.detach().clone() for param in model.parameters()]

    def on_step_end(self, *args, **kwargs):
        assert not self.averages[0].is_meta


@pytest.mark.parametrize(
    ("effect", "words"),
    [
        (lambda trainer: trainer.add_callback(Averaging(trainer.model)), "callback_handler"),
        (lambda trainer: setattr(trainer.args, "max_grad_norm", 0.01), "trainer's args"),
        (lambda trainer: tables(trainer.model)[0].register_hook(print), "hook into the gradients"),
    ],
)
def test_what_an_override_does_besides_is_named_and_leaves_the_real_trainer_alone(effect, words, tmp_path):
    class Busy(Trainer):
        def create_optimizer(self):
            effect(self)
            return super().create_optimizer()

    with pytest.warns(ConfigWarning, match=words):
        trained(Busy, tmp_path)
