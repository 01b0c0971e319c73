"""A run: what the plan says of it, and how far it has come through its stages."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile

from torch import Tensor, nn
from torch.optim import Optimizer

from optfactory._algorithms.factory import OptimizerFactory
from optfactory._checkpoint.format import CHECKPOINT, HAS_STATE, Progress, position_of
from optfactory._model.inventory import named_parameters
from optfactory._plan.timeline import Position, Timeline
from optfactory._problems import quoted, some, warn
from optfactory._step.pipeline import count_copies
from optfactory._step.statistics import mark_resting
from optfactory._torch_private import refresh_fsdp2
from optfactory.optim._groups import entries, is_named, set_rate, set_trainable
from optfactory.optim._options import Group


@dataclass(eq=False)
class Run:
    """It knows parameters by name and keeps no group, since trainers rebuild the groups and swap tensors."""

    factories: Mapping[str, OptimizerFactory]
    planned_options: Mapping[str, Group]
    timeline: Timeline
    never_trained: frozenset[str]
    changes_flags: bool
    """Whether the build froze or unfroze anything."""
    blocks: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The path of each block of the model, with its parameters."""
    position: Position | None = None
    force_trainable: int = 0
    """While above 0, everything that any stage trains requires a gradient."""
    rates: dict[str, float] = field(default_factory=dict)
    """Each group's rate before any scheduler: the config's, or a checkpoint's where that has won."""
    is_new: bool = True
    """No step has been taken, here or before a checkpoint that was loaded."""
    warned_of: set[str] = field(default_factory=set)
    steps: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    stats: dict[str, float] = field(default_factory=dict)
    """The monitor's latest measurements."""
    awaits_length: bool = False
    """The timeline is provisional, since the trainer that knows the length of the run does not exist yet."""
    elsewhere: frozenset[str] = frozenset()
    """Parameters that are not this optimizer's business: outside its scope, or in another part of the pipeline."""
    whole_groups: Sequence[str] = ()
    """For a pipeline part, the names of the whole model's groups."""
    whole_names: Mapping[str, str] = field(default_factory=dict)
    """And one name for each of its parameters that train, by any of their names."""
    holds_statistics: bool = False
    model: nn.Module | None = None

    def __post_init__(self) -> None:
        self.steps_on_these_flags = 0
        self.scheduled_rates: dict[str | None, float] = {}
        """By the group's name: the rate that was last written into it."""
        self._unchecked_progress: Mapping[str, Progress] = {}
        self._copies: Mapping[str, int] | None = None
        self._follow(self.timeline)

    def _follow(self, timeline: Timeline) -> None:
        self.timeline, self.stages = timeline, timeline.stages
        self.is_scheduled, self._counts_steps = timeline.is_scheduled, timeline.counts_steps
        self._descriptions = {name: timeline.describe(name) for name in self.planned_options}
        self.ever_trainable = frozenset[str]().union(*(stage.trainable for stage in self.stages.values()))
        self.sometimes_frozen = self._frozen_in(list(self.stages))

    def take_timeline(self, optimizer: Optimizer, timeline: Timeline) -> None:
        """Go on under the same block's timeline for another length of the run."""
        was, progress = self._descriptions, self._unchecked_progress
        self._follow(timeline)
        if not self.awaits_length and self.steps and was != self._descriptions:
            total = timeline.recipe.total_steps
            warn(
                f"The run now has {total:,} steps, and goes on from step {self.steps:,} under that length's schedule."
            )
        self.awaits_length, self._unchecked_progress = False, {}
        self.check_schedule(progress, is_exact=True)
        self.position = self.position and timeline.settled(self.position)
        self.apply_stage(optimizer)
        self._check_turns(optimizer)

    @property
    def stage_names(self) -> Collection[str]:
        return self.stages.keys()

    def is_trained(self, name: str, param: Tensor) -> bool:
        return param.requires_grad or name in self.ever_trainable

    def resting(self) -> frozenset[str]:
        """What trains at other times, and not now."""
        return self.ever_trainable - self.timeline.trainable(self.position) if self.position else frozenset()

    def resting_from_here(self) -> frozenset[str]:
        """The same for now or any later time."""
        names = list(self.stages)
        return self.resting() | self._frozen_in(
            names[names.index(self.position.stage) + 1 :] if self.position else []
        )

    def _frozen_in(self, names: Sequence[str]) -> frozenset[str]:
        previous = dict(zip(self.stages, ("", *self.stages), strict=False))
        sets = (self.timeline.trainable(Position(name, 0, previous[name])) for name in names)
        return self.ever_trainable - self.ever_trainable.intersection(*sets)

    def copies(self, optimizer: Optimizer) -> Mapping[str, int]:
        """For a pipeline part, how often each parameter is held. The first call is a collective."""
        if self._copies is None:
            self._copies = count_copies(optimizer, self.whole_names)
        return self._copies

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned_of:
            self.warned_of.add(topic)
            warn(message)

    # Moving through the stages.

    def enter(self, optimizer: Optimizer, name: str) -> None:
        assert self.position
        if name != self.position.stage:
            self.position = Position(name, 0, self.position.stage)
            self.apply_stage(optimizer)
        elif self._set_flags(optimizer) and self.model is not None:
            refresh_fsdp2(self.model)

    def count_step(self, optimizer: Optimizer) -> None:
        self.is_new = False
        self.steps += 1
        self.steps_on_these_flags += 1
        if position := self.position:
            stage, step = self.stages[position.stage], position.stage_step + 1
            self.position = self.timeline.settled(Position(position.stage, step, position.previous_stage))
            is_turn = (
                stage.unfreeze_every
                and step % stage.unfreeze_every == 0
                and step < stage.unfreeze_every * len(stage.turns)
            )
            if is_turn or self.position.stage != position.stage:
                self.apply_stage(optimizer)
                return
        self._write_groups(optimizer)

    def count_skip(self, optimizer: Optimizer) -> None:
        self.skipped_steps += 1
        self.skipped_in_a_row += 1
        self._write_groups(optimizer)

    def resume(self, optimizer: Optimizer, progress: Mapping[str, Progress], took_other_rates: bool) -> None:
        self.stats = {}
        if took_other_rates:
            self.note_rates(optimizer)
        if self.stages and (position := position_of(optimizer.param_groups[0])):
            self.position = self.timeline.settled(position)
        for saved in progress.values():
            self.steps, self.skipped_steps, self.skipped_in_a_row, _ = saved
        # Accelerate loads a new optimizer's own state dict. Only what all ranks hold alike can tell that apart.
        has_come_on = self.steps or (
            self.position and (self.position.stage_step or self.position.previous_stage)
        )
        has_moved_rate = any(g.get("lr") != g.get("initial_lr", g.get("lr")) for g in optimizer.param_groups)
        self.is_new = self.is_new and not has_come_on and not (has_moved_rate and not self.is_scheduled)
        for group in optimizer.param_groups:
            if (own := progress.get(group.get("name", ""))) and own.run_schedule and not self.is_scheduled:
                set_rate(group, float(group.get("initial_lr", group["lr"])))
        self.apply_stage(optimizer)
        self._check_turns(optimizer)

    def _check_turns(self, optimizer: Optimizer) -> None:
        """A share of a longer run puts off the turns of blocks that have had theirs."""
        if not self.position or self.awaits_length or not self.stages[self.position.stage].unfreeze_every:
            return
        earlier = takewhile(self.position.stage.__ne__, self.stages)
        waiting = self.resting().difference(*(self.stages[name].trainable for name in earlier))
        waiting &= self.stages[self.position.stage].trainable
        if again := [
            name for name, param, _ in entries(optimizer) if name in waiting and optimizer.state.get(param)
        ]:
            warn(
                f"{some(again)} have trained, and are frozen again until their turn under this config's "
                "unfreeze_every. To keep their turns in a run of another length, give it in steps."
            )

    def check_schedule(self, progress: Mapping[str, Progress], is_exact: bool) -> None:
        if self.awaits_length:
            self._unchecked_progress = progress if is_exact else {}
            return
        steps, total = (
            max((saved.run_step for saved in progress.values()), default=0),
            self.timeline.recipe.total_steps,
        )
        changes = {
            (saved.run_schedule or "none", self._descriptions[name] or "none")
            for name, saved in progress.items()
            if name in self._descriptions and saved.run_schedule != self._descriptions[name]
        }
        if is_exact and changes:
            was, now = min(changes)
            cause = f"its schedule was {quoted(was)}, and the config's is {quoted(now)}."
            warn(CHECKPOINT.say(cause, f"The run goes on from step {steps:,} under the config's."))
        elif not is_exact and self.is_scheduled and total and steps >= total:
            cause = f"it has taken {steps:,} steps, so the config's schedule of {total:,} is already over."
            warn(CHECKPOINT.say(cause, "Count those steps in total_steps."))

    def note_rates(self, optimizer: Optimizer) -> None:
        rates = {
            group.get("name"): group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups
        }
        self.rates = {name: float(rate) for name, rate in rates.items() if name and rate is not None}

    @contextmanager
    def all_trainable(self, optimizer: Optimizer) -> Iterator[None]:
        self.force_trainable += 1
        try:
            self.apply_stage(optimizer)
            yield
        finally:
            self.force_trainable -= 1
            self.apply_stage(optimizer)

    def apply_stage(self, optimizer: Optimizer) -> None:
        """Bring the groups and the model's flags in line with the position."""
        if self.position:
            self.refresh_names(optimizer)
            if self._set_flags(optimizer) and self.model is not None:
                refresh_fsdp2(self.model)
            self.steps_on_these_flags = 0
        for group in optimizer.param_groups if self.position or self._counts_steps else ():
            # DCP's flat format hands back only the keys that it finds in the live groups.
            group.setdefault(HAS_STATE, "")
        self._write_groups(optimizer)

    def scheduled_rate(self, group: Group) -> float:
        base = float(group.setdefault("initial_lr", float(group["lr"])))
        return base * self.timeline.factor(group.get("name", ""), self.steps, self.position)

    def _write_groups(self, optimizer: Optimizer) -> None:
        """The groups hold all that a resume needs, and the rates of the coming step."""
        position = self.position._asdict() if self.position else {}
        for group in optimizer.param_groups if position or self._counts_steps else ():
            group.update(position)
            if self._counts_steps:
                schedule = self._descriptions.get(group.get("name", ""), "")
                group.update(
                    Progress(self.steps, self.skipped_steps, self.skipped_in_a_row, schedule)._asdict()
                )
            if self.is_scheduled:
                set_rate(group, rate := self.scheduled_rate(group))
                self.scheduled_rates |= {group["name"]: rate} if "name" in group else {}

    def _set_flags(self, optimizer: Optimizer) -> bool:
        """Returns whether any flag changed."""
        frozen = frozenset() if self.force_trainable else self.resting()
        # After set_stage, other parameters may be new to a stage, and wait their turn.
        self.sometimes_frozen |= frozen
        varying = [entry for entry in entries(optimizer) if entry.name in self.sometimes_frozen]
        changed = any(param.requires_grad == (name in frozen) for name, param, _ in varying)
        for name, param, _ in varying:
            set_trainable(param, name not in frozen)
        if self.holds_statistics and self.model is not None:
            resting = self.resting() - frozen
            mark_resting(self.model, {param for name, param, _ in varying if name in resting})
        return changed

    # Names.

    def refresh_names(self, optimizer: Optimizer) -> Collection[str]:
        """Take a group's names from the model again if they no longer fit. Returns the model's names.

        Composer's surgery takes a module's parameters out of their group and appends those of its
        replacement. It leaves the names as they were, so they would label the wrong parameters.
        """
        live = {} if self.model is None else named_parameters(self.model)
        # FSDP's flat parameters stand for many names each.
        first_names = {
            param: name for name, param in reversed(live.items()) if not name.endswith("_flat_param")
        }
        renamed = False
        for group in optimizer.param_groups:
            pairs = zip(group.get("param_names", ()), group["params"], strict=False)
            fits = is_named(group) and all(live.get(name, param) is param for name, param in pairs)
            if not fits and all(param in first_names for param in group["params"]):
                group["param_names"] = [first_names[param] for param in group["params"]]
                renamed = True
        if renamed:
            self._set_flags(optimizer)
            if thawed := [n for n, p, _ in entries(optimizer) if n in self.never_trained and p.requires_grad]:
                self.never_trained -= set(thawed)
                warn(
                    f"These frozen parameters have been replaced by trainable ones, which will train: {some(thawed)}. "
                    "Replace modules before the optimizer is built."
                )
        return live
