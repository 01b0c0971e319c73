"""What pickles refer to. Every later release must open them, so all of it stands here.

A pickle names only classes of other libraries, and the functions of `_ENTRY_POINTS` as attributes of `optfactory`.
The rest is plain data. Earlier releases wrote other records and named private classes, which the lower half converts.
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

    from optfactory._driver.driver import Driver

_ENTRY_POINTS = {
    **dict.fromkeys(("_new_public_object", "_restore_driver", "_restore_optimizer"), "_pickles"),
    **dict.fromkeys(("_after_class_saved", "_after_class_loaded"), "_driver.methods"),
    **dict.fromkeys(("_enter_norm", "_leave_norm"), "_driver.norm_statistics"),
    "LoadReport": "_checkpoint.by_name",
}


def find(name: str) -> Any:
    """What a pickle means by `optfactory.NAME`, or None."""
    return name in _ENTRY_POINTS and getattr(
        importlib.import_module(f"optfactory.{_ENTRY_POINTS[name]}"), name
    )


def _new_public_object(module: str, name: str) -> Any:
    return object.__new__(getattr(importlib.import_module(module), name))


def _restore_driver(record: dict[str, Any]) -> Driver:
    from optfactory._driver.record import driver_from

    return driver_from(record if "version" in record else _from_0_2_0(record))


def _restore_optimizer(
    driver: Driver, make: Callable[..., Optimizer], arguments: tuple[Any, ...]
) -> Optimizer:
    """An empty optimizer under `driver`, for `pickle` or `copy` to fill. A shallow copy shares the driver."""
    from optfactory._driver.methods import attach_to_copy

    optimizer = make(*arguments)
    attach_to_copy(driver, optimizer)
    return optimizer


for _function in (_new_public_object, _restore_driver, _restore_optimizer):
    _function.__module__ = "optfactory"


def _from_0_2_0(run: dict[str, Any]) -> dict[str, Any]:
    """Version 1 of the record. That release had turned all durations into steps."""

    def steps(count: int | None) -> Any:
        return None if count is None else {"duration": (count, "steps", str(count))}

    def schedule(s: dict[str, Any] | None) -> Any:
        milestones = s and tuple(map(steps, s["milestones"]))
        return s and {
            "schedule": (s["name"], steps(s["warmup"]), s["floor"], steps(s["decay"]), milestones, s["gamma"])
        }

    def stage(s: dict[str, Any]) -> tuple[Any, ...]:
        rates = s.get("lr_scale", 1.0), schedule(s.get("schedule")), steps(s.get("unfreeze_every"))
        return s["trainable"], steps(s["steps"]), steps(s["warmup_steps"]), *rates, s.get("turns", ())

    timeline = run["timeline"]
    recipe, position = timeline.get("recipe", {}), run["position"] or ("", 0, "")
    controls = {
        "clip_grad_norm": recipe.get("clip_grad_norm"),
        "on_nonfinite": recipe.get("on_nonfinite") != "ignore" and recipe.get("on_nonfinite"),
        "monitor_every": steps(recipe.get("monitor_every")),
    }
    counts = {"run_step": run.get("steps", 0)} | {
        key: run.get(key, 0) for key in ("skipped_steps", "skipped_in_a_row")
    }
    length = recipe.get("total_steps"), recipe.get("steps_per_epoch")
    return {
        "version": 1,
        "algorithms": run["factories"],
        "planned_options": run["planned_options"],
        "timeline": {
            "stages": {name: stage(fields) for name, fields in timeline["stages"].items()},
            "never_trained": run["never_trained"],
            "rows": timeline.get("rows", {}),
            "schedule": schedule(recipe.get("schedule")),
            "group_schedules": {name: schedule(s) for name, s in timeline.get("group_schedules", {}).items()},
            "length": (steps(length[0]), length[1]),
        },
        "controls": {key: value for key, value in controls.items() if value},
        "base_rates": run["rates"],
        "layers": run.get("blocks", {}),
        "elsewhere": run.get("elsewhere", frozenset()),
        "changed_flags": run["changes_flags"],
        "pipeline": (run["whole_groups"], run["whole_names"]) if run.get("whole_groups") else None,
        "holds_norm_statistics": run.get("holds_statistics", False),
        "length": length,
        "trainer": (
            True,
            frozenset(),
            {},
            "This copy never got the length of its run." * run.get("awaits_length", 0),
        ),
        "progress": dict(
            zip(("stage", "stage_step", "previous_stage"), position, strict=True), **counts, run_schedule=""
        ),
        "control_states": {"monitor_every": ({}, run["stats"])} if controls["monitor_every"] else {},
        "warned_of": run.get("warned_of", ()),
        "was_loaded": not run["is_new"],
    }


class _Supervisor(SimpleNamespace):
    """Of 0.1.0."""

    def attach(self, optimizer: Optimizer) -> None:
        from optfactory._driver.methods import attach

        stages, audit = self.stages, self._audit
        options = {name: {"lr": rate} for name, rate in audit._rates.items()}
        for name in audit._watches_decay & options.keys():
            options[name]["initial_lr"] = options[name]["lr"]
        as_in_0_2_0 = {
            "factories": {name: (maker.cls, maker.arguments) for name, maker in self._makers.items()},
            "planned_options": options,
            "timeline": {
                "stages": {name: s._asdict() for name, s in (stages._stages.items() if stages else ())}
            },
            "never_trained": self._never_trained,
            "changes_flags": audit._changes_flags,
            "position": stages and stages.position,
            "rates": audit._rates,
            "is_new": False,
        }
        attach(_restore_driver(as_in_0_2_0), optimizer)

    _count_step = _after_probe = None  # One that was pickled after a failed step refers to these.


class _OldHookOwner:
    """A class that pickles all its attributes took along the hooks of 0.2.0, and all that they referred to."""

    def __init__(self, *fields: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name not in ("after_class_saved", "after_class_loaded"):
            raise AttributeError(name)
        return find(f"_{name}")


def _moved(name: str, module: str) -> dict[str, Any]:
    """The contents of an old module whose one class is now found in `module`. It is imported when it is asked for."""

    def find_class(wanted: str) -> Any:
        if wanted != name:
            raise AttributeError(wanted)
        return getattr(importlib.import_module(module), name)

    return {"__getattr__": find_class}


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
    "_build.mixed": _moved("MixedOptimizer", "optfactory.optim"),
    "_checkpoint.matching": _moved("LoadReport", "optfactory"),
    "_step": {},
    "_step.run": {"Run": _OldHookOwner},
    "_checkpoint.checkpointer": {"Checkpointer": _OldHookOwner},
    "_algorithms.factory": {"OptimizerFactory": _OldHookOwner},
    "_plan.timeline": dict.fromkeys(("Timeline", "Stage", "Position"), _OldHookOwner),
}


def register_old_modules() -> None:
    """`pickle` imports a module by its name, and `sys.modules` is the first place where it looks."""
    for path, names in _OLD_NAMES.items():
        vars(sys.modules.setdefault(f"optfactory.{path}", ModuleType(f"optfactory.{path}"))).update(names)
