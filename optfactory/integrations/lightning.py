"""An optimizer for a `LightningModule`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from optfactory._api import Config
from optfactory._step.api import all_stages_trainable
from optfactory._torch_private import ddp_detach
from optfactory.integrations._common import build_afresh, switches_parameters

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

__all__ = ["configure_optimizer"]


def configure_optimizer(module: LightningModule, cfg: Config) -> Optimizer:
    """`build_optimizer` for use in `configure_optimizers`.

    By then Lightning has wrapped the module in DDP, with the flags that it came with. If the config
    changes those, or has stages, the wrapper is made again.
    """
    before = [param.requires_grad for param in module.parameters()]
    optimizer = build_afresh(module, cfg)
    strategy: Any = module._trainer and module._trainer.strategy
    if strategy and isinstance(strategy.model, DistributedDataParallel):
        if is_staged := switches_parameters(optimizer):
            strategy._ddp_kwargs["find_unused_parameters"] = True
        if is_staged or before != [param.requires_grad for param in module.parameters()]:
            ddp_detach(strategy.model)
            strategy.model = strategy.model.module
            with all_stages_trainable(optimizer):
                strategy.configure_ddp()
    return optimizer
