"""Which algorithm steps each group of a built optimizer, and what that group held when it was built."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from optfactory._algorithms.arguments import read_arguments
from optfactory._algorithms.traits import Traits, traits_of
from optfactory._spec.keys import RESERVED_GROUP_KEYS
from optfactory.optim._groups import algorithm_of
from optfactory.optim._options import Group

# Groups that differ only in these keep the same state, and there may be hundreds of them.
_RATES = ("lr", "initial_lr", "weight_decay")


@dataclass(frozen=True)
class Algorithms:
    """It keeps no group, since trainers rebuild them."""

    constructors: Mapping[str, tuple[type[Optimizer], Mapping[str, Any]]]
    """By the algorithm's name: its class, and the arguments that it was made with."""
    planned_options: Mapping[str, Group]
    """By the group's name."""
    _planned_traits: dict[tuple[str, str], Traits] = field(default_factory=dict)

    def name(self, group: Group) -> str:
        return algorithm_of(group, self.constructors)

    def planned(self, group: Group) -> Group:
        """Empty for a group that the user added."""
        return self.planned_options.get(group.get("name", ""), {})

    def traits(self, group: Group, with_decay: bool = False) -> Traits:
        """Under the group's present options. The counters that a class may keep beside them are left out."""
        cls, arguments = self.constructors[self.name(group)]
        planned, names = self.planned(group), read_arguments(cls)[0]
        keys = group.keys() & names if planned else group.keys() - RESERVED_GROUP_KEYS
        options = planned | {key: value for key, value in group.items() if key in keys}
        options = {key: value for key, value in options.items() if key not in _RATES}
        # Only whether there is any decay counts, since it may change in every step.
        if with_decay and "weight_decay" in group:
            options["weight_decay"] = 1e-4 if group["weight_decay"] else 0.0
        return traits_of(cls, arguments, options)

    def without(self, has_trait: Callable[[Traits], bool]) -> list[str]:
        """The algorithms that lack a trait. A group's own keys may choose one, as `use_muon` does."""
        groups = self.planned_options if len(self.constructors) == 1 else [""]
        return [
            name
            for name in self.constructors
            if not all(has_trait(self.traits({"optimizer": name, "name": group})) for group in groups)
        ]

    def planned_traits(self, group: Group) -> Traits:
        """Under the options that it was built with. This is quick enough for every step."""
        key = self.name(group), group.get("name", "")
        if key not in self._planned_traits:
            self._planned_traits[key] = self.traits(group | self.planned(group))
        return self._planned_traits[key]
