"""One ready PyTorch optimizer from a YAML block and a model.

Start with `build_optimizer`. `plan_optimizer` shows what it would do, `optfactory.optim` has the optimizer
classes, `optfactory.integrations` the trainers' adapters, and `optfactory.testing` assertions for unit tests.

Names are imported on first use, so that the command's help and the pure layers load without torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from optfactory import _pickles

if TYPE_CHECKING:
    from optfactory._algorithms.registry import list_optimizers, register_optimizer
    from optfactory._api import build_optimizer, freeze, load_config, plan_optimizer
    from optfactory._driver.api import (
        all_stages_trainable,
        current_stage,
        load_optimizer_state,
        set_stage,
        step_stats,
    )
    from optfactory._explain.plan import Plan

__all__ = [
    "ConfigError",
    "ConfigWarning",
    "Plan",
    "all_stages_trainable",
    "build_optimizer",
    "current_stage",
    "freeze",
    "list_optimizers",
    "load_config",
    "load_optimizer_state",
    "plan_optimizer",
    "register_optimizer",
    "set_stage",
    "step_stats",
]

_HOMES = ("_api", "_algorithms.registry", "_driver.api")


class ConfigError(ValueError):
    """A config or a checkpoint cannot be used. The message lists every problem, each with its place.

    Example:
        >>> from torch import nn
        >>> from optfactory import ConfigError, build_optimizer
        >>> try:
        ...     build_optimizer(nn.Linear(4, 2), {"name": "adamw", "disable_grad": "bais"})
        ... except ConfigError as error:
        ...     print(error)
        disable_grad: 'bais' matches no parameter.
          Did you mean 'bias'? To go on without it, set on_empty: warn.
    """


class ConfigWarning(UserWarning):
    """A config works, but probably not as its author meant. The manual's page of warnings lists them all.

    Example:
        To stop at the first one:

        >>> import warnings
        >>> from optfactory import ConfigWarning
        >>> warnings.simplefilter("error", ConfigWarning)
    """


_pickles.register_old_modules()


def __getattr__(name: str) -> Any:
    if name in ("optim", "testing", "integrations"):
        return importlib.import_module(f"{__name__}.{name}")
    if named_by_pickles := _pickles.find(name):
        return named_by_pickles
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = (importlib.import_module(f"{__name__}.{home}") for home in _HOMES)
    return next(getattr(home, name) for home in homes if hasattr(home, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
