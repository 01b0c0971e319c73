"""Say what is lost where the adapter bypasses a `Trainer` subclass's own optimizer or scheduler code.

Most overrides do nothing special until some argument is set. So the override and the plain `Trainer`'s method each
run once, on a copy of the trainer whose weights are on the meta device, and their results are compared.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.training_args import OptimizerNames

from optfactory.integrations._adapter import Block, has_gradient_hooks, named_parameters, some, warn
from optfactory.integrations._loss_weights import guide_parameters
from optfactory.integrations._module_copies import contents, meta_copy, own_copy
from optfactory.integrations._training_arguments import default_of, spell_setting

_OPTIMIZER_METHODS = ("create_optimizer", "get_optimizer_cls_and_kwargs", "get_decay_parameter_names")
# Keys of a group that do not change what a step computes.
_NO_SETTINGS = {"params", "param_names", "name", "initial_lr", "foreach", "fused"}
_SCHEDULE_STEPS = 100


def warn_of_bypassed_optimizer(trainer: Trainer, block: Block, model: nn.Module, built: Optimizer) -> None:
    """`built` is the optimizer that was made from `block` for `model`."""

    def compare(own: _StandIn, plain: _StandIn) -> list[str]:
        plain.trainer.model = meta_copy(model, plain.copies)
        meta_copy(model, own.copies)
        for stand_in in (own, plain):
            stand_in.create_optimizer()
        found = _differences_of_groups(own.groups(), plain.groups(), built, model)
        if outside := own.groups().keys() - {*model.parameters(), *guide_parameters(trainer)}:
            found.append(f"train tensors that are outside the model ({len(outside)})")
        kind = type(own.trainer.optimizer)
        if kind not in (type(plain.trainer.optimizer), type(built)):
            found.insert(0, f"use {kind.__name__}")
        return found + sorted(own.side_effects - plain.side_effects)

    advice = "Write what you need of that in the config, with rules under param_groups"
    _warn_of_bypassed(
        trainer, block, _OPTIMIZER_METHODS, compare, "The optimizer comes from its config", advice
    )


def warn_of_bypassed_scheduler(trainer: Trainer, block: Block) -> None:
    def compare(own: _StandIn, plain: _StandIn) -> list[str]:
        return [] if own.scheduled_rates() == plain.scheduled_rates() else ["give a schedule of its own"]

    advice = "Keep one of the two: remove the config's schedule"
    _warn_of_bypassed(trainer, block, ["create_scheduler"], compare, "The config has a schedule", advice)


def _warn_of_bypassed(
    trainer: Trainer,
    block: Block,
    methods: Iterable[str],
    compare: Callable[[_StandIn, _StandIn], list[str]],
    cause: str,
    advice: str,
) -> None:
    kind = type(trainer)
    overridden = [name for name in methods if getattr(kind, name) is not getattr(Trainer, name)]
    if not overridden:
        return
    settings: dict[str, Any] = {}
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            lost = compare(_StandIn(trainer, kind, block, settings), _StandIn(trainer, Trainer, block, {}))
        if not lost:
            return
        effect = f"It would {'; '.join(lost)}."
    except Exception as error:  # It is the program's own code, and may raise anything.
        effect = (
            f"What it would do is unknown, since a trial on weightless copies raised {type(error).__name__}."
        )
    if settings:
        effect += f" So these have no effect: {', '.join(spell_setting(*item) for item in settings.items())}."
    names = " and ".join(f"{kind.__name__}.{name}" for name in overridden)
    way_out = f"unset {', '.join(settings)}" if settings else "remove the override"
    warn(f"{cause}, which bypasses {names}. {effect} {advice}, or {way_out}.")


def _differences_of_groups(
    own: Mapping[Tensor, Mapping[str, Any]],
    plain: Mapping[Tensor, Mapping[str, Any]],
    built: Optimizer,
    model: nn.Module,
) -> list[str]:
    """What the subclass does to trainable parameters that neither the plain Trainer nor the config does."""
    ours = {param: group for group in built.param_groups for param in group["params"]}
    names = {param: name for name, param in reversed(named_parameters(model).items())}
    found = defaultdict(list)
    for param in model.parameters():
        if param not in plain or param not in ours:
            continue
        if param not in own:
            found["leave out"].append(names[param])
            continue
        options = {**ours[param], "lr": ours[param].get("initial_lr", ours[param].get("lr"))}
        for key in (own[param].keys() & {*plain[param], *options}) - _NO_SETTINGS:
            value = own[param][key]
            if not _same(value, plain[param].get(key)) and not _same(value, options.get(key)):
                found[f"give {key}={value} to"].append(names[param])
    return sorted(f"{action} {some(params, 2)}" for action, params in found.items())[:4]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second)
    return bool(first == second)


class _StandIn:
    """A copy of a trainer as an instance of `kind`, without the adapter, whose methods can run without harm.

    `settings` gains the arguments that they read, that the user has set, and that the plain Trainer lacks.
    """

    def __init__(self, trainer: Trainer, kind: type[Trainer], block: Block, settings: dict[str, Any]) -> None:
        self.copies: dict[Any, Any] = {}
        self.side_effects: set[str] = set()
        self._settings = settings
        self.trainer: Any = object.__new__(kind)
        state = {key: value for key, value in vars(trainer).items() if not callable(getattr(kind, key, None))}
        vars(self.trainer).update({key: self._copy(value) for key, value in state.items()})
        self.trainer.optimizer = self.trainer.lr_scheduler = None
        args = self.trainer.args
        for field in dataclasses.fields(args):
            # The block has taken over what it reads, so the subclass is tried without that.
            if (
                block.reads(field.name)
                and _is_of_subclass(field)
                and default_of(field) is not dataclasses.MISSING
            ):
                setattr(args, field.name, default_of(field))
        # The config chooses the algorithm, and the one named here may need a package that is not installed.
        args.optim, args.optim_args = OptimizerNames.ADAMW_TORCH, None
        # With the config's values, what the subclass derives from them can be held against what the config does.
        args.learning_rate = block.number("lr") or args.learning_rate
        args.weight_decay = block.number("weight_decay") or args.weight_decay

    def _copy(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return meta_copy(value, self.copies)
        if type(value) is dict:
            return {
                key: self._copy(item) if isinstance(item, nn.Module) else item for key, item in value.items()
            }
        if dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
            return self._noting_reads(value)
        return copy.copy(value) if type(value) in (list, set) else own_copy(value)

    def _noting_reads(self, arguments: Any) -> Any:
        is_state = isinstance(arguments, TrainerState | TrainerControl)
        fields = {f.name: f for f in dataclasses.fields(arguments) if _is_of_subclass(f) and not is_state}

        def read(twin: Any, name: str) -> Any:
            value = object.__getattribute__(twin, name)
            if name in fields and value not in (None, {}, default_of(fields[name])):
                self._settings[name] = value
            return value

        kind = type(arguments)
        twin: Any = object.__new__(type(kind.__name__, (kind,), {"__getattribute__": read}))
        vars(twin).update({key: copy.copy(v) if type(v) is dict else v for key, v in vars(arguments).items()})
        return twin

    def create_optimizer(self) -> None:
        before = self._contents()
        returned = self.trainer.create_optimizer()
        optimizer = self.trainer.optimizer = self.trainer.optimizer or returned
        after = self._contents()
        for key in after.keys() - {"optimizer"}:
            if list(map(id, after[key])) != list(map(id, before.get(key, ()))):
                self.side_effects.add(f"set the trainer's {key}")
        if any(has_gradient_hooks(twin) for twin in self.copies.values() if isinstance(twin, Tensor)):
            self.side_effects.add("hook into the gradients")
        if any(value for key, value in vars(optimizer).items() if key == "step" or key.endswith("_hooks")):
            self.side_effects.add("hook into the optimizer")

    def _contents(self) -> dict[str, list[Any]]:
        return {key: contents(value) for key, value in vars(self.trainer).items()}

    def groups(self) -> dict[Tensor, Mapping[str, Any]]:
        """Each real parameter whose copy is in the optimizer and trains, with its group."""
        originals = {twin: original for original, twin in self.copies.items()}
        return {
            originals.get(param, param): group
            for group in self.trainer.optimizer.param_groups
            for param in group["params"]
            if param.requires_grad
        }

    def scheduled_rates(self) -> list[float]:
        """Over a short run, with a warm-up that fits into it."""
        args = self.trainer.args
        args.warmup_steps = min(args.warmup_steps, _SCHEDULE_STEPS // 10)
        optimizer = self.trainer.optimizer = torch.optim.AdamW([torch.zeros(1)], lr=args.learning_rate)
        returned = self.trainer.create_scheduler(num_training_steps=_SCHEDULE_STEPS, optimizer=optimizer)
        scheduler, rates = self.trainer.lr_scheduler or returned, []
        for _ in range(_SCHEDULE_STEPS - 1):
            scheduler.step()
            rates.append(optimizer.param_groups[0]["lr"])
        return rates


def _is_of_subclass(field: dataclasses.Field[Any]) -> bool:
    return field.name not in TrainingArguments.__dataclass_fields__
