"""What an adapter does for a trainer that hands the optimizer to DeepSpeed."""

from __future__ import annotations

from typing import Any

from optfactory.integrations._adapter import Capability, Obstacle, Place, Problems, Runtime, engines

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


def runtime_under(config: dict[str, Any]) -> Runtime:
    """The engine clips, and a scheduler is stepped once however many pieces the optimizer takes."""
    is_partitioned = bool(config.get("zero_optimization", {}).get("stage", 0))
    lacks, takes_over = engines.deepspeed(is_partitioned, is_partitioned), {"clip_grad_norm"}
    if "scheduler" in config:
        lacks[Capability.NO_OTHER_SCHEDULE] = Obstacle(
            "DeepSpeed's config has a scheduler too.", "Remove one of them."
        )
    else:
        takes_over.add("schedule")
    # ZeRO fails on a wholly frozen group.
    return Runtime(lacks=lacks, takes_over=frozenset(takes_over), takes_frozen_parameters=False)
