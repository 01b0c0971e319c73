"""What the adapters share."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from optfactory._api import Config, build_optimizer
from optfactory._step.driver import driven
from optfactory.optim._groups import entries

# For each model, the flags that its stages switch, as they were before the build.
_own_flags: WeakKeyDictionary[nn.Module, dict[nn.Parameter, bool]] = WeakKeyDictionary()


def build_afresh(model: nn.Module, cfg: Config) -> Optimizer:
    """Build as if for the first time, since trainers build again for each fit.

    Otherwise what the last fit's stage left frozen would pass for the model's own choice, and never train.
    """
    found = {param: param.requires_grad for param in model.parameters()}
    own = found | {param: flag for param, flag in _own_flags.get(model, {}).items() if param in found}
    _set_flags(own)
    try:
        optimizer = build_optimizer(model, cfg)
    except BaseException:
        _set_flags(found)
        raise
    switched = _switched_parameters(optimizer)
    _own_flags[model] = {param: flag for param, flag in own.items() if param in switched}
    return optimizer


def switches_parameters(optimizer: Optimizer) -> bool:
    """Whether the stages differ in what they train, so that DDP needs `find_unused_parameters`."""
    return bool(_switched_parameters(optimizer))


def _switched_parameters(optimizer: Optimizer) -> set[Tensor]:
    optimizer, driver = driven(optimizer)
    return {param for name, param, _ in entries(optimizer) if name in driver.run.sometimes_frozen}


def _set_flags(flags: dict[nn.Parameter, bool]) -> None:
    for param, flag in flags.items():
        param.requires_grad = flag
