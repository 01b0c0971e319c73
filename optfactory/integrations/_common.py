"""What the adapters share."""

from __future__ import annotations

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer

from optfactory._api import Config, build_optimizer
from optfactory._model.inventory import named_parameters
from optfactory._step.driver import driven

# For each model, the flags that its stages switch, as they were before the build. They go by name: FSDP2
# replaces the parameters after the build, and a reference would keep the unsharded ones in memory.
_own_flags: WeakKeyDictionary[nn.Module, dict[str, bool]] = WeakKeyDictionary()


def build_afresh(model: nn.Module, cfg: Config) -> Optimizer:
    """Build as if for the first time, since trainers build again for each fit.

    Otherwise what the last fit's stage left frozen would pass for the model's own choice, and never train.
    """
    params, earlier = named_parameters(model), _own_flags.get(model, {})
    found = {name: param.requires_grad for name, param in params.items()}
    _set_flags(params, earlier)
    try:
        optimizer = build_optimizer(model, cfg)
    except BaseException:
        _set_flags(params, found)
        raise
    own = found | earlier
    _own_flags[model] = {name: own[name] for name in driven(optimizer)[1].run.sometimes_frozen}
    return optimizer


def is_ours(optimizer: object) -> bool:
    """Whether optfactory built this optimizer, or the one that it wraps."""
    try:
        driven(optimizer)
    except TypeError:
        return False
    return True


def switches_parameters(optimizer: Optimizer) -> bool:
    """Whether the stages differ in what they train, so that DDP needs `find_unused_parameters`."""
    return bool(driven(optimizer)[1].run.sometimes_frozen)


def _set_flags(params: Mapping[str, nn.Parameter], flags: Mapping[str, bool]) -> None:
    for name in flags.keys() & params.keys():
        params[name].requires_grad = flags[name]
