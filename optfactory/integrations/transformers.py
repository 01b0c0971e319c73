"""An optimizer for transformers' `Trainer`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from optfactory.integrations import _deepspeed
from optfactory.integrations._adapter import (
    Block,
    Capability,
    Config,
    NewStats,
    Obstacle,
    OptimizerView,
    Place,
    RunLength,
    Runtime,
    all_stages_trainable,
    build_afresh,
    engines,
    is_ours,
)
from optfactory.integrations._flat import check_flat_parameters, plan_without_length
from optfactory.integrations._loss_weights import LossWeights, has_loss_module
from optfactory.integrations._subclasses import warn_of_bypassed_optimizer, warn_of_bypassed_scheduler
from optfactory.integrations._training_arguments import IgnoredArguments, read_block

__all__ = ["configure_optimizer"]

_FSDP1_CLIPS = Obstacle(
    "FSDP1 clips the gradients before the optimizer sees them.", "Train without clipping, or use FSDP2."
)


def configure_optimizer(trainer: Trainer, cfg: Config) -> None:
    """Have a `Trainer` build its optimizer from a config when training starts. Call it once, before `train()`.

    The schedule and the gradient clipping come from the `TrainingArguments` only where the config has none. A
    `ConfigWarning` names the arguments that are ignored, and what a subclass's own optimizer code would have done
    differently. Each group's learning rate and `step_stats` are added to the Trainer's logs.

    Args:
        trainer: A `Trainer` or a subclass, such as TRL's or sentence-transformers'.
        cfg: The config, as for `build_optimizer`. `${trainer:NAME}` in it is that field of the
            `TrainingArguments`. It is read at each build, so each trial of a search gets its own value.

    Raises:
        ValueError: The trainer has an optimizer already, or a class to make one from.
        ConfigError: The config is invalid, or needs what the trainer cannot do. Most come from `train()`.

    Example:
        >>> from torch import nn
        >>> from transformers import Trainer, TrainingArguments
        >>> from optfactory.integrations.transformers import configure_optimizer
        >>> trainer = Trainer(nn.Linear(4, 2), TrainingArguments("out", learning_rate=0.02, report_to="none"))
        >>> configure_optimizer(trainer, {"name": "adamw", "lr": "${trainer:learning_rate}"})
        >>> trainer.create_optimizer().param_groups[0]["lr"]  # train() calls this
        0.02
    """
    has_builder = trainer.optimizer_cls_and_kwargs is not None or "create_optimizer" in vars(trainer)
    if trainer.optimizer is not None or has_builder:
        raise ValueError(
            "This Trainer already has an optimizer, or a class to make one from. Make it without optimizers= and "
            "optimizer_cls_and_kwargs=, and call configure_optimizer once."
        )
    ignored = IgnoredArguments(trainer)
    ignored.warn_before_build(cfg)
    if config := _deepspeed_config(trainer):
        _deepspeed.adapt_config(config)
    adapter = _Adapter(trainer, cfg, ignored)
    vars(trainer).update(
        create_optimizer=adapter.create_optimizer,
        create_scheduler=adapter.scheduling(trainer.create_scheduler),
        set_initial_training_values=adapter.noting_length(trainer.set_initial_training_values),
        compute_loss=adapter.holding_frozen(trainer.compute_loss),
    )
    if adapter.loss_weights:
        adapter.loss_weights.attach()
    # It goes first, so that the callbacks that report the logs find the rates in them.
    trainer.callback_handler.callbacks.insert(0, adapter)


def _fsdp1_plugin(trainer: Trainer) -> Any:
    plugin = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    return plugin if getattr(plugin, "fsdp_version", 1) == 1 else None


def _deepspeed_config(trainer: Trainer) -> dict[str, Any]:
    return trainer.accelerator.state.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else {}


def _lacks_for_backward(args: TrainingArguments) -> engines.Lacks:
    if (batches := args.gradient_accumulation_steps) > 1:
        return engines.accumulation(f"the Trainer has gradient_accumulation_steps={batches}")
    if args.max_grad_norm:
        cause = (
            f"max_grad_norm={args.max_grad_norm:g} would clip nothing, since the gradients are gone by then."
        )
        return {Capability.FINAL_GRADIENTS: Obstacle(cause, "Set max_grad_norm=0 in the TrainingArguments.")}
    return {}


def _restore_max_grad_norm(args: TrainingArguments, ours: float, own: float) -> None:
    """The arguments may serve another run. After one that raised, the next trial may have set its value already."""
    if args.max_grad_norm == ours:
        args.max_grad_norm = own


def _do_nothing() -> None:
    pass


class _BlocksRates(LRScheduler):
    """The Trainer needs a scheduler, and logs its rate. This one only reports what the optimizer has set."""

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]


class _Adapter(TrainerCallback):
    def __init__(self, trainer: Trainer, cfg: Config, ignored: IgnoredArguments) -> None:
        self._trainer = trainer
        self._cfg = cfg
        self._ignored = ignored
        # These engines see only the model, so there the loss's weights stay out, and draw a subclass's warning.
        has_engine = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        self.loss_weights = LossWeights(trainer) if has_loss_module(trainer) and not has_engine else None
        model: Any = trainer.model
        flattens = (plugin := _fsdp1_plugin(trainer)) and not plugin.use_orig_params
        self._plan_before_flattening = (
            plan_without_length(model, read_block(cfg, trainer.args)) if flattens else None
        )
        self._until_training, self._while_training = ExitStack(), ExitStack()
        self._length = RunLength(trainer.args.max_steps if trainer.args.max_steps > 0 else None)
        self._has_schedule = False
        self._rates: dict[str, float] = {}
        self._stats: NewStats | None = None
        self._refreeze: Callable[[], None] = _do_nothing
        self._is_peft_model = False

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        """Between this call and the start of training, the Trainer wraps the model and loads a checkpoint."""
        trainer: Any = self._trainer
        if trainer.optimizer is None:
            self._until_training.close()
            self._while_training.close()
            model = trainer.model if model is None else model
            optimizer = self._build(model, read_block(self._cfg, trainer.args))
            if OptimizerView(optimizer).switches_parameters:
                # Version 4 makes Accelerate's handler from this argument later, and version 5 has made it.
                trainer.args.ddp_find_unused_parameters = True
                if handler := trainer.accelerator.ddp_handler:
                    handler.find_unused_parameters = True
            self._until_training.enter_context(all_stages_trainable(optimizer))
            trainer.optimizer = optimizer
        return Trainer.create_optimizer(trainer)  # With an optimizer in place, it only adds wrappers.

    def _build(self, model: nn.Module, block: Block) -> Optimizer:
        if self._plan_before_flattening:
            check_flat_parameters(self._plan_before_flattening, model, block)
        args, config, runtime = self._trainer.args, _deepspeed_config(self._trainer), Runtime()
        if config:
            runtime = _deepspeed.runtime_under(config)
        elif _fsdp1_plugin(self._trainer):  # It knows where its shards are, so it does the clipping.
            runtime = Runtime(takes_over=frozenset({"clip_grad_norm"}))
            if args.max_grad_norm or block.number("clip_grad_norm"):
                runtime = replace(runtime, lacks={Capability.UNCLIPPED_GRADIENTS: _FSDP1_CLIPS})
        lacks = {**_lacks_for_backward(args), **runtime.lacks}
        runtime = replace(runtime, read_length=lambda: self._length, lacks=lacks)
        trained = self.loss_weights.join(model) if self.loss_weights else model
        view = OptimizerView(build_afresh(trained, block, runtime))
        self._ignored.warn_after_build(block, view)
        with all_stages_trainable(view.optimizer):
            warn_of_bypassed_optimizer(self._trainer, block, trained, view.optimizer)
        self._is_peft_model = hasattr(model, "peft_config")
        self._has_schedule = view.setting("schedule")
        if self._has_schedule:
            warn_of_bypassed_scheduler(self._trainer, block)
        if limit := view.setting("clip_grad_norm"):
            if config:
                config["gradient_clipping"] = limit
        elif args.max_grad_norm and not runtime.takes_over and view.reads_unclipped_gradients:
            view.restate(replace(runtime, hands_over={"clip_grad_norm": args.max_grad_norm}))
        return view.optimizer

    def noting_length(self, work_out: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(work_out)
        def wrapper(args: TrainingArguments, dataloader: Any, *others: Any, **kwargs: Any) -> Any:
            _, steps_per_epoch, *_, total_steps = values = work_out(args, dataloader, *others, **kwargs)
            # Version 4 is given the samples in a step, and version 5 works them out.
            samples = next(iter((*others, *kwargs.values())), values[4])
            self._length = RunLength(
                total_steps, steps_per_epoch if has_length(dataloader) else None, None, samples
            )
            return values

        return wrapper

    def scheduling(self, create_scheduler: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(create_scheduler)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            trainer: Any = self._trainer
            if not self._has_schedule:
                return create_scheduler(*args, **kwargs)
            view = self._view()
            trainer.lr_scheduler = (
                _BlocksRates(view.optimizer) if view.applies("schedule") else view.schedule_as_scheduler()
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

    def _view(self) -> OptimizerView:
        inner: Any = self._trainer.optimizer
        while not is_ours(inner) and hasattr(inner, "optimizer"):  # DeepSpeed's wrappers are no Optimizers.
            inner = inner.optimizer
        if not is_ours(inner):
            raise Place("configure_optimizer").error(
                f"the Trainer is about to step a {type(inner).__name__} that optfactory did not build.",
                "Something has replaced the optimizer: a subclass that does not call create_optimizer, or DeepSpeed, "
                "which makes its own for adagrad and under reflow. Take that away, or choose another algorithm.",
            )
        return OptimizerView(inner)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *others: Any, **kwargs: Any
    ) -> None:
        self._until_training.close()
        self._while_training.close()
        view = self._view()
        view.check_step_count(state.global_step)
        self._stats = NewStats(view.optimizer)
        if view.applies("clip_grad_norm") or view.setting("clip_grad_norm"):
            limit = 0.0 if view.applies("clip_grad_norm") else view.setting("clip_grad_norm")
            self._while_training.callback(_restore_max_grad_norm, args, limit, args.max_grad_norm)
            args.max_grad_norm = limit
        if self._is_peft_model:
            self._refreeze = view.refreezer()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._while_training.close()
        self._refreeze = _do_nothing

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._rates = {f"learning_rate/{name}": rate for name, rate in self._view().rates().items()}

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs["logs"]
        if "learning_rate" in logs and self._stats:
            # The Trainer's own grad_norm is that of this very step, unless the gradients were gone.
            if self._view().applies("step_in_backward"):
                logs.pop("grad_norm", None)
                state.log_history[-1].pop("grad_norm", None)
            logs.update(self._stats.take(self._view().optimizer) | self._rates | logs)
            state.log_history[-1].update(logs)  # The Trainer has already taken its copy.
