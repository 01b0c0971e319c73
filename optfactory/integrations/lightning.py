"""An optimizer for a `LightningModule`."""

from __future__ import annotations

import math
import weakref
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from optfactory.integrations._adapter import (
    Config,
    NewStats,
    OptimizerView,
    RunLength,
    Runtime,
    all_stages_trainable,
    build_afresh,
    clipped_by,
    ddp_detach,
    engines,
)

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

__all__ = ["configure_optimizer"]

_built: weakref.WeakKeyDictionary[LightningModule, list[weakref.ref[Optimizer]]] = weakref.WeakKeyDictionary()


def configure_optimizer(module: LightningModule, cfg: Config) -> Optimizer:
    """Build an optimizer inside `LightningModule.configure_optimizers`.

    It takes the run's length from the trainer, and logs `step_stats`. By then Lightning has wrapped the module
    in DDP, so the wrapper is made again if the config freezes or unfreezes anything, or has stages.

    Args:
        module: The `LightningModule`. Selectors see its own parameter names.
        cfg: The config, as for `build_optimizer`.

    Returns:
        The optimizer, for `configure_optimizers` to return.

    Raises:
        ConfigError: The config is invalid, or both it and the trainer clip the gradients.

    Example:
        >>> from lightning.pytorch import LightningModule
        >>> from torch import nn
        >>> from optfactory.integrations.lightning import configure_optimizer
        >>> class Model(LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = nn.Linear(4, 2)
        ...
        ...     def configure_optimizers(self):
        ...         return configure_optimizer(self, {"name": "adamw", "lr": 1e-4})
        >>> Model().configure_optimizers().param_groups[0]["param_names"]
        ['net.weight', 'net.bias']
    """
    before = [param.requires_grad for param in module.parameters()]
    trainer: Any = module._trainer
    optimizer = build_afresh(module, cfg, _runtime(module))
    view = OptimizerView(optimizer)
    if trainer and not trainer.ckpt_path and not trainer.state.finished:
        view.check_step_count(trainer.global_step)
    # Those of the module's earlier optimizers that this one does not replace, such as a GAN's first.
    earlier = filter(None, (ref() for ref in _built.get(module, ())))
    optimizers = [*filter(view.is_apart_from, earlier), optimizer]
    _built[module] = list(map(weakref.ref, optimizers))
    if view.has_stats:
        optimizer.register_step_post_hook(partial(_log, weakref.ref(module), NewStats(optimizer)))
    strategy = trainer and trainer.strategy
    if strategy and isinstance(strategy.model, DistributedDataParallel):
        if is_staged := any(OptimizerView(each).switches_parameters for each in optimizers):
            strategy._ddp_kwargs["find_unused_parameters"] = True
        if is_staged or before != [param.requires_grad for param in module.parameters()]:
            ddp_detach(strategy.model)
            strategy.model = strategy.model.module
            with ExitStack() as stack:
                for each in optimizers:
                    stack.enter_context(all_stages_trainable(each))
                strategy.configure_ddp()
    return optimizer


def _runtime(module: LightningModule) -> Runtime:
    trainer: Any = module._trainer
    limit = trainer and trainer.gradient_clip_val
    lacks = clipped_by(f"the Trainer has gradient_clip_val={limit}") if limit else {}
    if trainer and (batches := trainer.accumulate_grad_batches) > 1:
        lacks |= engines.accumulation(f"the Trainer has accumulate_grad_batches={batches}")
    if any(
        hasattr(callback, "get_accumulate_grad_batches") for callback in getattr(trainer, "callbacks", ())
    ):
        lacks |= engines.accumulation("the Trainer has a GradientAccumulationScheduler")
    # A fast_dev_run has overwritten the real length, and must not fail for being shorter than a warm-up.
    return Runtime(None if trainer and trainer.fast_dev_run else partial(_length, module), lacks)


def _length(module: LightningModule) -> RunLength:
    if (trainer := module._trainer) is None:
        return RunLength()
    loop, had_loader = trainer.fit_loop, trainer.train_dataloader is not None
    if not had_loader:
        loop.setup_data()
    total = trainer.estimated_stepping_batches
    per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    batch_size = getattr(trainer.train_dataloader, "batch_size", None)
    samples = batch_size and batch_size * trainer.accumulate_grad_batches * _data_parallel_ranks(trainer)
    for callback in getattr(trainer, "callbacks", ()):
        samples = None if hasattr(callback, "get_accumulate_grad_batches") else samples
        if hasattr(callback, "get_accumulate_grad_batches") and per_epoch < math.inf:
            # Lightning's own estimate takes no notice of a GradientAccumulationScheduler.
            epochs = range(max(trainer.max_epochs or 0, 0))
            steps = [math.ceil(per_epoch / callback.get_accumulate_grad_batches(epoch)) for epoch in epochs]
            total = min((count for count in (sum(steps), trainer.max_steps) if count > 0), default=math.inf)
            per_epoch = steps[0] if len(set(steps)) == 1 else math.inf
    if trainer.ckpt_path and not had_loader and loop._data_fetcher:
        # The checkpoint's progress comes later, and a loader gets its saved state only when it is set up.
        loop._data_fetcher.teardown()
        loop._combined_loader = None
    # Under manual optimization, max_steps counts the steps of all optimizers together.
    is_known = 0 < total < math.inf and (module.automatic_optimization or trainer.max_steps == -1)
    return RunLength(
        int(total) if is_known else None,
        math.ceil(per_epoch) if 0 < per_epoch < math.inf else None,
        None,
        samples,
    )


def _data_parallel_ranks(trainer: Any) -> int:
    """The ranks that get batches of their own. Under tensor parallelism those are not all."""
    return int((getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas", 1))


def _log(module: weakref.ref[LightningModule], new: NewStats, optimizer: Optimizer, *_: object) -> None:
    """Straight to the loggers, since `log_every_n_steps` would drop a measurement that falls between its steps."""
    trainer = getattr(module(), "_trainer", None)
    if trainer is None or not (stats := new.take(optimizer)):
        return
    if len(trainer.optimizers) > 1 and optimizer in trainer.optimizers:
        stats = {
            f"optimizer_{trainer.optimizers.index(optimizer)}/{key}": value for key, value in stats.items()
        }
    trainer.callback_metrics.update({key: torch.tensor(value) for key, value in stats.items()})
    for logger in trainer.loggers:
        logger.log_metrics(stats, step=trainer.fit_loop.epoch_loop._batches_that_stepped)
