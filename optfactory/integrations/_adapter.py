"""All that an adapter uses of optfactory.

An adapter states its trainer as a `Runtime`, builds with that, and asks an `OptimizerView` for the rest.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from optfactory._algorithms.registry import borrowed_names, list_optimizers
from optfactory._api import Config, block_of, build_block, plan_block
from optfactory._checkpoint.per_parameter import as_template, flatten
from optfactory._driver.api import all_stages_trainable, step_stats
from optfactory._driver.features import needs_of, refuse_what_lacks
from optfactory._driver.flat_loading import load_flat
from optfactory._driver.methods import driven
from optfactory._driver.rates import set_rate
from optfactory._driver.resume_warnings import check_resumed_run
from optfactory._explain.plan import Plan
from optfactory._model.inventory import named_parameters
from optfactory._plan.decisions import Decisions
from optfactory._problems import ConfigError, Place, Problems, some, warn
from optfactory._runtime import engines
from optfactory._runtime.discovery import callers
from optfactory._runtime.needs import Capability, Obstacle
from optfactory._runtime.runtime import Runtime
from optfactory._source.interpolation import Cursor, Resolver
from optfactory._source.trainer_fields import TrainerFields
from optfactory._spec import values
from optfactory._spec.durations import RunLength
from optfactory._timeline.length_checks import checked_length
from optfactory._timeline.progress import Progress
from optfactory._torch_private import ddp_detach, has_gradient_hooks, members
from optfactory.optim._groups import entries, group_labels

__all__ = [
    "Block",
    "Capability",
    "Config",
    "ConfigError",
    "NewStats",
    "Obstacle",
    "OptimizerView",
    "Place",
    "Plan",
    "Problems",
    "RunLength",
    "Runtime",
    "all_stages_trainable",
    "borrowed_names",
    "build",
    "build_afresh",
    "build_for_parts",
    "callers",
    "clipped_by",
    "ddp_detach",
    "engines",
    "foreign_load_planner",
    "has_gradient_hooks",
    "is_ours",
    "list_optimizers",
    "members",
    "named_parameters",
    "plan",
    "some",
    "warn",
    "with_member",
]

# For each model, the flags that its stages or rows switch, as they were before the build. They go by name: FSDP2
# replaces the parameters after the build, and a reference would keep the unsharded ones in memory.
_own_flags: WeakKeyDictionary[nn.Module, dict[str, bool]] = WeakKeyDictionary()


class Block:
    """A config that has been read, with `trainer_fields` as the values of `${trainer:NAME}`."""

    def __init__(self, cfg: Config, trainer_fields: Mapping[str, Any]) -> None:
        self._trainer, self._problems = TrainerFields(trainer_fields), Problems()
        self._node = block_of(cfg, None, None, self._problems, self._trainer)

    def reads(self, field: str) -> bool:
        return field in self._trainer.read

    def number(self, *path: str) -> float | None:
        """The number that is written at a path such as `"betas", "0"`, if any."""
        try:
            found = Resolver().find(Cursor(self._node), path)
            return float(values.number().read(found.node)) if found else None
        except ConfigError:
            return None

    def _warn_of_default_rate(self, decisions: Decisions) -> None:
        """A user who gives no `lr` expects the trainer's."""
        for group in decisions.groups:
            settings, names = group.settings, (decisions.inventory.params[at].name for at in group.members)
            rate = None if "lr" in settings.given else settings.options.get("lr")
            # An algorithm that finds its own step size, such as Prodigy, has a default of 1 or None.
            if (
                rate
                and rate < 1
                and settings.algorithm.trains
                and {*names} - decisions.timeline.never_trained
            ):
                warn(
                    group.place.say(
                        f"the config has no lr, so {settings.algorithm.name} takes its own default, {rate:g}, "
                        "and not the Trainer's learning rate.",
                        "Write lr: ${trainer:learning_rate}, or a number.",
                    )
                )
                return


def plan(model: nn.Module, block: Block, runtime: Runtime) -> Plan:
    return plan_block(model, block._node, copy.deepcopy(block._problems), runtime)


def build(model: nn.Module, cfg: Config | Block, runtime: Runtime, name: str | None = None) -> Optimizer:
    """What cannot run under `runtime` is a `ConfigError`, and then the model is as it was."""
    if isinstance(cfg, Block):
        problems = copy.deepcopy(cfg._problems)
        return build_block(model, cfg._node, problems, runtime, review=cfg._warn_of_default_rate)
    problems = Problems()
    block = block_of(name, cfg, None, problems) if name else block_of(cfg, None, None, problems)
    return build_block(model, block, problems, runtime)


def build_for_parts(parts: Sequence[nn.Module], whole: nn.Module, cfg: Config, runtime: Runtime) -> Optimizer:
    """For the parts of a pipeline that this rank holds. `whole` may be on the meta device."""
    problems = Problems()
    return build_block(list(parts), block_of(cfg, None, None, problems), problems, runtime, whole)


class _WithMember(nn.Module):
    """The inventory takes it for a wrapper, like torch.compile's, so the model's parameters keep their names."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._orig_mod = model


def with_member(model: nn.Module, name: str, member: nn.Module) -> nn.Module:
    """A model to build for, which has one more submodule than `model`. That itself stays as it is."""
    joined = _WithMember(model)
    joined.add_module(name, member)
    return joined


def build_afresh(model: nn.Module, cfg: Config | Block, runtime: Runtime) -> Optimizer:
    """Build as if for the first time, for a trainer that builds again for each fit.

    Otherwise what the last fit's stage left frozen would pass for the model's own choice, and never train.
    """
    owner = model._orig_mod if isinstance(model, _WithMember) else model
    params, earlier = named_parameters(model), _own_flags.get(owner, {})
    found = {name: param.requires_grad for name, param in params.items()}
    _set_flags(params, earlier)
    try:
        optimizer = build(model, cfg, runtime)
    except BaseException:
        _set_flags(params, found)
        raise
    setup, own = driven(optimizer)[1].setup, found | earlier
    of_other_scopes = earlier.keys() & setup.elsewhere
    _set_flags(params, {name: found[name] for name in of_other_scopes})
    thawed_for_rows = {
        name for rows in setup.timeline.rows.values() for name in rows if not own.get(name, True)
    }
    _own_flags[owner] = {
        name: own[name] for name in setup.timeline.sometimes_frozen | thawed_for_rows | of_other_scopes
    }
    return optimizer


def clipped_by(what: str) -> dict[Capability, Obstacle]:
    """What is lacking where a trainer clips the gradients itself. `what` is its setting, as the start of a sentence."""
    return {
        Capability.NO_OTHER_CLIPPING: Obstacle(
            f"{what} too, so the gradients would be clipped twice.", "Remove one of them."
        ),
        Capability.UNCLIPPED_GRADIENTS: Obstacle(
            f"{what}, which would hide every spike.", "Move that limit to the block's clip_grad_norm."
        ),
        Capability.FINAL_GRADIENTS: Obstacle(
            f"{what}, which would clip nothing, since the gradients are gone by then.", "Remove one of them."
        ),
    }


def _set_flags(params: Mapping[str, nn.Parameter], flags: Mapping[str, bool]) -> None:
    for name in flags.keys() & params.keys():
        params[name].requires_grad = flags[name]


def is_ours(optimizer: object) -> bool:
    """Whether optfactory built this optimizer, or the one that it wraps."""
    try:
        driven(optimizer)
    except TypeError:
        return False
    return True


def foreign_load_planner() -> Any:
    """A planner with which `torch.distributed.checkpoint` reads what another library's optimizer saved."""
    from optfactory._checkpoint.dcp_planner import ForeignLoadPlanner  # Slow to import.

    return ForeignLoadPlanner()


class OptimizerView:
    """What an adapter may ask of an optimizer that was built, also through a trainer's wrapper of it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self._driver = driven(optimizer)

    def setting(self, key: str) -> Any:
        """The config's value for a control or for the size of a step, or whether it has a `schedule` or `rows`."""
        timeline = self._driver.setup.config_timeline
        return {
            "schedule": timeline.is_scheduled,
            "rows": bool(timeline.rows),
            **timeline.sizes._asdict(),
            **self._driver.setup.config_controls,
        }.get(key)

    def applies(self, key: str) -> bool:
        """Whether the optimizer itself applies that key, after what the trainer has taken or handed over."""
        return key in needs_of(self._driver.setup)

    @property
    def reads_unclipped_gradients(self) -> bool:
        """Whether a control measures them, or frozen rows must stay out of their norm."""
        return any(map(self.setting, ("rows", "monitor_every", "skip_spikes")))

    @property
    def switches_parameters(self) -> bool:
        """Whether the stages differ in what they train, so that DDP needs `find_unused_parameters`."""
        return bool(self._driver.setup.timeline.sometimes_frozen)

    @property
    def has_stats(self) -> bool:
        return any(control.counts_steps for control in self._driver.controls.values())

    def is_apart_from(self, other: Optimizer) -> bool:
        """Whether all of the other's parameters are outside this one's scope, as in a GAN."""
        return all(entry.name in self._driver.setup.elsewhere for entry in entries(other))

    def rates(self) -> dict[str, float]:
        groups = self.optimizer.param_groups
        return {
            name: float(g["lr"]) for name, g in zip(group_labels(groups), groups, strict=True) if "name" in g
        }

    def rates_as_used(self) -> dict[str, float]:
        """For the coming step, with the stage's scale. Of a group that is partly in a warm-up, the highest."""
        plan, rates = self._driver.plan, self.rates()
        if plan.scale == 1 and not plan.warming_up:
            return rates
        groups = self.optimizer.param_groups
        names = {
            label: {*g.get("param_names", ())} for label, g in zip(group_labels(groups), groups, strict=True)
        }
        never = self._driver.setup.timeline.never_trained
        return {
            label: rate * (plan.highest_scale(names[label] - never) or 1.0) for label, rate in rates.items()
        }

    def restate(self, runtime: Runtime) -> None:
        """For what a trainer learns only after the build, such as the length of the run."""
        driver, problems = self._driver, Problems()
        was = driver.setup
        length = checked_length(was.config_timeline, was.config_controls, runtime.read_length, problems)
        problems.raise_errors()
        setup = replace(was, runtime=runtime.without_reader(), length=length)
        refuse_what_lacks(setup, runtime.lacks)
        knew_length, steps = was.runtime.read_length is not None, driver.progress.steps
        driver.go_on_with(self.optimizer, setup, driver.progress, driver.last_load)
        if knew_length and length == was.length:
            return
        if knew_length and steps and setup.schedules_in_words != was.schedules_in_words:
            cause = f"The run now has {length.total_steps:,} steps"
            warn(f"{cause}, and goes on from step {steps:,} under that length's schedule.")
        for warning in problems.warnings:
            warn(warning)
        check_resumed_run(driver, self.optimizer)

    def check_conflicts(self, lacks: Mapping[Capability, Obstacle]) -> None:
        refuse_what_lacks(self._driver.setup, lacks)

    def check_step_count(self, trainers_steps: int) -> None:
        """A schedule goes by the optimizer's own count, which a trainer may have lost or kept too long."""
        steps, skipped = self._driver.progress.steps, self._driver.progress.skipped_steps
        # A trainer also counts the steps that GradScaler skips, so it may be a little ahead.
        is_timed = self.applies("schedule") or self._driver.setup.timeline.curves
        if is_timed and (steps > trainers_steps or (trainers_steps and not steps + skipped)):
            warn(
                f"The trainer starts at step {trainers_steps:,}, but the optimizer has taken {steps:,}, and its "
                "schedule goes on from there. Resume from a checkpoint with the optimizer's state, or make a "
                "new trainer."
            )

    def restore_rates(self) -> None:
        """A scheduler sets the learning rates when it is made. This undoes that, for one that is then dropped."""
        self._driver.write_groups(self.optimizer)

    def set_rates(self, rates: Sequence[float]) -> None:
        """One for each group. Loading a scheduler's state does not write its learning rates."""
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            set_rate(group, rate)

    def go_to_step(self, steps: int) -> None:
        """Put the schedules and the stages where they are after so many steps."""
        driver, setup = self._driver, self._driver.setup
        driver.go_on_with(self.optimizer, setup, setup.timeline.after(steps, setup.length), driver.last_load)

    def flat_state_dict(self, stored_under: str) -> dict[str, Any]:
        """For a `Stateful` that `torch.distributed.checkpoint` saves and loads under the key `stored_under`."""
        return as_template(flatten(self.optimizer, self._driver.setup), self.optimizer, stored_under)

    def load_flat_state_dict(self, flat: Mapping[str, Any], takes_progress: bool) -> bool:
        """State goes by name, and the config's settings win. Returns whether it has also set the run's progress."""
        return load_flat(self._driver, self.optimizer, flat, takes_progress)

    def schedule_as_scheduler(self) -> LambdaLR:
        """For a trainer that takes over the schedule."""
        timeline, length = self._driver.setup.config_timeline, self._driver.setup.length

        def factor_of(name: str) -> Callable[[int], float]:
            return lambda steps: timeline.at(Progress(steps), length).lr_factor(name)

        return LambdaLR(self.optimizer, [factor_of(group["name"]) for group in self.optimizer.param_groups])

    def refreezer(self) -> Callable[[], None]:
        """A quick call that freezes again what the plan has frozen, after other code has unfrozen it."""
        driver = self._driver
        params = {} if driver.model is None else named_parameters(driver.model)

        def refreeze() -> None:
            for name in driver.setup.timeline.never_trained | driver.plan.frozen:
                if (param := params.get(name)) is not None and param.requires_grad:
                    param.requires_grad = False

        return refreeze


class NewStats:
    """Gives each of `step_stats`' measurements once. It leaves out `step`, since a logger has its own."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._last = step_stats(optimizer)

    def take(self, optimizer: Optimizer) -> dict[str, float]:
        last, stats = self._last, step_stats(optimizer)
        self._last = stats
        is_new_measurement = stats.get("step") != last.get("step")
        return {
            key: value
            for key, value in stats.items()
            if key != "step" and (is_new_measurement or value != last.get(key))
        }
