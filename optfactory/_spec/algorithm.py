"""What parsing and planning know of an optimizer, without importing it or torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from optfactory._problems import ConfigError, Place
from optfactory._source.nodes import Node
from optfactory._spec.values import ValueType

Options = Mapping[str, Any]
Decay = Literal["decoupled", "scaled", "gradient"]
"""What `weight_decay` means: the share of a weight lost in a step at the initial rate (`decoupled`),
that share divided by `lr` (`scaled`), or the factor of the weight added to its gradient."""


@dataclass(frozen=True)
class Argument:
    type: ValueType[Any]
    default: Any = None
    required: bool = False
    is_listed: bool = True
    """False for one that stays out of a group's options unless the config sets it."""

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
    decay: Callable[[Options], Decay | None]
    """What decay means under these options; None where that is unknown."""
    ignores: frozenset[str] = frozenset()
    """Arguments that it lacks, but that published configs give it."""
    needs_one_rate: Callable[[Options, Options], bool] = lambda options, extra: False
    """Whether it refuses to step groups whose rates differ."""
    second_moments: Callable[[Options, Options, str], list[str]] = lambda options, extra, dtype: []
    """The keys under which it keeps squared gradients in a dtype, beside weights of that dtype."""
    takes_any_argument: bool = False
    trains: bool = True
    needs_closure: bool = False
    is_one_vector: bool = False
    """It moves all its parameters together, as L-BFGS does."""
    takes_matrices: bool = False
    """It reads each weight as matrices, by the model's layouts and its own `layout` and `split`."""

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
