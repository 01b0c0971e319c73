"""Refuse what DeepSpeed would not run as planned.

It settles once which parameters train, and puts copies of them into the groups. Under ZeRO a copy is one
rank's piece of a whole group, flat, and `step()` is called once for each piece.
"""

from __future__ import annotations

import math
import sys
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from optfactory._algorithms.elementwise import is_elementwise
from optfactory._plan.timeline import Timeline
from optfactory._problems import Place, Problems, some
from optfactory._step.run import Run


def check_deepspeed(optimizer: Optimizer, run: Run) -> None:
    """To be called in the first step. It does nothing unless a DeepSpeed engine takes that step."""
    if (engine := _calling_engine()) is None:
        return
    if run.timeline.recipe.clip_grad_norm:
        raise Place("clip_grad_norm").error(
            "DeepSpeed clips the gradients itself.", "Move the limit to gradient_clipping in its config."
        )
    if engine.optimizer is not optimizer:
        check_timeline(run.timeline)
        check_algorithms(run, is_partitioned=engine.zero_optimization_stage() > 0)
    peaks = getattr(engine.lr_scheduler, "max_lrs", ()) if engine.scheduler_name() else ()
    if not all(math.isclose(peak, rate) for peak, rate in zip(peaks, run.rates.values(), strict=False)):
        planned = some([f"{name} {rate:g}" for name, rate in run.rates.items()])
        run.warn_once(
            "rates",
            f"The scheduler section of DeepSpeed's config takes the groups to the rates {peaks}, in place of those "
            f"in the optimizer's config ({planned}). Use WarmupCosineLR, or pass an lr_scheduler that multiplies "
            "each group's rate, such as LambdaLR.",
        )


def check_timeline(timeline: Timeline) -> None:
    """Raise unless the run can do with copies of its parameters, and with several calls for one step."""
    recipe, problems = timeline.recipe, Problems()
    if timeline.stages:
        problems.error(
            Place("stages"),
            "DeepSpeed settles once which parameters train, so it cannot follow stages.",
            "Train each stage as a run of its own, or use FSDP2 or DDP.",
        )
    if timeline.rows:
        problems.error(
            Place("rows"), "DeepSpeed flattens the weights, so they have no rows.", "Use FSDP2 or DDP."
        )
    for key, is_used, way_out in [
        (
            "schedule",
            timeline.is_scheduled,
            "Give DeepSpeed an lr_scheduler instead, or use transformers' adapter.",
        ),
        (
            "on_nonfinite",
            recipe.on_nonfinite != "ignore",
            "Leave it out. In fp16, DeepSpeed skips such steps itself.",
        ),
        ("monitor_every", recipe.monitor_every, "Leave it out, or use FSDP2 or DDP."),
    ]:
        if is_used:
            problems.error(Place(key), "DeepSpeed may call step() once for each piece of the model.", way_out)
    problems.raise_errors()


def check_algorithms(run: Run, is_partitioned: bool) -> None:
    problems = Problems()
    for name, factory in run.factories.items() if is_partitioned else ():
        # A group's own keys may choose the algorithm, as `use_muon` does. Its rates do not.
        groups = run.planned_options.values() if len(run.factories) == 1 else [{}]
        kinds = {repr({**group, "lr": 0, "initial_lr": 0, "weight_decay": 0}): group for group in groups}
        if not all(is_elementwise(factory, options) for options in kinds.values()):
            problems.error(
                Place(name),
                "it needs whole tensors, and DeepSpeed's ZeRO gives it flat partitions of each group.",
                "Use an elementwise algorithm, such as adamw or decoupled_lionw, or train with DDP.",
            )
    problems.raise_errors()


def _calling_engine() -> Any:
    frame: FrameType | None = sys._getframe() if "deepspeed" in sys.modules else None
    while frame:
        if frame.f_globals.get("__name__") == "deepspeed.runtime.engine" and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
