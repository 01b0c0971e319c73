"""Resolve OmegaConf's `${...}` interpolations within a budget.

OmegaConf follows references with no bound, and half a kilobyte of them can fill a gigabyte. So
references are followed here, where each step is counted, and OmegaConf is asked only to call
resolvers such as `oc.env`, on arguments that are already resolved.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from optfactory._problems import Place, did_you_mean, nearest, quoted
from optfactory._source import limits
from optfactory._source.nodes import Borrowed, Node, Unreadable, from_python
from optfactory._source.reading import read_value
from optfactory._source.trainer_fields import RunFraction, TrainerFields

_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?\.*(\w[\w.-]{0,200})(?![\w.-]{0,200}:)")
_BUDGET = {
    "values": limits.BLOCK_VALUES,
    "characters": limits.BLOCK_CHARACTERS,
    "resolver calls": limits.RESOLVER_CALLS,
    "resolver calls in one value": limits.RESOLVER_CALLS_A_VALUE,
}


class Cursor(NamedTuple):
    """A node with the containers around it, outermost first."""

    node: Node
    parents: tuple[Node, ...] = ()

    def child(self, key: str) -> Cursor | None:
        value = self.node.value
        if isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", key):
            found = value[int(key)] if -len(value) <= int(key) < len(value) else None
        else:
            found = value.get(key) if isinstance(value, dict) else None
        return self.enter(found) if found else None

    def enter(self, node: Node) -> Cursor:
        return Cursor(node, (*self.parents, self.node))


class _BrokenError(Exception):
    """One value cannot be resolved. The arguments are the cause and a hint."""


class _AbsentError(_BrokenError):
    """A key is not there, or is still `???`."""


class _DanglingError(_AbsentError):
    """A key is there, but its own interpolation leads to nothing. `oc.select` does not cover that up."""


class Resolver:
    def __init__(self, trainer: TrainerFields | None = None) -> None:
        self._trainer = trainer or TrainerFields()
        self._spent: Counter[tuple[str, str]] = Counter()
        self._copies: dict[int, Node] = {}
        self._originals: dict[int, Any] = {}

    def resolve(self, cursor: Cursor, path: Place, depth: int = 0) -> Node:
        """A copy with no interpolation left, in which each node's place has its path below `path`."""
        place = Place(path.path, cursor.node.place.file, cursor.node.place.line)
        try:
            cursor = self._follow(cursor, depth, place)
        except _BrokenError as broken:
            return Node(Unreadable(*broken.args), place)
        value = cursor.node.value
        if depth > limits.DEPTH:
            raise place.error(f"values are nested more than {limits.DEPTH} deep, or contain themselves.")
        if isinstance(value, dict):
            self._spend("characters", sum(map(len, value)), place)
            entries = {k: self.resolve(cursor.enter(v), place.child(k), depth + 1) for k, v in value.items()}
            return Node(entries, place)
        if isinstance(value, list):
            items = [self.resolve(cursor.enter(v), place.child(i), depth + 1) for i, v in enumerate(value)]
            return Node(items, place)
        return cursor.node.at(place)

    def find(self, cursor: Cursor, keys: Sequence[str]) -> Cursor | None:
        """The container or value at `keys`, or None. Raises if the way there is broken."""
        try:
            return self._descend(cursor, keys, 0, cursor.node.place)
        except _AbsentError:
            return None
        except _BrokenError as broken:
            raise replace(cursor.node.place, path=".".join(keys)).error(*broken.args) from None

    def is_postponed(self, node: Node) -> bool:
        """Whether a resolved value still waits for a Trainer's fields."""
        return self._trainer.come_later and isinstance(node.value, str) and "${trainer:" in node.value

    def _follow(self, cursor: Cursor, depth: int, place: Place) -> Cursor:
        """What `cursor` stands for: a container, or a scalar with its interpolations filled in."""
        self._spend("values", 1, place)
        value = cursor.node.value
        if isinstance(value, Borrowed):
            return self._follow(self._borrow(value.container), depth, place)
        if not isinstance(value, str):
            return cursor
        self._spend("characters", len(value), place)
        if value == "???":
            raise _AbsentError("the value is still '???'.", "Fill it in, in the file or by an override.")
        if "${" not in value:
            return cursor
        if depth > limits.DEPTH:
            raise _BrokenError(
                f"{quoted(value)} refers to itself, or leads on more than {limits.DEPTH} times."
            )
        try:
            pieces = self._pieces(value, cursor, depth, place)
        except _AbsentError as absent:
            raise _DanglingError(*absent.args) from None
        if len(pieces) == 1 and isinstance(pieces[0], Cursor):
            return pieces[0]
        return Cursor(cursor.node.holding(self._join(pieces, place)), cursor.parents)

    def _pieces(self, text: str, cursor: Cursor, depth: int, place: Place) -> list[str | Cursor]:
        return [
            self._evaluate(piece, cursor, depth + 1, place) if is_interpolation else piece
            for piece, is_interpolation in _split(text)
            if piece or is_interpolation
        ]

    def _join(self, pieces: list[str | Cursor], place: Place) -> str:
        text = []
        for piece in pieces:
            if isinstance(piece, Cursor):
                if isinstance(piece.node.value, Unreadable | dict | list):
                    raise _BrokenError(f"{piece.node.describe()} cannot be interpolated into text.")
                typed = None if isinstance(piece.node, RunFraction) else piece.node.text
                piece = typed or str(piece.node.value)
            self._spend("characters", len(piece), place)
            text.append(piece)
        return "".join(text)

    def _evaluate(self, body: str, cursor: Cursor, depth: int, place: Place) -> Cursor:
        """The value of `${body}`."""
        self._spend("characters", len(body), place)
        if depth > limits.DEPTH:
            raise _BrokenError(
                f"interpolations are nested more than {limits.DEPTH} deep, or run in a circle."
            )
        if not (call := re.match(r"\s*([\w.-]+)\s*:", body)):
            return self._look_up(
                self._join(self._pieces(body, cursor, depth, place), place), cursor, depth, place
            )
        name, arguments = call[1], body[call.end() :]
        if name == "trainer" and not _is_registered(name):
            field = self._join(self._pieces(arguments, cursor, depth, place), place).strip(" '\"")
            node = self._trainer.get(field, place)
            if isinstance(node.value, Unreadable):
                raise _BrokenError(node.value.cause, node.value.hint)
            return Cursor(node)
        if name == "oc.select":
            key, has_default, default = arguments.partition(",")
            try:
                return self._evaluate(key.strip(" '\""), cursor, depth + 1, place)
            except _DanglingError:
                raise
            except _AbsentError:
                name, arguments = "oc.select", f"absent,{default}" if has_default else "absent"
        elif name == "oc.decode":
            decoded = self._call("oc.select", f"absent,{arguments}", cursor, depth, place)
            if self.is_postponed(decoded):
                return Cursor(decoded.holding("${oc.decode:" + decoded.read() + "}"))
            return Cursor(read_value(decoded.value, place) if isinstance(decoded.value, str) else decoded)
        elif name.startswith("oc.") and name != "oc.env":
            raise _BrokenError(f"the resolver {name} is not supported in the optimizer block.")
        return Cursor(self._call(name, arguments, cursor, depth, place))

    def _look_up(self, key: str, cursor: Cursor, depth: int, place: Place) -> Cursor:
        key = key.strip()
        dots = len(key) - len(key.lstrip("."))
        keys = re.findall(r"[^.\[\]]+", key)
        if dots > len(cursor.parents) or not cursor.parents or not keys:
            raise _AbsentError(f"{quoted('${' + key + '}')} refers to nothing.")
        level = len(cursor.parents) - dots if dots else 0
        start = Cursor(cursor.parents[level], cursor.parents[:level])
        # A launcher hands `parameters` to the training script as the whole config.
        if not dots and not start.child(keys[0]) and (parameters := start.child("parameters")):
            start = parameters if parameters.child(keys[0]) else start
        return self._descend(start, keys, depth, place)

    def _descend(self, cursor: Cursor, keys: Sequence[str], depth: int, place: Place) -> Cursor:
        cursor = self._follow(cursor, depth, place)
        for key in keys:
            if not (child := cursor.child(key)):
                known = cursor.node.value if isinstance(cursor.node.value, dict) else {}
                self._spend("values", len(known), place)
                cause = f"{quoted('${' + '.'.join(keys) + '}')} refers to nothing: there is no {quoted(key)}."
                raise _AbsentError(cause, did_you_mean(nearest(key, known)))
            cursor = self._follow(child, depth, place)
        return cursor

    def _call(self, name: str, arguments: str, cursor: Cursor, depth: int, place: Place) -> Node:
        from omegaconf import OmegaConf

        self._spend("resolver calls", 1, place)
        self._spend("resolver calls in one value", 1, place, account=place.path)
        scratch: dict[str, Any] = {}
        text = ""
        pieces = self._pieces(arguments, cursor, depth, place)
        if any(isinstance(piece, Cursor) and self.is_postponed(piece.node) for piece in pieces):
            return Node("${" + f"{name}:{self._join(pieces, place)}" + "}", place)
        for piece in pieces:
            if isinstance(piece, Cursor):
                key = f"argument{len(scratch)}"
                scratch[key] = self.resolve(piece, place, depth + 1).plain()
                text += "${." + key + "}"
            else:
                text += piece.replace("${", r"\${")
        if len(text) + len(str(scratch)) > limits.RESOLVER_CHARACTERS:
            raise _BrokenError(
                f"the arguments of {name} are over {limits.RESOLVER_CHARACTERS} characters long."
            )
        if sum(map(text.count, "[{")) > limits.RESOLVER_BRACKETS:
            raise _BrokenError(f"the arguments of {name} hold more than {limits.RESOLVER_BRACKETS} brackets.")
        if "${" in str(scratch):
            raise _BrokenError(f"an argument of {name} holds an escaped interpolation.")
        try:
            config = OmegaConf.create({**scratch, "result": "${" + f"{name}:{text}" + "}"})
            # Under the caller's own DictConfig, a resolver finds its root and its cache.
            config._set_parent(self._originals.get(id(cursor.parents[0])) if cursor.parents else None)
            return from_python(OmegaConf.to_container(config, resolve=True)["result"])  # type: ignore[index,call-overload]
        except Exception as error:  # A resolver is the program's own code, and may raise anything.
            raise _BrokenError(f"the resolver {name} failed: {str(error).partition(chr(10))[0]}") from None

    def _borrow(self, container: Any) -> Cursor:
        """A copy of `container`, inside copies of the containers around it."""
        from omegaconf import OmegaConf

        chain: list[Node] = []
        while container is not None:
            if id(container) not in self._copies:
                self._copies[id(container)] = from_python(OmegaConf.to_container(container, resolve=False))
            chain.insert(0, self._copies[id(container)])
            self._originals[id(chain[0])] = container
            container = container._get_parent()
        return Cursor(chain[-1], tuple(chain[:-1]))

    def _spend(self, what: str, amount: int, place: Place, account: str = "") -> None:
        self._spent[what, account] += amount
        if self._spent[what, account] > _BUDGET[what]:
            raise place.error(f"the optimizer block expands to more than {_BUDGET[what]:,} {what}.")


def references(*roots: Node) -> set[tuple[str, ...]]:
    """The paths that the interpolations in these trees name, as far as their text tells."""
    pending, texts = list(roots), set()
    while pending:
        value = pending.pop().value
        if isinstance(value, dict | list):
            pending.extend(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str):
            texts.add(value)
    return {tuple(path.split(".")) for text in texts for path in _REFERENCE.findall(text)}


def _is_registered(name: str) -> bool:
    """Whether the program has given OmegaConf a resolver of that name, which then wins over ours."""
    return "omegaconf" in sys.modules and bool(sys.modules["omegaconf"].OmegaConf.has_resolver(name))


def _split(text: str) -> Iterator[tuple[str, bool]]:
    """Literal text and the bodies of outermost interpolations, each with whether it is the latter."""
    position = 0
    while opening := _OPENING.search(text, position):
        backslashes = len(opening[1])
        yield text[position : opening.start()] + "\\" * (backslashes // 2), False
        position = opening.end()
        if backslashes % 2:
            yield "${", False
            continue
        level = 1
        for brace in re.compile(r"[{}]").finditer(text, position):
            level += 1 if brace[0] == "{" else -1
            if level == 0:
                break
        else:
            raise _BrokenError(f"{quoted(text)} opens an interpolation and does not close it.")
        yield text[position : brace.start()], True
        position = brace.end()
    yield text[position:], False
