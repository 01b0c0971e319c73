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
    """Freeze what the config says, and return an optimizer over the model's parameters in their groups.

    `cfg` is a dict, a `DictConfig` or a YAML file's path: the optimizer block, or a training config that
    holds it. llm-foundry's call, `build_optimizer(model, name, optimizer_config)`, works too.
    `total_steps`, `steps_per_epoch`, `tokens_per_step` and `samples_per_step` stand in for the block's keys of those
    names, and win over them.

    `model` may be a dict of modules and loose parameters. With `whole`, it is the module or the list of them
    that one pipeline rank holds: the plan is made on `whole`, which may be on the meta device.

    Raises one `ConfigError` that lists every problem, and then leaves the model as it was.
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
    """What `build_optimizer` would decide. It touches nothing, and works on the meta device.

    Errors are raised as in a build. Warnings are not issued: they are in `Plan.warnings`.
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
    """The optimizer block as a plain dict, from files and then `key=value` overrides, later over earlier.

    Interpolations are resolved, but for `${trainer:NAME}`, which stays for transformers' adapter to read.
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
    """Freeze what a regex, a selector or a list of either selects. Returns the names that it froze.

    Parameters that were frozen already are not among them. A pattern that matches nothing raises
    `ConfigError`, and then nothing is frozen.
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
    return decide(spec, inventory, problems, runtime.read_length), params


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
