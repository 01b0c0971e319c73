"""The public calls on an optimizer that is already built."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optfactory._checkpoint.by_name import LoadReport
from optfactory._checkpoint.progress import require_stage
from optfactory._driver.checkpointing import load_by_name
from optfactory._driver.flags import set_flags
from optfactory._driver.methods import driven
from optfactory._model.inventory import named_parameters
from optfactory._problems import Place, count
from optfactory._source.nodes import from_python
from optfactory._spec import values
from optfactory._spec.durations import count_of
from optfactory.optim._groups import entries


def set_stage(optimizer: Optimizer, name: str) -> None:
    """Start the stage `name` now. Naming the current stage changes nothing. Call it on every rank."""
    optimizer, driver = driven(optimizer)
    timeline = driver.setup.timeline
    if not timeline.stages:
        raise Place("set_stage").error("the optimizer's config has no stages.")
    require_stage(timeline, name, Place("set_stage"))
    if name == driver.progress.stage:
        set_flags(optimizer, driver.model, driver.setup, driver.plan.frozen, bool(driver.forcing))
    else:
        driver.move_to(optimizer, timeline.enter(driver.progress, name, driver.setup.length))


def current_stage(optimizer: Optimizer) -> str | None:
    """The name of the stage that the next step belongs to, or None for a config without stages."""
    return driven(optimizer)[1].progress.stage or None


def all_stages_trainable(optimizer: Optimizer) -> AbstractContextManager[None]:
    """Inside this block, every parameter that any stage trains requires a gradient.

    DDP only ever averages the gradients of parameters that were trainable when it was made, so wrap
    the model in here, with `find_unused_parameters=True`. A step in here still updates only what the
    current stage trains.
    """
    optimizer, driver = driven(optimizer)
    return driver.all_stages_trainable(optimizer)


def load_optimizer_state(
    optimizer: Optimizer,
    state_dict: Mapping[str, Any],
    *,
    like: Optimizer | None = None,
    step: int | None = None,
) -> LoadReport:
    """Load state by parameter name into an optimizer built from another config, whose settings win.

    The report names the parameters whose state was `loaded`, those that start `fresh`, and those whose
    saved state was `dropped`. A state that is incomplete, foreign or wrongly shaped raises
    `ConfigError` and changes nothing.

    For a state dict without names, `like` is the optimizer that saved it, built over the same model.

    `step` puts the schedules and stages where they are after so many steps: 0 starts a second phase that keeps the
    moments. Without it, the checkpoint's count carries over.
    """
    step = values.optional(count_of(0)).read(from_python(step).at(Place("step")))
    optimizer, driver = driven(optimizer)
    if like is not None:
        names = {param: name for name, param, _ in entries(optimizer)}
        everything = named_parameters(driver.model) if driver.model is not None else {}
        state_dict = _named_like(
            state_dict, like, {p: name for name, p in reversed(everything.items())} | names
        )
    return load_by_name(driver, optimizer, state_dict, step)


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
    driver = driven(optimizer)[1]
    stats = {key: value for control in driver.controls.values() for key, value in control.stats.items()}
    may_skip, skipped = (
        any(control.may_skip for control in driver.controls.values()),
        driver.progress.skipped_steps,
    )
    has_count = stats or skipped or (may_skip and "monitor_every" not in driver.controls)
    return stats | {"skipped_steps": skipped} if has_count else {}
