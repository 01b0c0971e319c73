"""Compile name patterns, and bound what a match can cost before it is tried."""

from __future__ import annotations

import math
import re
import sys
import warnings
from dataclasses import dataclass
from typing import Any

from optfactory._problems import ConfigError, Place, quoted
from optfactory._source import limits

if sys.version_info >= (3, 11):
    from re import _parser as sre_parse  # type: ignore[attr-defined]
else:
    import sre_parse

# What YAML's double quotes make of a regex's backslashes.
_ESCAPES = dict(zip("\b\a\f\v\0\x1b\t\n\r", "bafv0etnr", strict=True))


_LEADING_ANYTHING = re.compile(r"^\.\*(?=[\w\\[]|\((?!\?)|\.)")
# Compiling visits every character of every range such as [a-z].
_WIDE_RANGES = 16


@dataclass(frozen=True)
class Pattern:
    """A pattern of names. A glob is searched for in the name between two dots: `.layers.0.weight.`."""

    text: str
    place: Place
    source: str
    """The regex to search for."""
    tree: Any
    """The parsed regex, or None for one that is slow even to compile."""
    is_glob: bool = False

    def steps(self, length: int) -> float:
        """An upper bound on the backtracking that a search of a name of this length can take."""
        return (
            math.inf
            if self.tree is None
            else (length + 1) * _ways(self.tree, length) * (len(self.source) + 1)
        )


def compile_regex(text: str, place: Place) -> Pattern:
    text = text.rstrip("\n") or text  # YAML's block style ends in a line break.
    is_verbose = re.match(r"\(\?[a-z]*x", text)
    for character, letter in _ESCAPES.items():
        if character in text and not (is_verbose and character.isspace()):
            raise place.error(
                f"{quoted(text)} holds a control character, which is how double quotes read \\{letter}.",
                "Put the pattern in single quotes, on one line.",
            )
    # A search needs no leading .*, which would make it try every name's length squared.
    return _compile(text, _LEADING_ANYTHING.sub("", text), place)


def compile_glob(text: str, place: Place) -> Pattern:
    """Whole dotted segments, with `*` inside a segment and `^` for the root."""
    segments = text.removeprefix("^").rstrip(".").split(".")
    if not all(segments):
        raise place.error(f"{quoted(text)} is not a module path.", "Write one like layers.0.attention.")
    body = r"\.".join("[^.]*".join(map(re.escape, re.split(r"\*+", segment))) for segment in segments)
    return _compile(text, ("^" if text.startswith("^") else "") + rf"\.{body}\.", place, is_glob=True)


def _compile(text: str, source: str, place: Place, is_glob: bool = False) -> Pattern:
    if len(text) > limits.PATTERN_CHARACTERS:
        raise place.error(f"the pattern is longer than {limits.PATTERN_CHARACTERS:,} characters.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About what a later Python may make of `[[`.
            tree = sre_parse.parse(source)
            is_wide = _checked_span(tree, text, place) > _WIDE_RANGES * len(source)
            if not is_wide:
                re.compile(source)
            return Pattern(text, place, source, None if is_wide else tree, is_glob)
    except ConfigError:
        raise
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        glob = f"It looks like a glob: as a regex that is {quoted(_glob_as_regex(text))}."
        raise place.error(
            f"{quoted(text)} is not a valid regex: {error}.", glob if text.startswith("*") else ""
        ) from None


def _glob_as_regex(text: str) -> str:
    return text.strip("*").replace(".", r"\.").replace("*", ".*")


def _parts(operation: Any, argument: Any) -> list[Any]:
    """The subpatterns directly inside one item of a parsed pattern."""
    if operation.name == "BRANCH":
        return list(argument[1])
    arguments = argument if isinstance(argument, tuple) else (argument,)
    return [part for part in arguments if isinstance(part, sre_parse.SubPattern)]


def _checked_span(tree: Any, text: str, place: Place) -> int:
    """How many characters its ranges span. Raises for a pattern that would fill memory while matching."""
    span = 0
    pending = [(tree, 1, 0)]
    while pending:
        items, repeats, depth = pending.pop()
        if repeats > limits.PATTERN_REPEATS:
            raise place.error(f"{quoted(text)} repeats a part more than {limits.PATTERN_REPEATS:,} times.")
        if depth > limits.DEPTH:
            raise place.error(f"{quoted(text)} is nested more than {limits.DEPTH} deep.")
        for operation, argument in items:
            times = max(argument[0], 1) if operation.name.endswith("_REPEAT") else 1
            pending.extend((part, repeats * times, depth + 1) for part in _parts(operation, argument))
            if operation.name == "IN":
                span += sum(item[1] - item[0] for kind, item in argument if kind.name == "RANGE")
    return span


def _ways(items: Any, length: int) -> float:
    """How many ways there can be to try `items` at one position of a name."""
    total = 1.0
    for operation, argument in items:
        ways = sum(_ways(part, length) for part in _parts(operation, argument)) or 1.0
        if operation.name.endswith("_REPEAT"):
            least, most = argument[0], min(argument[1], argument[0] + length)
            ways = (
                (most - least + 1) * (ways**most if most * math.log(ways) < 100 else math.inf)
                if most
                else 1.0
            )
        total *= ways
    return total
