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
from optfactory._problems import Place, Problems, some
from optfactory._step.run import Run


def check_deepspeed(optimizer: Optimizer, run: Run) -> None:
    """To be called in the first step. It does nothing unless a DeepSpeed engine takes that step."""
    if (engine := _calling_engine()) is None:
        return
    if engine.optimizer is not optimizer:
        check_run(run, is_partitioned=engine.zero_optimization_stage() > 0)
    peaks = getattr(engine.lr_scheduler, "max_lrs", ()) if engine.scheduler_name() else ()
    if not all(math.isclose(peak, rate) for peak, rate in zip(peaks, run.rates.values(), strict=False)):
        planned = some([f"{name} {rate:g}" for name, rate in run.rates.items()])
        run.warn_once(
            "rates",
            f"The scheduler section of DeepSpeed's config takes the groups to the rates {peaks}, in place of those "
            f"in the optimizer's config ({planned}). Use WarmupCosineLR, or pass an lr_scheduler that multiplies "
            "each group's rate, such as LambdaLR.",
        )


def check_run(run: Run, is_partitioned: bool) -> None:
    """Raise unless the run can do with copies of its parameters, or with flat partitions of those."""
    problems = Problems()
    if run.stages:
        problems.error(
            Place("stages"),
            "DeepSpeed settles once which parameters train, so it cannot follow stages.",
            "Train each stage as a run of its own, or use FSDP2 or DDP.",
        )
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
