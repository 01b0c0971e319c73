"""An optimizer for transformers' `Trainer`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from optfactory._api import Config, plan_optimizer
from optfactory._model.inventory import named_parameters
from optfactory._problems import Place, warn
from optfactory._step.api import all_stages_trainable
from optfactory._step.driver import driven
from optfactory._step.run import Run
from optfactory.integrations import _deepspeed
from optfactory.integrations._common import build_afresh, is_ours, switches_parameters
from optfactory.integrations._flat import check_flat_parameters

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
    has_builder = trainer.optimizer_cls_and_kwargs is not None or "create_optimizer" in vars(trainer)
    if trainer.optimizer is not None or has_builder:
        raise ValueError("This Trainer already has an optimizer, or a class to make one from.")
    args, fields = trainer.args, trainer.args.__dataclass_fields__
    if ignored := [
        f"{key}={getattr(args, key)}" for key in _IGNORED if getattr(args, key) != fields[key].default
    ]:
        warn(
            f"The optimizer comes from its config, so these TrainingArguments are ignored: {', '.join(ignored)}."
        )
    if config := _deepspeed_config(trainer):
        _deepspeed.adapt_config(config)
    adapter = _Adapter(trainer, cfg)
    vars(trainer)["create_optimizer"] = adapter.create_optimizer
    vars(trainer)["compute_loss"] = adapter.holding_frozen(trainer.compute_loss)
    # It goes first, so that the callbacks that report the logs find the rates in them.
    trainer.callback_handler.callbacks.insert(0, adapter)


def _flattens_parameters(trainer: Trainer) -> bool:
    plugin = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    return plugin is not None and getattr(plugin, "fsdp_version", 1) == 1 and not plugin.use_orig_params


def _deepspeed_config(trainer: Trainer) -> dict[str, Any]:
    return trainer.accelerator.state.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else {}


class _Adapter(TrainerCallback):
    def __init__(self, trainer: Trainer, cfg: Config) -> None:
        self._trainer = trainer
        self._cfg = cfg
        model: Any = trainer.model
        self._plan_before_flattening = plan_optimizer(model, cfg) if _flattens_parameters(trainer) else None
        self._until_training = ExitStack()
        self._rates: dict[str, float] = {}
        self._held: tuple[Run, dict[str, nn.Parameter]] | None = None
        """While a PEFT model trains: the run, and the model's parameters by name."""

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        """Between this call and the start of training, the Trainer wraps the model and loads a checkpoint."""
        trainer: Any = self._trainer
        if trainer.optimizer is None:
            self._until_training.close()
            optimizer = self._build(trainer.model if model is None else model)
            if switches_parameters(optimizer):
                # Version 4 makes Accelerate's handler from this argument later, and version 5 has made it.
                trainer.args.ddp_find_unused_parameters = True
                if handler := trainer.accelerator.ddp_handler:
                    handler.find_unused_parameters = True
            self._until_training.enter_context(all_stages_trainable(optimizer))
            trainer.optimizer = optimizer
        return Trainer.create_optimizer(trainer)  # With an optimizer in place, it only adds wrappers.

    def _build(self, model: nn.Module) -> Optimizer:
        if self._plan_before_flattening:
            check_flat_parameters(self._plan_before_flattening, model, self._cfg)
        optimizer = build_afresh(model, self._cfg)
        if config := _deepspeed_config(self._trainer):
            _deepspeed.adapt_optimizer(optimizer, config)
        return optimizer

    def holding_frozen(self, compute_loss: Callable[..., Any]) -> Callable[..., Any]:
        """TRL's reference pass switches a PEFT model's adapters off and on, which unfreezes all of them."""

        @functools.wraps(compute_loss)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._refreeze()
            loss = compute_loss(*args, **kwargs)
            self._refreeze()  # Activation checkpointing needs the flags that the forward pass had.
            return loss

        return wrapper

    def _refreeze(self) -> None:
        if self._held:
            run, params = self._held
            for name in run.never_trained | run.resting():
                if (param := params.get(name)) is not None and param.requires_grad:
                    param.requires_grad = False

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._held = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._until_training.close()
        inner: Any = self._trainer.optimizer
        while not is_ours(inner) and hasattr(inner, "optimizer"):  # DeepSpeed's wrappers are no Optimizers.
            inner = inner.optimizer
        if not is_ours(inner):
            raise Place("configure_optimizer").error(
                f"the Trainer is about to step a {type(inner).__name__} that optfactory did not build.",
                "Something has replaced the optimizer: a subclass that does not call create_optimizer, or DeepSpeed, "
                "which makes its own for adagrad and under reflow. Take that away, or choose another algorithm.",
            )
        run = driven(inner)[1].run
        if run.model is not None and hasattr(run.model, "peft_config"):
            self._held = run, named_parameters(run.model)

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
