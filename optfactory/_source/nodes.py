"""A config as a tree in which every value remembers where it came from and how it was typed."""

from __future__ import annotations

import enum
import itertools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from optfactory._problems import Place, quoted, read_all
from optfactory._source import limits


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A value that is an error only if it is read: the rest of a training config is not our business."""

    cause: str
    hint: str = ""


@dataclass(frozen=True, slots=True)
class Borrowed:
    """An OmegaConf container, whose interpolations refer to the config it is part of."""

    container: Any


@dataclass(frozen=True, slots=True)
class Node:
    value: bool | int | float | str | list[Node] | dict[str, Node] | Unreadable | Borrowed | None
    place: Place
    text: str | None = None
    """A YAML scalar as typed, which tells the name `1.10` from the number 1.1."""

    @property
    def is_unset(self) -> bool:
        """Whether it is a None or a `null`. A key that was left blank is more likely a slip."""
        return self.value is None and self.text != ""

    def holding(self, value: Any) -> Node:
        return Node(value, self.place)

    def at(self, place: Place) -> Node:
        return replace(self, place=place)

    def read(self) -> Any:
        if isinstance(self.value, Unreadable):
            raise self.place.error(self.value.cause, self.value.hint)
        return self.value

    def describe(self) -> str:
        """The value in a few words, for a message."""
        if isinstance(self.value, dict):
            return "a mapping"
        if isinstance(self.value, list):
            return f"a list of {len(self.value)}"
        return "nothing" if self.value is None else quoted(self.text or str(self.value))

    def plain(self, scalar: Callable[[str, Node], Any] = lambda key, node: node.value, key: str = "") -> Any:
        """Plain Python values. `scalar` gives each scalar's, from the nearest key above it and its node."""
        value = self.read()
        if isinstance(value, dict):
            return dict(zip(value, read_all(lambda key: value[key].plain(scalar, key), value), strict=True))
        if isinstance(value, list):
            return read_all(lambda item: item.plain(scalar, key), value)
        return scalar(key, self)


def from_python(config: Any) -> Node:
    """Copy dicts, lists and scalars into a tree. The original is never changed."""
    counter = itertools.count(1)

    def convert(value: Any, depth: int) -> Node:
        if depth > limits.DEPTH:
            raise Place().error(f"the config is nested more than {limits.DEPTH} deep, or contains itself.")
        if next(counter) > limits.CONFIG_VALUES:
            raise Place().error(f"the config holds more than {limits.CONFIG_VALUES:,} values.")
        omegaconf = sys.modules.get("omegaconf")
        if omegaconf and isinstance(value, omegaconf.Container):
            return Node(Borrowed(value), Place())
        if isinstance(value, Mapping):
            return Node({str(key): convert(item, depth + 1) for key, item in value.items()}, Place())
        if isinstance(value, list | tuple | range):
            return Node([convert(item, depth + 1) for item in value], Place())
        return Node(_scalar(value), Place())

    return convert(config, 0)


def _scalar(value: Any) -> bool | int | float | str | Unreadable | None:
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value.value, str) else value.name
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        value = str(value).removeprefix("torch.")
    elif getattr(value, "ndim", None) == 0 and not getattr(value, "is_meta", False):
        value = value.item()  # A NumPy scalar or a tensor.
    if isinstance(value, int) and abs(value) >= 10**limits.INTEGER_DIGITS:
        return Unreadable(f"the number has more than {limits.INTEGER_DIGITS} digits.")
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if value is None:
        return None
    return Unreadable(
        f"a config cannot hold a {type(value).__name__}.", "Use numbers, text, booleans, lists and mappings."
    )
