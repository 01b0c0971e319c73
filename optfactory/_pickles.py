"""What pickled optimizers refer to. Every later release must open them, so all of it stands here.

A pickle names only the optimizer's class, `optfactory._restore_optimizer` and `optfactory._restore_driver`.
The rest is plain data. A model may name the two hooks of `freeze_norm_stats`.
Those of 0.1.0 name private classes, for which the lower half has stand-ins.
"""

from __future__ import annotations

import importlib
import sys
from collections import namedtuple
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from optfactory._step.driver import Driver


def _restore_driver(saved: dict[str, Any]) -> Driver:
    from optfactory._algorithms.factory import OptimizerFactory
    from optfactory._plan.timeline import Position, Timeline
    from optfactory._step.driver import Driver
    from optfactory._step.run import Run

    rebuilt: dict[str, Any] = {
        "factories": {name: OptimizerFactory(*parts) for name, parts in saved["factories"].items()},
        "timeline": Timeline.from_plain(saved["timeline"]),
        "position": saved["position"] and Position(*saved["position"]),
    }
    return Driver(Run(**saved | rebuilt))


def _restore_optimizer(
    driver: Driver, make: Callable[..., Optimizer], arguments: tuple[Any, ...]
) -> Optimizer:
    """An empty optimizer under `driver`, for `pickle` or `copy` to fill. A shallow copy shares the driver."""
    optimizer = make(*arguments)
    driver.attach(optimizer)
    return optimizer


_ENTRY_POINTS = {"_restore_driver": _restore_driver, "_restore_optimizer": _restore_optimizer}
for _function in _ENTRY_POINTS.values():
    _function.__module__ = "optfactory"


_HOOKS = dict.fromkeys(("_enter_norm", "_leave_norm"), "optfactory._step.statistics")


def find(name: str) -> Any:
    """What a pickle means by `optfactory.NAME`, or None."""
    return getattr(importlib.import_module(_HOOKS[name]), name) if name in _HOOKS else _ENTRY_POINTS.get(name)


# Release 0.1.0.


class _Supervisor(SimpleNamespace):
    def attach(self, optimizer: Optimizer) -> None:
        stages, audit = self.stages, self._audit
        options = {name: {"lr": rate} for name, rate in audit._rates.items()}
        for name in audit._watches_decay & options.keys():
            options[name]["initial_lr"] = options[name]["lr"]
        plain_stages = {
            name: {key: getattr(stage, key) for key in ("steps", "warmup_steps", "trainable")}
            for name, stage in (stages._stages.items() if stages else ())
        }
        saved = {
            "factories": {name: (maker.cls, maker.arguments) for name, maker in self._makers.items()},
            "planned_options": options,
            "timeline": {"stages": plain_stages},
            "never_trained": self._never_trained,
            "changes_flags": audit._changes_flags,
            "position": stages and stages.position,
            "force_trainable": stages.holds if stages else 0,
            "rates": audit._rates,
            "is_new": False,
        }
        _restore_driver(saved).attach(optimizer)

    _count_step = _after_probe = None  # One that was pickled after a failed step refers to these.


def _find_mixed_optimizer(name: str) -> Any:
    if name != "MixedOptimizer":
        raise AttributeError(name)
    return importlib.import_module("optfactory.optim").MixedOptimizer


# The other optimizer classes are still in the modules that those pickles name.
_OLD_NAMES: dict[str, dict[str, Any]] = {
    "_training": {},
    "_training.audit": {"Audit": SimpleNamespace},
    "_training.copying": {"_reattach": lambda optimizer, attach: attach(optimizer)},
    "_training.stages": {
        "Stages": SimpleNamespace,
        "Stage": namedtuple("Stage", "name steps warmup_steps trainable"),
        "Position": namedtuple("Position", "stage stage_step previous_stage"),
    },
    "_training.supervisor": {"Supervisor": _Supervisor},
    "_algorithms.scratch": {"Maker": SimpleNamespace},
    "_build": {},
    "_build.mixed": {"__getattr__": _find_mixed_optimizer},
}


def register_old_modules() -> None:
    """`pickle` imports a module by its name, and `sys.modules` is the first place where it looks."""
    for path, names in _OLD_NAMES.items():
        vars(sys.modules.setdefault(f"optfactory.{path}", ModuleType(f"optfactory.{path}"))).update(names)
