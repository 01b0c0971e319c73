"""A run: what the plan says of it, and how far it has come through its stages."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from optfactory._algorithms.factory import OptimizerFactory
from optfactory._checkpoint.format import HAS_STATE, Position
from optfactory._model.inventory import named_parameters
from optfactory._problems import some, warn
from optfactory._torch_private import refresh_fsdp2
from optfactory.optim._groups import entries, is_named, set_trainable
from optfactory.optim._options import Group


class Stage(NamedTuple):
    steps: int | None
    warmup_steps: int
    trainable: frozenset[str]


@dataclass(eq=False)
class Run:
    """It knows parameters by name and keeps no group, since trainers rebuild the groups and swap tensors."""

    factories: Mapping[str, OptimizerFactory]
    planned_options: Mapping[str, Group]
    stages: Mapping[str, Stage]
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
    """No step has been taken and nothing has been loaded."""
    warned_of: set[str] = field(default_factory=set)
    model: nn.Module | None = None

    def __post_init__(self) -> None:
        sets = [stage.trainable for stage in self.stages.values()]
        self.ever_trainable = frozenset[str]().union(*sets)
        self.sometimes_frozen = self.ever_trainable - self.ever_trainable.intersection(*sets)
        self.steps_on_these_flags = 0

    @property
    def stage_names(self) -> Collection[str]:
        return self.stages.keys()

    @property
    def stage(self) -> Stage | None:
        return self.stages[self.position.stage] if self.position else None

    def is_trained(self, name: str, param: Tensor) -> bool:
        return param.requires_grad or name in self.ever_trainable

    def resting(self) -> frozenset[str]:
        """What other stages train, and the current one does not."""
        return self.sometimes_frozen - self.stage.trainable if self.stage else frozenset()

    def resting_from_here(self) -> frozenset[str]:
        """The same for the current stage or any later one."""
        later = (
            list(self.stages.values())[list(self.stages).index(self.position.stage) :]
            if self.position
            else []
        )
        return self.ever_trainable - self.ever_trainable.intersection(*(stage.trainable for stage in later))

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned_of:
            self.warned_of.add(topic)
            warn(message)

    # Moving through the stages.

    def enter(self, optimizer: Optimizer, name: str) -> None:
        if not self.position or name != self.position.stage:
            self.position = Position(name, 0, self.position.stage if self.position else "")
        self.apply_stage(optimizer)

    def move_to(self, optimizer: Optimizer, position: Position) -> None:
        """Take up a position, or the next stage's start if the position is at its stage's end."""
        self.position, steps = position, self.stages[position.stage].steps
        if (
            steps is not None
            and position.stage_step >= steps
            and position.stage != next(reversed([*self.stages]))
        ):
            names = list(self.stages)
            self.enter(optimizer, names[names.index(position.stage) + 1])
        else:
            self._record_position(optimizer)

    def resume(self, optimizer: Optimizer, took_other_rates: bool) -> None:
        self.is_new = False
        if took_other_rates:
            self.note_rates(optimizer)
        if self.stages and (position := Position.of(optimizer.param_groups[0])):
            self.move_to(optimizer, position)
        self.apply_stage(optimizer)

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
            self._record_position(optimizer)
            for group in optimizer.param_groups:
                # DCP's flat format hands back only the keys that it finds in the live groups.
                group.setdefault(HAS_STATE, "")
            if self._set_flags(optimizer) and self.model is not None:
                refresh_fsdp2(self.model)
            self.steps_on_these_flags = 0

    def _record_position(self, optimizer: Optimizer) -> None:
        position = self.position._asdict() if self.position else {}
        for group in optimizer.param_groups:
            group.update(position)

    def _set_flags(self, optimizer: Optimizer) -> bool:
        """Returns whether any flag changed."""
        frozen = frozenset() if self.force_trainable else self.resting()
        varying = [entry for entry in entries(optimizer) if entry.name in self.sometimes_frozen]
        changed = any(param.requires_grad == (name in frozen) for name, param, _ in varying)
        for name, param, _ in varying:
            set_trainable(param, name not in frozen)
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
