"""An optimizer for transformers' `Trainer`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from optfactory._api import Config
from optfactory._model.inventory import named_parameters
from optfactory._plan.timeline import Timeline
from optfactory._problems import Place, warn
from optfactory._spec.durations import RunLength
from optfactory._spec.timing import LengthSource
from optfactory._step.api import all_stages_trainable
from optfactory._step.driver import driven
from optfactory._step.run import Run
from optfactory.integrations import _deepspeed
from optfactory.integrations._common import (
    NewStats,
    build_afresh,
    check_in_step,
    is_ours,
    switches_parameters,
)
from optfactory.integrations._flat import check_flat_parameters, plan_without_length

__all__ = ["configure_optimizer"]

_OF_OPTIMIZER = (
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "optim",
    "optim_args",
)
_OF_SCHEDULE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")


def configure_optimizer(trainer: Trainer, cfg: Config) -> None:
    """Have `trainer` build its optimizer from `cfg` when training starts, and log its rates and `step_stats`.

    The schedule and the gradient clipping come from its `TrainingArguments` only where `cfg` has none.
    """
    has_builder = trainer.optimizer_cls_and_kwargs is not None or "create_optimizer" in vars(trainer)
    if trainer.optimizer is not None or has_builder:
        raise ValueError("This Trainer already has an optimizer, or a class to make one from.")
    _warn_of_ignored(trainer.args, "The optimizer comes from its config", _OF_OPTIMIZER)
    if config := _deepspeed_config(trainer):
        _deepspeed.adapt_config(config)
    adapter = _Adapter(trainer, cfg)
    vars(trainer).update(
        create_optimizer=adapter.create_optimizer,
        create_scheduler=adapter.scheduling(trainer.create_scheduler),
        set_initial_training_values=adapter.noting_length(trainer.set_initial_training_values),
        compute_loss=adapter.holding_frozen(trainer.compute_loss),
    )
    # It goes first, so that the callbacks that report the logs find the rates in them.
    trainer.callback_handler.callbacks.insert(0, adapter)


def _warn_of_ignored(
    args: TrainingArguments, cause: str, keys: Iterable[str], harmless: Container[Any] = ()
) -> None:
    """Of those arguments that the user has changed, as far as their values show."""
    fields = args.__dataclass_fields__
    values = {key: getattr(args, key) for key in keys if key in fields}
    changed = [
        f"{key}={getattr(value, 'value', value)}"
        for key, value in values.items()
        if value != fields[key].default and value not in harmless
    ]
    if changed:
        warn(f"{cause}, so these TrainingArguments are ignored: {', '.join(changed)}.")


def _fsdp1_plugin(trainer: Trainer) -> Any:
    plugin = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    return plugin if getattr(plugin, "fsdp_version", 1) == 1 else None


def _deepspeed_config(trainer: Trainer) -> dict[str, Any]:
    return trainer.accelerator.state.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else {}


def _with_limit(timeline: Timeline, limit: float | None) -> Timeline:
    return replace(timeline, recipe=timeline.recipe._replace(clip_grad_norm=limit))


class _BlocksRates(LRScheduler):
    """The Trainer needs a scheduler, and logs its rate. This one only reports what the optimizer has set."""

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]


class _Adapter(TrainerCallback):
    def __init__(self, trainer: Trainer, cfg: Config) -> None:
        self._trainer = trainer
        self._cfg = cfg
        model: Any = trainer.model
        flattens = (plugin := _fsdp1_plugin(trainer)) and not plugin.use_orig_params
        self._plan_before_flattening = plan_without_length(model, cfg) if flattens else None
        self._until_training, self._while_training = ExitStack(), ExitStack()
        self._length = RunLength(trainer.args.max_steps if trainer.args.max_steps > 0 else None)
        self._timeline = Timeline()
        """As the block has it, before an engine has taken over parts of it."""
        self._rates: dict[str, float] = {}
        self._stats: NewStats | None = None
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
        optimizer = build_afresh(
            model, self._cfg, LengthSource(lambda: self._length, is_trainer=True), self._adapt
        )
        if config := _deepspeed_config(self._trainer):
            _deepspeed.adapt_optimizer(optimizer, config)
        return optimizer

    def _adapt(self, timeline: Timeline) -> Timeline:
        """DeepSpeed and FSDP1 know where their shards are, so they do the clipping."""
        self._while_training.close()
        self._timeline, args, limit = timeline, self._trainer.args, timeline.recipe.clip_grad_norm
        if timeline.is_scheduled:
            _warn_of_ignored(args, "The config has a schedule", _OF_SCHEDULE, (None, 0, {}, "constant"))
        if limit:
            _warn_of_ignored(args, "The config has clip_grad_norm", ["max_grad_norm"], (None, 0, limit))
        if config := _deepspeed_config(self._trainer):
            return _deepspeed.adapt_timeline(timeline, config)
        if _fsdp1_plugin(self._trainer):
            return _with_limit(timeline, None)
        if not limit and args.max_grad_norm and (timeline.rows or timeline.recipe.monitor_every):
            # The Trainer would clip first: with the held rows in its norm, and before the monitor has measured.
            self._timeline = _with_limit(timeline, args.max_grad_norm)
        return self._timeline

    def noting_length(self, work_out: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(work_out)
        def wrapper(args: TrainingArguments, dataloader: Any, *others: Any, **kwargs: Any) -> Any:
            _, steps_per_epoch, *_, total_steps = values = work_out(args, dataloader, *others, **kwargs)
            self._length = RunLength(total_steps, steps_per_epoch if has_length(dataloader) else None)
            return values

        return wrapper

    def scheduling(self, create_scheduler: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(create_scheduler)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            trainer: Any = self._trainer
            if not self._timeline.is_scheduled:
                return create_scheduler(*args, **kwargs)
            optimizer = self._optimizer()
            is_driven = driven(optimizer)[1].run.is_scheduled
            trainer.lr_scheduler = (
                _BlocksRates(optimizer) if is_driven else _deepspeed.scheduler_for(optimizer, self._timeline)
            )
            return trainer.lr_scheduler

        return wrapper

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

    def _optimizer(self) -> Optimizer:
        inner: Any = self._trainer.optimizer
        while not is_ours(inner) and hasattr(inner, "optimizer"):  # DeepSpeed's wrappers are no Optimizers.
            inner = inner.optimizer
        if not is_ours(inner):
            raise Place("configure_optimizer").error(
                f"the Trainer is about to step a {type(inner).__name__} that optfactory did not build.",
                "Something has replaced the optimizer: a subclass that does not call create_optimizer, or DeepSpeed, "
                "which makes its own for adagrad and under reflow. Take that away, or choose another algorithm.",
            )
        return driven(inner)[0]

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *others: Any, **kwargs: Any
    ) -> None:
        self._until_training.close()
        self._while_training.close()
        optimizer = self._optimizer()
        run = driven(optimizer)[1].run
        check_in_step(optimizer, state.global_step)
        self._stats = NewStats(optimizer)
        if limit := self._timeline.recipe.clip_grad_norm:
            # The arguments may serve another trainer afterwards.
            self._while_training.callback(setattr, args, "max_grad_norm", args.max_grad_norm)
            args.max_grad_norm = 0.0 if run.timeline.recipe.clip_grad_norm else limit
        if run.model is not None and hasattr(run.model, "peft_config"):
            self._held = run, named_parameters(run.model)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._while_training.close()
        self._held = None

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        groups = kwargs["optimizer"].param_groups
        self._rates = {f"learning_rate/{g['name']}": float(g["lr"]) for g in groups if "name" in g}

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs["logs"]
        if "learning_rate" in logs and self._stats:
            # The Trainer's own grad_norm is that of this very step.
            logs.update(self._stats.take(self._optimizer()) | self._rates | logs)
            state.log_history[-1].update(logs)  # The Trainer has already taken its copy.
