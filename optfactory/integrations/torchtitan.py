"""The optimizer of torchtitan's `Trainer`, for its releases 0.3 and 0.4."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torchtitan.components.loss import ChunkedLossWrapper
from torchtitan.tools.utils import set_default_dtype
from torchtitan.trainer import Trainer

from optfactory.integrations._adapter import (
    Capability,
    Config,
    NewStats,
    Obstacle,
    OptimizerView,
    Place,
    Problems,
    RunLength,
    Runtime,
    all_stages_trainable,
    build,
    build_for_parts,
    callers,
    clipped_by,
)

if _IS_0_3 := not hasattr(Trainer.Config, "optim"):
    from torchtitan.components.optimizer import OptimizersContainer
else:
    from torchtitan.components.optim import Optim, OptimizersContainer

__all__ = ["configure_optimizer"]

_RESTART = 'exclude_from_loading=["lr_scheduler"] in the config of the checkpointer'
_READS_GRADIENTS = Obstacle(
    "torchtitan may run several backward passes in a step, and reads all the gradients after them.",
    "Leave it out.",
)


def configure_optimizer(config: Trainer.Config, cfg: Config) -> None:
    """Have the `Trainer` that is built from `config` take its optimizer from `cfg`. `config` is changed in place.

    The block owns freezing, groups and stages. It owns the schedule and the clipping too if it has them, and
    otherwise torchtitan's apply. The run's length and the size of a step are read when the `Trainer` is built, so
    later changes to `config` count, and so do those from the command line.

    Args:
        config: What a function for torchtitan's `--config` returns.
        cfg: The optimizer block, as a YAML file's path, a dict or a `DictConfig`.

    Example::

        def my_run():
            config = llama3_8b()
            configure_optimizer(config, "optimizer.yaml")
            return config
    """
    holder = config if _IS_0_3 else config.optim
    if type(holder.optimizer) not in (OptimizersContainer.Config, _Container.Config):
        raise Place("configure_optimizer").error(
            f"the config has a {type(holder.optimizer).__qualname__}, whose own behaviour would be lost.",
            "Start from a config with torchtitan's plain OptimizersContainer.",
        )
    holder.optimizer = _Container.Config(block=partial(copy.copy, cfg))


class _Container(OptimizersContainer):  # type: ignore[misc]
    """One optimizer for all of a rank's model parts."""

    @dataclass(kw_only=True, slots=True)
    class Config(OptimizersContainer.Config):  # type: ignore[misc]
        block: Callable[[], Any]
        """As a function, torchtitan's command line leaves it whole, and its logged config shows it as text."""

    def __init__(self, config: Config, *, model_parts: list[nn.Module], **_: bool) -> None:
        trainer, owner = _builders()
        self._engine = engine = trainer if _IS_0_3 else trainer.engine
        settings, is_pipeline = owner.config, trainer.config.parallelism.pipeline_parallel_degree > 1
        length = partial(_length, trainer, settings.lr_scheduler.total_steps)
        runtime = Runtime(length, {Capability.FINAL_GRADIENTS: _READS_GRADIENTS}, restarts_with=_RESTART)
        if is_pipeline:
            with torch.device("meta"), set_default_dtype(getattr(torch, trainer.config.training.dtype)):
                whole = engine.model_config.build()
            optimizer = build_for_parts(model_parts, whole, config.block(), runtime)
        else:
            optimizer = build(model_parts[0], config.block(), runtime)
        self.optimizers, self.model_parts, self._view = [optimizer], model_parts, OptimizerView(optimizer)
        Optimizer.__init__(self, [param for part in model_parts for param in part.parameters()], {})
        _refuse_conflicts(trainer.config, self._view)

        # A pipeline settles once which activations get gradients, and `ema` which weights it averages.
        self._for_the_run = ExitStack()
        is_forced = self._view.switches_parameters and bool(is_pipeline or getattr(settings, "ema", None))
        if is_forced:
            self._for_the_run.enter_context(all_stages_trainable(optimizer))
        _settle_clipping(owner, self._view, runtime, is_forced)
        if isinstance(engine.loss_fn, ChunkedLossWrapper) and engine.loss_fn.lm_head is not None:
            # Before FSDP2's hook, which finishes a backward pass only through outputs that require a gradient.
            model_parts[-1].register_forward_hook(_require_grad, prepend=True)
        self._scheduler = _Scheduler(self._view, settings)
        self._rates: dict[str, float] = {}
        self._stats, metrics = NewStats(optimizer), trainer.metrics_processor
        metrics.log = partial(self._log, metrics.log)

    def step(self, closure: None = None) -> None:
        self._rates = self._view.rates_as_used()
        self._view.optimizer.step(closure)

    def state_dict(self) -> dict[str, Any]:
        return self._view.flat_state_dict("optimizer")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        goes_on = "lr_scheduler" not in getattr(
            getattr(self._engine, "checkpointer", None), "exclude_from_loading", ()
        )
        self._scheduler.leads = not self._view.load_flat_state_dict(state_dict, takes_progress=goes_on)
        self._scheduler.align_optimizer()

    def _log(self, log: Callable[..., None], *args: Any, extra_metrics: Any = None, **kwargs: Any) -> None:
        ours = self._stats.take(self._view.optimizer) | {
            f"lr/{name}": rate for name, rate in self._rates.items()
        }
        ours.pop("grad_norm", None)  # torchtitan logs its own, of this very step.
        log(*args, extra_metrics=ours | (extra_metrics or {}), **kwargs)


class _Scheduler:
    """Takes the place of torchtitan's scheduler, and steps that one only if the block has no schedule."""

    def __init__(self, view: OptimizerView, settings: Any) -> None:
        self._view, self._steps = view, 0
        self.leads = True
        """Whether the optimizer takes its progress from this count, for want of its own in a checkpoint."""
        # The owner builds its scheduler next, from whatever the config holds.
        self._config = settings.lr_scheduler
        settings.lr_scheduler = SimpleNamespace(build=partial(self._build, settings))

    def _build(self, settings: Any, **arguments: Any) -> _Scheduler:
        settings.lr_scheduler = self._config
        self._own: Any = None if self._view.applies("schedule") else self._config.build(**arguments)
        self.schedulers = self._own.schedulers if self._own else [self]
        return self

    def step(self) -> None:
        self._steps += 1
        if self._own:
            self._own.step()

    def get_last_lr(self) -> list[float]:
        return list(self._view.rates().values())

    def get_metrics(self) -> dict[str, float]:
        return dict(self._own.get_metrics()) if self._own else {}

    def state_dict(self) -> dict[str, Any]:
        return (self._own.state_dict() if self._own else {}) | {"last_epoch": self._steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._steps = state_dict["last_epoch"]
        if self._own:
            self._own.load_state_dict(state_dict)
        self.align_optimizer()

    def align_optimizer(self) -> None:
        """Called after each of the two has loaded, since their order depends on the checkpointer."""
        if self.leads:
            self._view.go_to_step(self._steps)
        if self._own:
            self._view.set_rates(self.schedulers[0].get_last_lr())


def _builders() -> tuple[Trainer, Any]:
    """The `Trainer` that is being built, and what clips and holds the scheduler: that one, or 0.4's `Optim`.

    torchtitan passes an optimizer only the model's parts, and the config that we were given may have been copied.
    """
    around = [frame.f_locals.get("self") for frame in callers()]
    if (trainer := next((each for each in around if isinstance(each, Trainer)), None)) is None:
        raise Place("configure_optimizer").error(
            "only torchtitan's Trainer can build this optimizer.",
            "Elsewhere, call optfactory.build_optimizer.",
        )
    return trainer, trainer if _IS_0_3 else next(each for each in around if isinstance(each, Optim))


def _length(trainer: Trainer, scheduled_steps: int | None) -> RunLength:
    training, passes = trainer.config.training, trainer.gradient_accumulation_steps
    dims = trainer.parallel_dims if _IS_0_3 else trainer.engine.parallelism_context
    batches = passes * dims.dp_replicate * dims.dp_shard
    if _IS_0_3:
        in_a_sample, tokens = training.seq_len, batches * training.local_batch_size * training.seq_len
    else:
        in_a_sample = training.max_context_length
        tokens = batches * trainer.num_pp_microbatches * training.num_tokens_per_microbatch_per_dp_rank
    samples = None if tokens % in_a_sample else tokens // in_a_sample
    return RunLength(scheduled_steps or training.steps, None, tokens, samples)


def _refuse_conflicts(config: Trainer.Config, view: OptimizerView) -> None:
    problems = Problems()
    if view.switches_parameters and not config.training.disable_cuda_graphs:
        problems.error(
            Place("stages"),
            "torchtitan captures the backward pass in a CUDA graph once, so a later stage would replay the first's.",
            "Set training.disable_cuda_graphs = True.",
        )
    if not _IS_0_3 and config.optim.enable_cuda_graph:
        problems.error(
            Place("optim.enable_cuda_graph"),
            "a captured step would replay the learning rates and the count of that one step.",
            "Set it to False. The forward and backward passes can still be captured.",
        )
    if not _IS_0_3 and view.setting("on_nonfinite") == "skip":
        problems.error(
            Place("on_nonfinite"),
            "torchtitan 0.4 stops at a gradient that is not finite, before the optimizer could skip the step.",
            "Remove it.",
        )
    problems.raise_errors()


def _settle_clipping(owner: Any, view: OptimizerView, runtime: Runtime, is_forced: bool) -> None:
    """The optimizer clips in torchtitan's place where it must see the gradients first, or leave out frozen ones."""
    limit = (owner.config.training if _IS_0_3 else owner.config).max_norm
    if not view.setting("clip_grad_norm") and limit < math.inf:
        if not (is_forced or view.reads_unclipped_gradients):
            name = "training.max_norm" if _IS_0_3 else "optim.max_norm"
            view.restate(replace(runtime, lacks=clipped_by(f"torchtitan has {name}={limit}")))
            return
        view.restate(replace(runtime, hands_over={"clip_grad_norm": limit}))
    # On a copy, so that the next Trainer from this config still finds the limit.
    # Infinity switches its clipping off, where 0 would zero the gradients.
    owner.config = copy.copy(owner.config)
    if _IS_0_3:
        owner.config.training = replace(owner.config.training, max_norm=math.inf)
    else:
        owner.config.max_norm = math.inf


def _require_grad(model: nn.Module, inputs: Any, hidden: Any) -> Any:
    """For a head that trains alone. `ChunkedLossWrapper` gives it a gradient only if the hidden states need one."""
    if isinstance(hidden, tuple):
        return tuple(_require_grad(model, inputs, each) for each in hidden)
    if torch.is_grad_enabled() and isinstance(hidden, torch.Tensor) and not hidden.requires_grad:
        return hidden.detach().requires_grad_()
    return hidden
