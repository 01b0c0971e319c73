"""An optimizer for transformers' `Trainer`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from optfactory._api import Config
from optfactory._problems import warn
from optfactory._step.api import all_stages_trainable
from optfactory.integrations._common import build_afresh, switches_parameters

__all__ = ["configure_optimizer"]

_IGNORED = (
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "optim",
    "optim_args",
)


def configure_optimizer(trainer: Trainer, cfg: Config) -> None:
    """Have `trainer` build its optimizer from `cfg` when training starts, and log each group's rate.

    The schedule and the gradient clipping still come from its `TrainingArguments`.
    """
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ValueError("This Trainer already has an optimizer, or a class to make one from.")
    args, fields = trainer.args, trainer.args.__dataclass_fields__
    if ignored := [
        f"{key}={getattr(args, key)}" for key in _IGNORED if getattr(args, key) != fields[key].default
    ]:
        warn(
            f"The optimizer comes from its config, so these TrainingArguments are ignored: {', '.join(ignored)}."
        )
    adapter = _Adapter(cfg, trainer.accelerator)
    # The Trainer takes anything but an Optimizer class for a factory's class: it calls factory()(model).
    factory_class: Any = lambda: adapter.build  # noqa: E731
    trainer.optimizer_cls_and_kwargs = factory_class, {}
    # It goes first, so that the callbacks that report the logs find the rates in them.
    trainer.callback_handler.callbacks.insert(0, adapter)


class _Adapter(TrainerCallback):
    def __init__(self, cfg: Config, accelerator: Any) -> None:
        self._cfg = cfg
        self._accelerator = accelerator
        self._until_training = ExitStack()
        self._rates: dict[str, float] = {}

    def build(self, model: nn.Module) -> Optimizer:
        """Between this call and the start of training, the Trainer wraps the model and loads a checkpoint."""
        self._until_training.close()
        optimizer = build_afresh(model, self._cfg)
        if switches_parameters(optimizer):
            self._accelerator.ddp_handler.find_unused_parameters = True
        self._until_training.enter_context(all_stages_trainable(optimizer))
        return optimizer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._until_training.close()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """The scheduler has not moved on yet, so these are the rates that the step used."""
        groups = kwargs["optimizer"].param_groups
        self._rates = {f"learning_rate/{g['name']}": float(g["lr"]) for g in groups if "name" in g}

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if "learning_rate" in kwargs["logs"]:
            kwargs["logs"].update(self._rates)
            state.log_history[-1].update(self._rates)  # The Trainer has already taken its copy.
