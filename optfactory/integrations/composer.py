"""Stages and the block's recipe under Composer's `Trainer`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from weakref import WeakKeyDictionary

from composer.algorithms import GradientClipping
from composer.core import Algorithm, Event, State, TimeUnit
from composer.loggers import Logger
from composer.optim import ConstantScheduler
from composer.utils import FSDPConfig, dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optfactory._algorithms.catalog import find_algorithm
from optfactory._api import Config, block_of, build_block
from optfactory._checkpoint.planner import ForeignLoadPlanner
from optfactory._plan.planner import decide
from optfactory._plan.timeline import Timeline
from optfactory._problems import Place, Problems, warn
from optfactory._source.nodes import Node
from optfactory._spec.durations import RunLength
from optfactory._spec.parse import parse_block
from optfactory._spec.timing import LengthSource
from optfactory._step.api import all_stages_trainable
from optfactory._step.driver import driven
from optfactory._step.run import Run
from optfactory.integrations._common import UNKNOWN_YET, NewStats, check_in_step, switches_parameters

__all__ = ["StagedTraining", "configure_optimizer"]

_timeline_for: WeakKeyDictionary[Run, Callable[[RunLength], Timeline]] = WeakKeyDictionary()


def configure_optimizer(model: nn.Module, cfg: Config) -> Optimizer:
    """`build_optimizer` for a `Trainer` with `StagedTraining`, which gives it the run's length when `fit` starts."""
    problems = Problems()
    return _build_without_length(model, block_of(cfg, None, None, problems), problems, nullcontext)


def _build_without_length(
    model: nn.Module, block: Node, problems: Problems, reading: Callable[[], AbstractContextManager[object]]
) -> Optimizer:
    """Composer takes the optimizer before it knows the length. The block is read inside `reading`, each time."""
    with reading():
        optimizer, first = build_block(model, block, problems, UNKNOWN_YET)
    inventory, said = first.inventory, set(first.warnings)

    def timeline_for(length: RunLength) -> Timeline:
        problems = Problems()
        with reading():
            spec = parse_block(block, find_algorithm, problems, LengthSource(lambda: length, is_trainer=True))
            decisions = decide(spec, inventory, problems)
        for warning in (warning for warning in decisions.warnings if warning not in said):
            said.add(warning)
            warn(warning)
        return decisions.timeline

    run = driven(optimizer)[1].run
    run.awaits_length, _timeline_for[run] = True, timeline_for
    return optimizer


class StagedTraining(Algorithm):  # type: ignore[misc, unused-ignore]  # Composer may not be installed.
    """Fits Composer to the block: its stages, its schedule and clipping, and its `step_stats`.

    Pass it as `Trainer(optimizers=optimizer, algorithms=[StagedTraining()])`.
    """

    def __init__(self) -> None:
        self._until_fit = ExitStack()
        self._has_resting_parameters = False
        self._stats: NewStats | None = None

    def __repr__(self) -> str:
        return "StagedTraining()"  # Composer saves this in its checkpoints.

    @property
    def find_unused_parameters(self) -> bool:
        return self._has_resting_parameters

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
        clips = any(isinstance(algorithm, GradientClipping) for algorithm in state.algorithms)
        if clips and driven(optimizer)[1].run.timeline.recipe.clip_grad_norm:
            raise Place("clip_grad_norm").error(
                "Composer has the gradient_clipping algorithm too, so the gradients would be clipped twice.",
                "Remove one of them.",
            )
        # FSDP2's config takes no planner, and llm-foundry never saved under it.
        if isinstance(state.fsdp_config, FSDPConfig) and state.fsdp_config.load_planner is None:
            state.fsdp_config.load_planner = ForeignLoadPlanner()
        self._has_resting_parameters = switches_parameters(optimizer)
        self._until_fit.close()
        self._until_fit.enter_context(all_stages_trainable(optimizer))

    def _start_fit(self, state: State, optimizer: Optimizer) -> None:
        self._until_fit.close()
        run = driven(optimizer)[1].run
        if run in _timeline_for:
            run.take_timeline(optimizer, _timeline_for[run](_length(state)))
        _drop_schedulers(state, optimizer)
        check_in_step(optimizer, int(state.timestamp.batch))
        recipe = run.timeline.recipe
        self._stats = NewStats(optimizer) if recipe.monitor_every or recipe.on_nonfinite == "skip" else None


def _length(state: State) -> RunLength:
    """A duration in tokens or seconds tells no number of steps."""
    per_epoch = None if state.dataloader_len is None else int(state.dataloader_len)
    amount, unit = state.max_duration.value, state.max_duration.unit
    if unit == TimeUnit.SAMPLE and (size := getattr(state.dataloader, "batch_size", None)):
        return RunLength(-(-amount // (size * dist.get_world_size())), per_epoch)
    return RunLength(
        {TimeUnit.BATCH: amount, TimeUnit.EPOCH: per_epoch and amount * per_epoch}.get(unit), per_epoch
    )


def _drop_schedulers(state: State, optimizer: Optimizer) -> None:
    """llm-foundry insists on a scheduler, so this is no error."""
    run = driven(optimizer)[1].run
    if not (run.is_scheduled and state.schedulers):
        return
    if not all(map(_is_constant, state.schedulers)):
        warn(
            "The optimizer's config has a schedule, so Composer's scheduler is switched off. Leave it out, or in "
            "llm-foundry write `scheduler: {name: optfactory}`."
        )
    state.schedulers = []
    run.apply_stage(optimizer)  # A scheduler sets the rates when it is made.


def _is_constant(compiled: LRScheduler) -> bool:
    """Composer wraps its own schedulers in a function, and that in a `LambdaLR`."""
    functions = [each for each in getattr(compiled, "lr_lambdas", ()) if inspect.isfunction(each)]
    wrapped = [inspect.getclosurevars(each).nonlocals.get("scheduler") for each in functions]
    return bool(wrapped) and all(isinstance(scheduler, ConstantScheduler) for scheduler in wrapped)
