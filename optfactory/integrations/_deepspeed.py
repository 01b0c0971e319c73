"""What an adapter does for a trainer that hands the optimizer to DeepSpeed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from optfactory._plan.timeline import Timeline
from optfactory._problems import Place, Problems
from optfactory._step.deepspeed import check_algorithms, check_timeline
from optfactory._step.driver import driven

_CONFIG = Place(file="DeepSpeed config")
_FORCE_OWN = "zero_force_ds_cpu_optimizer"


def adapt_config(config: dict[str, Any]) -> None:
    """Refuse a DeepSpeed config that would replace the optimizer or its rates."""
    problems = Problems()
    if "optimizer" in config:
        problems.error(
            _CONFIG.child("optimizer"),
            "DeepSpeed would run this optimizer, and optfactory's config would go unused, freezing included.",
            "Remove the section.",
        )
    # WarmupCosineLR is the only one of DeepSpeed's schedulers that multiplies each group's own rate.
    if "scheduler" in config and config["scheduler"].get("type") != "WarmupCosineLR":
        problems.error(
            _CONFIG.child("scheduler"),
            "it would put its own rates in place of those in optfactory's config.",
            "Remove the section, and give the block a schedule.",
        )
    offload = config.get("zero_optimization", {}).get("offload_optimizer", {})
    if config.get(_FORCE_OWN) and offload.get("device", "none") != "none":
        problems.error(
            _CONFIG.child(_FORCE_OWN),
            "with offload_optimizer, Accelerate would put DeepSpeed's Adam in place of the optimizer.",
            "Set it to false.",
        )
    problems.raise_errors()
    config.setdefault(_FORCE_OWN, False)


def adapt_timeline(timeline: Timeline, config: dict[str, Any]) -> Timeline:
    """Leave the clipping to the engine and the schedules to a scheduler, and refuse what neither can take."""
    if timeline.is_scheduled and "scheduler" in config:
        raise _CONFIG.child("scheduler").error(
            "optfactory's config has a schedule too.", "Remove one of them."
        )
    rest = replace(timeline, recipe=timeline.recipe._replace(clip_grad_norm=None))
    if not timeline.stages:  # A scheduler cannot follow those. Without ZeRO the optimizer still can.
        rest = replace(rest, recipe=rest.recipe._replace(schedule=None), group_schedules={})
    if _is_partitioned(config):
        check_timeline(rest)
    if timeline.recipe.clip_grad_norm:
        config["gradient_clipping"] = timeline.recipe.clip_grad_norm
    return rest


def scheduler_for(optimizer: Optimizer, timeline: Timeline) -> LambdaLR:
    """The block's schedules, as a scheduler that is stepped once however many pieces the optimizer takes."""

    def schedule_of(name: str) -> Callable[[int], float]:
        return lambda steps: timeline.factor(name, steps, None)

    if timeline.group_schedules:
        driven(optimizer)[1].run.rates.clear()  # The ratios between the rates are meant to change.
    return LambdaLR(optimizer, [schedule_of(group["name"]) for group in optimizer.param_groups])


def adapt_optimizer(optimizer: Optimizer, config: dict[str, Any]) -> None:
    """Refuse what cannot run, and leave out what never trains: ZeRO fails on a wholly frozen group."""
    run = driven(optimizer)[1].run
    check_algorithms(run, _is_partitioned(config))
    for group in optimizer.param_groups:
        members = dict(zip(group["param_names"], group["params"], strict=True))
        for name in members.keys() & run.never_trained:
            optimizer.state.pop(members.pop(name), None)
        group.update(param_names=list(members), params=list(members.values()))
        if not members:
            run.rates.pop(group["name"], None)
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]


def _is_partitioned(config: dict[str, Any]) -> bool:
    return bool(config.get("zero_optimization", {}).get("stage", 0))
