"""What parsing and planning know of an optimizer, without importing it or torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from optfactory._problems import ConfigError, Place
from optfactory._source.nodes import Node
from optfactory._spec.values import ANYTHING, ValueType

Options = Mapping[str, Any]
Decay = Literal["decoupled", "scaled", "gradient"]
"""What each step does with `weight_decay`. It multiplies a weight by `1 - weight_decay * lr / initial_lr`
(`decoupled`) or by `1 - weight_decay * lr` (`scaled`), or adds `weight_decay * weight` to the `gradient`."""


class Traits(Protocol):
    """What planning asks about a class under one group's options. `_algorithms.traits` has the answers."""

    @property
    def decay(self) -> Decay | None: ...

    @property
    def takes_several_rates(self) -> bool: ...

    def refusal_of_changes(self, changes: Sequence[Options]) -> str: ...

    def second_moments(self, dtype: str) -> list[str]: ...


@dataclass(frozen=True)
class Argument:
    type: ValueType[Any]
    default: Any = None
    required: bool = False
    is_listed: bool = True
    """False for one that stays out of a group's options unless the config sets it."""
    numbers: int = 0
    """1 for a number, a tuple's length for a tuple of them, and otherwise 0."""
    number: ValueType[Any] = ANYTHING
    """The type of each of those."""

    @property
    def takes_none(self) -> bool:
        try:
            self.type.read(Node(None, Place()))
        except ConfigError:
            return False
        return True


@dataclass(frozen=True, eq=False)
class Algorithm:
    name: str
    cls: Any
    """The class, for building. Parsing and planning never look at it."""
    summary: str
    arguments: Mapping[str, Argument]
    trial: Callable[[Options, Options, int], frozenset[str]]
    """Tries the optimizer with these arguments and a group's extra keys, on a tensor of so many dimensions.
    Returns the keys that its groups carry, or raises `ValueError` with the optimizer's own complaint."""
    traits: Callable[[Options, Options], Traits]
    """For these arguments and a group's extra keys."""
    ignores: frozenset[str] = frozenset()
    """Arguments that it lacks, but that published configs give it."""
    takes_any_argument: bool = False
    trains: bool = True
    needs_closure: bool = False
    is_one_vector: bool = False
    """It moves all its parameters together, as L-BFGS does."""
    takes_matrices: bool = False
    """It reads each weight as matrices, by the model's layouts and its own `layout` and `split`."""
    on_our_kernels: Algorithm | None = None
    """For a name that torch and we both have a class for: ours, which takes more arguments."""
    short_for: tuple[str, Options] | None = None
    """For a name that stands for another, with some arguments."""

    def accepts(self, options: Options, extra: Options, ndim: int = 2) -> bool:
        try:
            self.trial(options, extra, ndim)
        except ValueError:
            return False
        return True

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: a.default for name, a in self.arguments.items() if a.is_listed and not a.required}


Catalog = Callable[[str, Place], Algorithm]
"""Finds an algorithm by a name that stands at a place, or raises `ConfigError`."""
