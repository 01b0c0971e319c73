"""transformers' `TrainingArguments`: the block reads some, and the user is told of those that it overrules."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

from transformers import Trainer, TrainingArguments

from optfactory.integrations._adapter import Block, Config, ConfigError, OptimizerView, warn

# Each with the path at which a block has the same setting.
_OF_OPTIMIZER = {
    "learning_rate": ("lr",),
    "weight_decay": ("weight_decay",),
    "adam_beta1": ("betas", "0"),
    "adam_beta2": ("betas", "1"),
    "adam_epsilon": ("eps",),
    "optim": None,
    "optim_args": None,
}
_OF_SCHEDULE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")


def read_block(cfg: Config, args: TrainingArguments) -> Block:
    return Block(cfg, _values(args))


def default_of(field: dataclasses.Field[Any]) -> Any:
    """`dataclasses.MISSING` for a field that has none."""
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def spell_setting(name: str, value: Any) -> str:
    """An enum is shown by its value, as the user writes it."""
    return f"{name}={getattr(value, 'value', value)}"


def _values(args: TrainingArguments) -> dict[str, Any]:
    return {field.name: getattr(args, field.name, None) for field in dataclasses.fields(args)}


class IgnoredArguments:
    """Warns of arguments that the user or a search has set, as far as their values show, and that have no effect."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._before_search = _values(trainer.args)
        self._told: dict[str, Any] = {}
        self._told_of_search: set[str] = set()

    def warn_before_build(self, cfg: Config) -> None:
        """What can be said without a model."""
        with suppress(ConfigError):  # The build reports it, together with the config's other problems.
            self._warn_of_optimizer(read_block(cfg, self._trainer.args))

    def warn_after_build(self, block: Block, view: OptimizerView) -> None:
        self._warn_of_optimizer(block)
        if view.setting("schedule"):
            self._warn(
                block, "The config has a schedule", dict.fromkeys(_OF_SCHEDULE, (None, 0, {}, "constant"))
            )
        if limit := view.setting("clip_grad_norm"):
            self._warn(block, "The config has clip_grad_norm", {"max_grad_norm": (None, 0, limit)})

    def _warn_of_optimizer(self, block: Block) -> None:
        same = {name: [block.number(*path)] if path else [] for name, path in _OF_OPTIMIZER.items()}
        self._warn(block, "The optimizer comes from its config", same)

    def _warn(self, block: Block, cause: str, overruled: Mapping[str, Container[Any]]) -> None:
        """`overruled` has, for each argument, the values at which nothing is lost."""
        args = self._trainer.args
        values = {name: v for name, v in _values(args).items() if name in overruled and not block.reads(name)}
        searched: list[str] = []
        if self._trainer.hp_search_backend is not None:
            searched = [name for name, value in values.items() if value != self._before_search[name]]
        self._warn_of_search(cause, [name for name in searched if name not in self._told_of_search])
        changed = {
            name: value
            for name, value in values.items()
            if value != default_of(args.__dataclass_fields__[name])
            and value not in overruled[name]
            and name not in self._told_of_search
            and (name, value) not in self._told.items()
        }
        if changed:
            self._told |= changed
            settings = ", ".join(spell_setting(name, value) for name, value in changed.items())
            warn(f"{cause}, so these TrainingArguments are ignored: {settings}.")

    def _warn_of_search(self, cause: str, names: list[str]) -> None:
        if names:
            self._told_of_search.update(names)
            spellings = ", ".join("${trainer:" + name + "}" for name in names)
            warn(
                f"{cause}, so what hyperparameter_search changes from trial to trial is ignored: {', '.join(names)}. "
                f"The best value would be down to chance. Write {spellings} where the config needs the trial's value."
            )
