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
    """Start a stage now, and set `requires_grad` as it says. Call it on every rank.

    Args:
        optimizer: One from `build_optimizer`, or Accelerate's or Lightning's wrapper of it.
        name: The stage's name. Naming the current stage does not restart it.

    Raises:
        ConfigError: The config has no stage of that name.
        TypeError: optfactory did not build this optimizer.

    Example:
        >>> from torch import nn
        >>> from optfactory import build_optimizer, set_stage
        >>> model = nn.Linear(4, 2)
        >>> stages = [{"name": "probe", "train_only": "bias"}, {"name": "tune"}]
        >>> optimizer = build_optimizer(model, {"name": "adamw", "stages": stages})
        >>> set_stage(optimizer, "tune")
        >>> model.weight.requires_grad
        True
    """
    optimizer, driver = driven(optimizer)
    timeline = driver.setup.timeline
    if not timeline.stages:
        raise Place("set_stage").error("the optimizer's config has no stages.")
    require_stage(timeline, name, Place("set_stage"))
    if name == driver.progress.stage:
        set_flags(optimizer, driver.model, driver.setup, driver.plan.frozen, bool(driver.forcing))
    elif driver.has_begun_step:
        raise Place("set_stage").error(
            "under step_in_backward, backward() has already taken this step in the present stage.",
            "Call it after step().",
        )
    else:
        driver.move_to(optimizer, timeline.enter(driver.progress, name, driver.setup.length))


def current_stage(optimizer: Optimizer) -> str | None:
    """Tell which stage the next step belongs to.

    Args:
        optimizer: One from `build_optimizer`, or Accelerate's or Lightning's wrapper of it.

    Returns:
        The stage's name, or None if the config has no stages.

    Raises:
        TypeError: optfactory did not build this optimizer.

    Example:
        >>> from torch import nn
        >>> from optfactory import build_optimizer, current_stage
        >>> model = nn.Linear(4, 2)
        >>> stages = [{"name": "probe", "train_only": "bias"}, {"name": "tune"}]
        >>> optimizer = build_optimizer(model, {"name": "adamw", "stages": stages})
        >>> current_stage(optimizer)
        'probe'
    """
    return driven(optimizer)[1].progress.stage or None


def all_stages_trainable(optimizer: Optimizer) -> AbstractContextManager[None]:
    """Make every parameter that any stage trains require a gradient, for the length of a `with` block.

    DDP averages only the gradients of parameters that were trainable when it was made. So wrap the model in
    here, with `find_unused_parameters=True`. A step in here still updates only what the current stage trains.

    Args:
        optimizer: One from `build_optimizer`, or Accelerate's or Lightning's wrapper of it.

    Returns:
        A context manager. On leaving it, `requires_grad` follows the current stage again.

    Raises:
        TypeError: optfactory did not build this optimizer.

    Example:
        >>> from torch import nn
        >>> from optfactory import all_stages_trainable, build_optimizer
        >>> model = nn.Linear(4, 2)
        >>> stages = [{"name": "probe", "train_only": "bias"}, {"name": "tune"}]
        >>> optimizer = build_optimizer(model, {"name": "adamw", "stages": stages})
        >>> with all_stages_trainable(optimizer):
        ...     model.weight.requires_grad
        True
        >>> model.weight.requires_grad
        False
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
    """Carry saved state, by parameter name, into an optimizer whose config or model has changed.

    The new config's settings win. To go on with an unchanged run, call `optimizer.load_state_dict` instead.
    With a sharded model or state, call it on every rank.

    Args:
        optimizer: One from `build_optimizer`.
        state_dict: What the earlier optimizer's `state_dict()` returned.
        like: For a state dict without parameter names, such as torch's own: an optimizer with the groups of
            the one that saved it, built over the same model as `optimizer`. It supplies the names.
        step: Put schedules and stages where they are after this many steps. 0 starts them again, and keeps
            the moments. By default the checkpoint's count carries over.

    Returns:
        A `LoadReport`, which names the parameters that were `loaded`, start `fresh`, or were `dropped`.

    Raises:
        ConfigError: The state is incomplete, wrongly shaped or another algorithm's, or it has no names and
            `like` is not given. Nothing is changed then.
        TypeError: optfactory did not build this optimizer.

    Example:
        >>> import torch
        >>> from optfactory import build_optimizer, load_optimizer_state
        >>> model = torch.nn.Linear(4, 1)
        >>> first = build_optimizer(model, {"name": "adamw", "disable_grad": "bias"})
        >>> model(torch.ones(4)).backward()
        >>> first.step()
        >>> second = build_optimizer(model, {"name": "adamw", "lr": 1e-4, "enable_grad": "bias"})
        >>> load_optimizer_state(second, first.state_dict())
        LoadReport(loaded=('weight',), fresh=('bias',), dropped=())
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
    """Return the learning rates and norms that `monitor_every` last measured.

    Args:
        optimizer: One from `build_optimizer`.

    Returns:
        A flat dict of numbers for any logger, empty before the first measurement. It has `step`, `grad_norm`,
        and for each group `lr/NAME`, `grad_norm/NAME`, `param_norm/NAME` and `update_norm/NAME`.
        `skipped_steps` is always up to date, and is there without `monitor_every` too if steps may be skipped.

    Raises:
        TypeError: optfactory did not build this optimizer.

    Example:
        >>> import torch
        >>> from optfactory import build_optimizer, step_stats
        >>> model = torch.nn.Linear(4, 1, bias=False)
        >>> optimizer = build_optimizer(model, {"name": "sgd", "lr": 0.1, "monitor_every": 1})
        >>> model(torch.ones(4)).backward()
        >>> optimizer.step()
        >>> stats = step_stats(optimizer)
        >>> stats["grad_norm"], stats["lr/default"]
        (2.0, 0.1)
    """
    driver = driven(optimizer)[1]
    stats = {key: value for control in driver.controls.values() for key, value in control.stats.items()}
    may_skip = any(control.may_skip for control in driver.controls.values())
    skipped = driver.progress.skipped_steps
    has_count = stats or skipped or (may_skip and "monitor_every" not in driver.controls)
    return stats | {"skipped_steps": skipped} if has_count else {}
