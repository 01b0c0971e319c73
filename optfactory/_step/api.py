"""The public calls on an optimizer that is already built."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optfactory._checkpoint.live import require_stage
from optfactory._checkpoint.matching import LoadReport
from optfactory._model.inventory import named_parameters
from optfactory._problems import Place, count
from optfactory._step.driver import driven
from optfactory.optim._groups import entries


def set_stage(optimizer: Optimizer, name: str) -> None:
    """Start the stage `name` now. Naming the current stage changes nothing. Call it on every rank."""
    optimizer, driver = driven(optimizer)
    if not driver.run.stages:
        raise Place("set_stage").error("the optimizer's config has no stages.")
    require_stage(driver.run, name, Place("set_stage"))
    driver.run.enter(optimizer, name)


def current_stage(optimizer: Optimizer) -> str | None:
    """The name of the stage that the next step belongs to, or None for a config without stages."""
    position = driven(optimizer)[1].run.position
    return position.stage if position else None


def all_stages_trainable(optimizer: Optimizer) -> AbstractContextManager[None]:
    """Inside this block, every parameter that any stage trains requires a gradient.

    DDP only ever averages the gradients of parameters that were trainable when it was made, so wrap
    the model in here, with `find_unused_parameters=True`. A step in here still updates only what the
    current stage trains.
    """
    optimizer, driver = driven(optimizer)
    return driver.run.all_trainable(optimizer)


def load_optimizer_state(
    optimizer: Optimizer, state_dict: Mapping[str, Any], *, like: Optimizer | None = None
) -> LoadReport:
    """Load state by parameter name into an optimizer built from another config, whose settings win.

    The report names the parameters whose state was `loaded`, those that start `fresh`, and those whose
    saved state was `dropped`. A state that is incomplete, foreign or wrongly shaped raises
    `ConfigError` and changes nothing.

    For a state dict without names, `like` is the optimizer that saved it, built over the same model.
    """
    optimizer, driver = driven(optimizer)
    if like is not None:
        names = {param: name for name, param, _ in entries(optimizer)}
        everything = named_parameters(driver.run.model) if driver.run.model is not None else {}
        state_dict = _named_like(
            state_dict, like, {p: name for name, p in reversed(everything.items())} | names
        )
    return driver.checkpointer.load_by_name(optimizer, state_dict)


def _named_like(state_dict: Any, like: Optimizer, names: Mapping[Tensor, str]) -> Any:
    groups = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
    if not isinstance(groups, list | tuple) or not all(isinstance(group, Mapping) for group in groups):
        return state_dict  # Loading says what is wrong with it.
    sizes, wanted = ([len(group.get("params", ())) for group in side] for side in (groups, like.param_groups))
    if sizes != wanted:
        raise Place("like").error(f"its groups hold {wanted} parameters, and the checkpoint's hold {sizes}.")
    if strays := sum(param not in names for group in like.param_groups for param in group["params"]):
        raise Place("like").error(
            f"{count(strays, 'parameter')} of it are not this model's.", "Build both over one model."
        )
    pairs = zip(groups, like.param_groups, strict=True)
    return {
        **state_dict,
        "param_groups": [{**a, "param_names": [names[p] for p in b["params"]]} for a, b in pairs],
    }


def step_stats(optimizer: Optimizer) -> dict[str, float]:
    """What `monitor_every` last measured, as a flat dict of numbers for any logger. Empty until then.

    `skipped_steps` is always up to date, and is there without `monitor_every` too if steps may be skipped.
    """
    run = driven(optimizer)[1].run
    recipe = run.timeline.recipe
    has_count = run.stats or run.skipped_steps or (recipe.on_nonfinite == "skip" and not recipe.monitor_every)
    return {**run.stats, "skipped_steps": run.skipped_steps} if has_count else {}
