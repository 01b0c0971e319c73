"""What `${trainer:NAME}` stands for: a field of transformers' `TrainingArguments`, where there are any."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from optfactory._problems import Place, did_you_mean, nearest, quoted
from optfactory._source.nodes import Node, Unreadable, from_python

# Below 1, the Trainer reads these as a fraction of the run.
_WARMUP_FIELDS = ("warmup_steps", "warmup_ratio")
# At 0 or below, the Trainer reads these as not set.
_LIMIT_FIELDS = ("max_grad_norm", "max_steps")


class RunFraction(Node):
    """A number such as 0.1 whose text is `0.1dur`, so that it is also a duration."""


@dataclass(frozen=True)
class TrainerFields:
    """The default is for a config that is read with no Trainer, where each `${trainer:NAME}` is an error."""

    values: Mapping[str, Any] | None = None
    come_later: bool = False
    """Leave each `${trainer:NAME}` as it is written, for a config that a Trainer will read again."""
    read: set[str] = field(default_factory=set)
    """The names that have been asked for."""

    def get(self, name: str, place: Place) -> Node:
        """The value for the key at `place`, or an `Unreadable` that says why there is none."""
        written = "${trainer:" + name + "}"
        if self.come_later:
            return Node(written, place)
        if self.values is None:
            override = f"{place.path}={'3e-4' if name == 'learning_rate' else 'VALUE'}"
            cause = (
                f"{quoted(written)} is a field of transformers' TrainingArguments, and there are none here."
            )
            hint = (
                "Train with optfactory.integrations.transformers.configure_optimizer, or give the value itself: "
                f"in the config, or to the optfactory command or load_config as the override {override}."
            )
            return Node(Unreadable(cause, hint), place)
        if name not in self.values:
            cause = (
                f"{quoted(written)} refers to nothing: the TrainingArguments have no field {quoted(name)}."
            )
            hint = (
                did_you_mean(nearest(name, self.values)) or "Name one of their fields, such as learning_rate."
            )
            return Node(Unreadable(cause, hint), place)
        self.read.add(name)
        value = self.values[name]
        if name in _WARMUP_FIELDS and isinstance(value, float) and 0 < value < 1:
            return RunFraction(value, place, f"{value}dur")
        if name in _LIMIT_FIELDS and value is not None and value <= 0:
            value = None
        return from_python(value)
