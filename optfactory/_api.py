"""The public calls that take a config: parse, then plan, then build."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from optfactory._algorithms.catalog import find_algorithm
from optfactory._driver.build import build
from optfactory._driver.earlier_builds import forget_builds, with_earlier_builds
from optfactory._driver.features import refuse_conflicts
from optfactory._explain.plan import Plan
from optfactory._explain.report import log_lines
from optfactory._model.inventory import take_inventory
from optfactory._model.parts import Model, Parts, as_module
from optfactory._plan.decisions import Decisions
from optfactory._plan.planner import decide
from optfactory._plan.scope import HeldParam, bind, check_numbers, in_scope, with_own_head
from optfactory._plan.selection import ParamIndex
from optfactory._problems import Place, Problems, quoted, warn
from optfactory._runtime.ranks import is_distributed
from optfactory._runtime.runtime import Runtime
from optfactory._source.interpolation import Cursor, Resolver
from optfactory._source.layering import load_block
from optfactory._source.nodes import Node, from_python
from optfactory._source.trainer_fields import TrainerFields
from optfactory._spec import values
from optfactory._spec.durations import Duration, RunLength, count_of
from optfactory._spec.keys import known_keys, plain_scalar
from optfactory._spec.parse import parse_block
from optfactory._spec.selectors import SELECTORS
from optfactory.optim._groups import set_trainable

Path = str | os.PathLike[str]
Config = Mapping[Any, Any] | Path

_KNOWN_KEYS = known_keys(find_algorithm)
_logger = logging.getLogger("optfactory")


def build_optimizer(
    model: Model,
    cfg: Config | None = None,
    optimizer_config: Mapping[Any, Any] | None = None,
    *,
    name: str | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    tokens_per_step: int | None = None,
    samples_per_step: int | None = None,
    whole: nn.Module | None = None,
) -> Optimizer:
    """Freeze what the config says, sort the parameters into groups, and return one optimizer.

    It sets `requires_grad` on the model, and never changes the config. What works but is probably a mistake
    gives a `ConfigWarning`. Rank 0 logs the groups at INFO on the `optfactory` logger.

    Args:
        model: A module, or a dict of modules and parameters, whose keys then start their names. With `whole`,
            the module or the list of modules that this pipeline rank holds.
        cfg: The optimizer block, or a training config that holds it: a dict, a `DictConfig`, or the path of
            a YAML or JSON file. In llm-foundry's form of the call, the optimizer's name.
        optimizer_config: The block, in llm-foundry's form: `build_optimizer(model, name, optimizer_config)`.
        name: The optimizer's name, for that form with keywords.
        total_steps: The number of optimizer steps in the run. Like the next three, it replaces the block's
            key of the same name.
        steps_per_epoch: Needed for durations in epochs, such as `2ep`.
        tokens_per_step: Over all ranks. Needed for durations such as `1e9tok`.
        samples_per_step: Over all ranks. Needed for durations such as `1e6sp`.
        whole: Under pipeline parallelism, the whole model. It may be on the meta device.

    Returns:
        An instance of the class that the block names, or a `MixedOptimizer` if its rules name several. Its
        `step()` also applies the block's schedule, clipping and stages.

    Raises:
        ConfigError: The config is invalid or does not fit the model. The model is left as it was.
        TypeError: There is no config, or both `cfg` and `name` are given.

    Example:
        >>> from torch import nn
        >>> from optfactory import build_optimizer
        >>> config = {"name": "adamw", "param_groups": [{"role": "no_decay", "weight_decay": 0}]}
        >>> optimizer = build_optimizer(nn.Linear(4, 2), config)
        >>> [(group["name"], group["param_names"]) for group in optimizer.param_groups]
        [('default', ['weight']), ('no_decay', ['bias'])]
    """
    problems = Problems()
    block = block_of(cfg, optimizer_config, name, problems)
    return build_block(
        model,
        block,
        problems,
        Runtime(),
        whole,
        _keywords(RunLength(total_steps, steps_per_epoch, tokens_per_step, samples_per_step)),
    )


def build_block(
    model: Model,
    block: Node,
    problems: Problems,
    runtime: Runtime,
    whole: nn.Module | None = None,
    keywords: Mapping[str, Any] = {},
    review: Callable[[Decisions], None] | None = None,
) -> Optimizer:
    """`review` is shown the decisions before anything is changed."""
    model = as_module(model, may_be_parts=whole is not None)
    decisions, params = _decide(model, block, problems, runtime, whole, keywords)
    for warning in decisions.warnings:
        warn(warning)
    if review:
        review(decisions)
    optimizer = build(decisions, model, params, runtime, is_part=whole is not None)
    is_first_rank = dist.get_rank() == 0 if is_distributed() else os.environ.get("RANK", "0") == "0"
    if is_first_rank and _logger.isEnabledFor(logging.INFO):
        for line in log_lines(decisions):
            _logger.info("%s", line)
    return optimizer


def plan_optimizer(
    model: Model,
    cfg: Config | None = None,
    optimizer_config: Mapping[Any, Any] | None = None,
    *,
    name: str | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    tokens_per_step: int | None = None,
    samples_per_step: int | None = None,
    whole: nn.Module | None = None,
) -> Plan:
    """Work out what `build_optimizer` would do, and change nothing.

    Args:
        model: As for `build_optimizer`, and so are all the other arguments. It may be on the meta device.

    Returns:
        The `Plan`. Warnings are collected in `Plan.warnings`, and not issued.

    Raises:
        ConfigError: The config is invalid or does not fit the model.

    Example:
        >>> from torch import nn
        >>> from optfactory import plan_optimizer
        >>> model = nn.Linear(4, 2, device="meta")
        >>> plan_optimizer(model, {"name": "adamw", "disable_grad": "bias"}).frozen
        ('bias',)
        >>> model.bias.requires_grad
        True
    """
    problems = Problems()
    block = block_of(cfg, optimizer_config, name, problems)
    return plan_block(
        model,
        block,
        problems,
        Runtime(),
        whole,
        _keywords(RunLength(total_steps, steps_per_epoch, tokens_per_step, samples_per_step)),
    )


def plan_block(
    model: Model,
    block: Node,
    problems: Problems,
    runtime: Runtime,
    whole: nn.Module | None = None,
    keywords: Mapping[str, Any] = {},
) -> Plan:
    model = as_module(model, may_be_parts=whole is not None)
    return Plan(_decide(model, block, problems, runtime, whole, keywords)[0])


def load_config(*paths: Path, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Read an optimizer block from files, and apply overrides to it.

    Args:
        *paths: YAML or JSON files. A later one wins over an earlier one.
        overrides: Strings such as `lr=3e-4` or `param_groups.0.lr_scale=2`. They win over the files.

    Returns:
        The block as a plain dict. Interpolations are resolved, except those that read the Trainer's
        arguments, which stay for transformers' adapter.

    Raises:
        ConfigError: A file cannot be read, or an override or an interpolation is invalid.

    Example:
        >>> from pathlib import Path
        >>> from optfactory import load_config
        >>> _ = Path("train.yaml").write_text("optimizer: {name: adamw, lr: 1e-4}")
        >>> load_config("train.yaml", overrides=["lr=3e-4"])
        {'name': 'adamw', 'lr': 0.0003}
    """
    problems = Problems()
    overrides = [overrides] if isinstance(overrides, str) else overrides or ()
    block = load_block(paths, overrides, _KNOWN_KEYS, problems, TrainerFields(come_later=True))
    with problems.collecting():
        config: dict[str, Any] = block.plain(plain_scalar)
    problems.raise_errors()
    for warning in problems.warnings:
        warn(warning)
    return config


def freeze(model: nn.Module, selector: Any) -> list[str]:
    """Set `requires_grad` to False on the selected parameters, without building an optimizer.

    Args:
        model: The module that holds them.
        selector: A regex, a selector, or a list of either, as for the key `disable_grad`.

    Returns:
        The names of the parameters that it froze. Those that were frozen already are left out.

    Raises:
        ConfigError: The selector is invalid, matches nothing, or has `rows`. Nothing is frozen then.

    Example:
        >>> from torch import nn
        >>> from optfactory import freeze
        >>> freeze(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), {"role": "norm"})
        ['1.weight', '1.bias']
    """
    problems = Problems()
    inventory, params = take_inventory(as_module(model))
    selectors = SELECTORS.read(Resolver().resolve(Cursor(from_python(selector)), Place("selector")))
    param_index = ParamIndex(inventory, problems, "stacks", has_on_empty=False)
    for with_rows in (selector for selector in selectors if selector.has_rows):
        problems.error(with_rows.place, "only an optimizer can hold rows still.", "Put this in its config.")
    selected = param_index.select(selectors, "error")
    param_index.review(selectors, selected)
    problems.raise_errors()
    for warning in problems.warnings:
        warn(warning)
    names = param_index.names(at for at in selected if params[at].requires_grad)
    for at in selected:
        set_trainable(params[at], False)
    forget_builds(as_module(model), {at: params[at] for at in selected})
    return names


def _decide(
    model: nn.Module,
    block: Node,
    problems: Problems,
    runtime: Runtime,
    whole: nn.Module | None,
    keywords: Mapping[str, Any],
) -> tuple[Decisions, dict[int, nn.Parameter]]:
    """The decisions, and the parameters of `model` that they are about, by their index in the inventory."""
    spec = replace(parse_block(block, find_algorithm, problems), **keywords)
    if whole is None:
        inventory, found = take_inventory(model)
        params = dict(enumerate(found))
    else:
        held: dict[nn.Parameter, HeldParam] = {}
        inventory, _ = take_inventory(as_module(whole))
        for part, found in map(take_inventory, model if isinstance(model, Parts) else [model]):
            check_numbers(inventory, part, problems)
            held |= {
                p: HeldParam(i.names, i.shape, i.requires_grad)
                for p, i in zip(found, part.params, strict=True)
            }
        inventory, indices = bind(inventory, list(held.values()), problems)
        params = dict(zip(indices, held, strict=True))
    if spec.scope:
        owned = in_scope(spec, inventory, problems)
        inventory, params = (
            with_own_head(inventory.only(owned)),
            {at: params[old] for at, old in enumerate(owned) if old in params},
        )
    inventory = with_earlier_builds(inventory, model, params, spec)
    decisions = decide(spec, inventory, problems, runtime.read_length)
    refuse_conflicts(decisions, is_part=whole is not None)
    return decisions, params


def block_of(
    cfg: Any, optimizer_config: Any, name: Any, problems: Problems, trainer: TrainerFields | None = None
) -> Node:
    if optimizer_config is None and name is None:
        if cfg is None:
            raise TypeError("Give a config, or an optimizer's name and its optimizer_config.")
        is_name = isinstance(cfg, str) and cfg.isidentifier() and not os.path.exists(cfg)
        if not is_name:
            return load_block([cfg], (), _KNOWN_KEYS, problems, trainer)
    if cfg is not None and name is not None:
        raise TypeError("Give either a config or a name, not both.")
    block = load_block(
        [{} if optimizer_config is None else optimizer_config], (), _KNOWN_KEYS, problems, trainer
    )
    if cfg is None and name is None:
        return block
    if not isinstance(name := cfg if name is None else name, str):
        raise TypeError(
            f"With optimizer_config, the other argument is the optimizer's name, not a {type(name).__name__}."
        )
    written = block.read().get("name")
    if written and str(written.value).lower() != name.lower():
        problems.error(
            written.place, f"the config says {written.describe()}, but the call says {quoted(name)}."
        )
    return block.holding(block.read() | {"name": Node(name, Place("name"))})


def _keywords(length: RunLength) -> dict[str, Any]:
    """Those that are given, in place of the block's keys."""
    given = {key: from_python(value).at(Place(key)) for key, value in length._asdict().items()}
    counts = {key: values.optional(count_of(1)).read(node) for key, node in given.items()}
    return {key: Duration(count) if key == "total_steps" else count for key, count in counts.items() if count}
