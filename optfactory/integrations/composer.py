"""Stages and the block's recipe under Composer's `Trainer`."""

from __future__ import annotations

import inspect
import math
from contextlib import ExitStack
from functools import partial
from weakref import WeakSet

from composer.algorithms import GradientClipping
from composer.core import Algorithm, Event, State, Time, TimeUnit
from composer.loggers import Logger
from composer.optim import ConstantScheduler
from composer.utils import FSDPConfig, dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optfactory.integrations._adapter import (
    Config,
    NewStats,
    OptimizerView,
    RunLength,
    Runtime,
    all_stages_trainable,
    build,
    clipped_by,
    engines,
    foreign_load_planner,
    warn,
)

__all__ = ["StagedTraining", "configure_optimizer"]

_BEFORE_FIT = Runtime(
    read_length=None,
    not_ready="This optimizer waits for the length of the run. Give Composer's Trainer algorithms=[StagedTraining()].",
)
_take_the_trainers_length: WeakSet[Optimizer] = WeakSet()


def configure_optimizer(model: nn.Module, cfg: Config) -> Optimizer:
    """Build an optimizer that takes the run's length from Composer, when `fit()` starts.

    The `Trainer` needs `algorithms=[StagedTraining()]` for that.

    Args:
        model: The `ComposerModel`.
        cfg: The config, as for `build_optimizer`. It may leave out `total_steps`.

    Returns:
        The optimizer, for `Trainer(optimizers=...)`.

    Raises:
        ConfigError: The config is invalid. Its durations are checked later, by `fit()`.

    Example:
        >>> from torch import nn
        >>> from optfactory.integrations.composer import configure_optimizer
        >>> config = {"name": "adamw", "schedule": {"name": "cosine", "warmup": "5%"}}
        >>> type(configure_optimizer(nn.Linear(4, 2), config)).__name__
        'AdamW'
    """
    return _build_without_length(model, cfg)


def _build_without_length(model: nn.Module, cfg: Config, name: str | None = None) -> Optimizer:
    """Composer takes the optimizer before it knows the length."""
    optimizer = build(model, cfg, _BEFORE_FIT, name)
    _take_the_trainers_length.add(optimizer)
    return optimizer


class StagedTraining(Algorithm):  # type: ignore[misc, unused-ignore]  # Composer may not be installed.
    """The algorithm that makes Composer follow a config's stages, schedule and clipping, and log `step_stats`.

    It takes no arguments. It switches Composer's scheduler off if the config has a schedule, and asks DDP for
    `find_unused_parameters` if the stages need it.

    Example:
        >>> from composer import Trainer
        >>> from composer.models import ComposerClassifier
        >>> from torch import nn
        >>> from optfactory.integrations.composer import StagedTraining, configure_optimizer
        >>> model = ComposerClassifier(nn.Linear(4, 2), num_classes=2)
        >>> optimizer = configure_optimizer(model, {"name": "adamw", "schedule": "cosine"})
        >>> trainer = Trainer(model=model, optimizers=optimizer, algorithms=[StagedTraining()])
        >>> trainer.close()
    """

    def __init__(self) -> None:
        self._until_fit = ExitStack()
        self._switches_parameters = False
        self._stats: NewStats | None = None

    def __repr__(self) -> str:
        return "StagedTraining()"  # Composer saves this in its checkpoints.

    @property
    def find_unused_parameters(self) -> bool:
        return self._switches_parameters

    def match(self, event: Event, state: State) -> bool:
        if event == Event.BATCH_END:  # Composer logs a trace of each match.
            return self._stats is not None
        return event in (Event.INIT, Event.BEFORE_LOAD, Event.FIT_START)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        for optimizer in state.optimizers:  # Composer takes one at most.
            if event == Event.INIT:
                self._before_wrapping(state, optimizer)
            elif event == Event.BEFORE_LOAD:
                _drop_schedulers(state, optimizer)
            elif event == Event.FIT_START:
                self._start_fit(state, optimizer)
            elif self._stats and (stats := self._stats.take(optimizer)):
                logger.log_metrics(stats)

    def _before_wrapping(self, state: State, optimizer: Optimizer) -> None:
        """Composer wraps the model and loads a checkpoint with the parameters of all stages in view."""
        view = OptimizerView(optimizer)
        if any(isinstance(algorithm, GradientClipping) for algorithm in state.algorithms):
            view.check_conflicts(clipped_by("Composer has the gradient_clipping algorithm"))
        # FSDP2's config takes no planner, and llm-foundry never saved under it.
        if isinstance(state.fsdp_config, FSDPConfig) and state.fsdp_config.load_planner is None:
            state.fsdp_config.load_planner = foreign_load_planner()
        self._switches_parameters = view.switches_parameters
        self._until_fit.close()
        self._until_fit.enter_context(all_stages_trainable(optimizer))

    def _start_fit(self, state: State, optimizer: Optimizer) -> None:
        self._until_fit.close()
        view = OptimizerView(optimizer)
        microbatch, batch = state.device_train_microbatch_size, getattr(state.dataloader, "batch_size", None)
        if state.auto_microbatching or (microbatch and microbatch < (batch or math.inf)):
            setting = "auto" if state.auto_microbatching else microbatch
            view.check_conflicts(engines.accumulation(f"Composer has device_train_microbatch_size={setting}"))
        if optimizer in _take_the_trainers_length:
            view.restate(Runtime(partial(self._length, state, view)))
        _drop_schedulers(state, optimizer)
        view.check_step_count(int(state.timestamp.batch))
        self._stats = NewStats(optimizer) if view.has_stats else None

    def _length(self, state: State, view: OptimizerView) -> RunLength:
        per_epoch = None if state.dataloader_len is None else int(state.dataloader_len)
        batch_size = getattr(state.dataloader, "batch_size", None)
        samples = view.setting("samples_per_step") or (batch_size and batch_size * dist.get_world_size())
        sample_length = self._tokens_in_a_sample(state)
        tokens = view.setting("tokens_per_step") or (samples and sample_length and samples * sample_length)
        sizes = RunLength(None, per_epoch, tokens, samples)
        return sizes._replace(total_steps=_length_in_steps(state.max_duration, sizes))

    def _tokens_in_a_sample(self, state: State) -> int | None:
        """Composer itself counts tokens only as they come."""
        return None


def _length_in_steps(duration: Time[int], sizes: RunLength) -> int | None:
    """A duration in seconds tells no number of steps."""
    in_a_step = {
        TimeUnit.BATCH: 1,
        TimeUnit.TOKEN: sizes.tokens_per_step,
        TimeUnit.SAMPLE: sizes.samples_per_step,
    }
    if size := in_a_step.get(duration.unit):
        return int(-(-duration.value // size))
    is_in_epochs = duration.unit == TimeUnit.EPOCH and sizes.steps_per_epoch
    return duration.value * sizes.steps_per_epoch if is_in_epochs else None


def _drop_schedulers(state: State, optimizer: Optimizer) -> None:
    """llm-foundry insists on a scheduler, so this is no error."""
    view = OptimizerView(optimizer)
    if not (view.applies("schedule") and state.schedulers):
        return
    if not all(map(_is_constant, state.schedulers)):
        warn(
            "The optimizer's config has a schedule, so Composer's scheduler is switched off. Leave it out, or in "
            "llm-foundry write `scheduler: {name: optfactory}`."
        )
    state.schedulers = []
    view.restore_rates()


def _is_constant(compiled: LRScheduler) -> bool:
    """Composer wraps its own schedulers in a function, and that in a `LambdaLR`."""
    functions = [each for each in getattr(compiled, "lr_lambdas", ()) if inspect.isfunction(each)]
    wrapped = [inspect.getclosurevars(each).nonlocals.get("scheduler") for each in functions]
    return bool(wrapped) and all(isinstance(scheduler, ConstantScheduler) for scheduler in wrapped)
