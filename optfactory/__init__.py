"""One ready PyTorch optimizer from a YAML block and a model.

    cfg   -> _source -> _spec -> Spec --+
                                        +-> _plan -> Decisions -> _driver -> Optimizer
    model -> _model -> Inventory -------+                +-----> _explain -> Plan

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
    """A config cannot be used. The message lists every problem found, each with its place."""


class ConfigWarning(UserWarning):
    """A config works, but probably not as its author meant."""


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
