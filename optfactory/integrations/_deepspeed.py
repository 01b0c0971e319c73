"""What an adapter does for a trainer that hands the optimizer to DeepSpeed."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from optfactory._problems import Place, Problems
from optfactory._step.deepspeed import check_run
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
            "Remove the section, and set lr_scheduler_type and warmup_steps in the TrainingArguments.",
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


def adapt_optimizer(optimizer: Optimizer, config: dict[str, Any]) -> None:
    """Refuse what cannot run, and leave out what never trains: ZeRO fails on a wholly frozen group."""
    run = driven(optimizer)[1].run
    if config.get("zero_optimization", {}).get("stage", 0):
        check_run(run, is_partitioned=True)
    for group in optimizer.param_groups:
        members = dict(zip(group["param_names"], group["params"], strict=True))
        for name in members.keys() & run.never_trained:
            optimizer.state.pop(members.pop(name), None)
        group.update(param_names=list(members), params=list(members.values()))
        if not members:
            run.rates.pop(group["name"], None)
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
