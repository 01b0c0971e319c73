"""Errors and warnings that name their place, and the means to report many at once."""

from __future__ import annotations

import difflib
import heapq
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, TypeVar

from optfactory import ConfigError as ConfigError
from optfactory import ConfigWarning

T = TypeVar("T")
U = TypeVar("U")
Policy = Literal["error", "warn", "ignore"]


# A search for the nearest names reads every name, and nobody reads past so many problems.
_MAX_LISTED = 100
_MAX_SUGGESTIONS = 25
_LONGEST_COMPARED = 80
_MOST_COMPARED = 20


@dataclass(frozen=True, slots=True)
class Place:
    """Where a value stands: its path in the block, and its file and line when it was read from one."""

    path: str = ""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        source = f"{self.file}:{self.line}" if self.line else self.file
        return ": ".join(part for part in (source, self.path) if part)

    def child(self, key: str | int) -> Place:
        step = f"[{key}]" if isinstance(key, int) else f".{key}" if self.path else key
        return replace(self, path=self.path + step)

    def say(self, cause: str, *hints: str) -> str:
        """The place and the cause on one line, and the hints indented on the next."""
        where, advice = str(self), " ".join(hint for hint in hints if hint)
        return printable(f"{where}: {cause}" if where else cause) + (
            f"\n  {printable(advice)}" if advice else ""
        )

    def error(self, cause: str, *hints: str) -> ConfigError:
        return ConfigError(self.say(cause, *hints))


class Problems:
    """Collects what is wrong with a config, so that one error can list it all."""

    def __init__(self) -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.warning_causes: list[str] = []
        """The same, without their hints."""

    def report(self, policy: Policy, place: Place, cause: str, *hints: str) -> None:
        if policy == "error":
            self.errors.append(place.say(cause, *hints))
        elif policy == "warn":
            self.warnings.append(place.say(cause, *hints))
            self.warning_causes.append(place.say(cause))

    def error(self, place: Place, cause: str, *hints: str) -> None:
        self.report("error", place, cause, *hints)

    def warn(self, place: Place, cause: str, *hints: str) -> None:
        self.report("warn", place, cause, *hints)

    @property
    def wants_suggestions(self) -> bool:
        return len(self.errors) + len(self.warnings) < _MAX_SUGGESTIONS

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Record a `ConfigError` raised inside the block, and go on after it."""
        try:
            yield
        except ConfigError as error:
            self.errors.append(str(error))

    @contextmanager
    def final(self) -> Iterator[None]:
        """Let a `ConfigError` raised inside the block end the work, and list the earlier ones with it."""
        try:
            yield
        except ConfigError as error:
            self.errors.append(str(error))
            raise self._as_error() from None

    def raise_errors(self) -> None:
        if self.errors:
            raise self._as_error()

    def _as_error(self) -> ConfigError:
        errors = list(dict.fromkeys(self.errors))
        if len(errors) > _MAX_LISTED:
            errors[_MAX_LISTED - 1 : -1] = ["(Further problems are left out.)"]
        return ConfigError("\n".join(errors))


def read_all(read: Callable[[U], T], items: Iterable[U]) -> list[T]:
    """Read every item, and raise one error for all that fail."""
    problems, values = Problems(), []
    for item in items:
        with problems.collecting():
            values.append(read(item))
        if len(problems.errors) > _MAX_LISTED:
            break
    problems.raise_errors()
    return values


def warn(message: str) -> None:
    """Issue a `ConfigWarning` that points at the first caller outside optfactory and torch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("optfactory", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ConfigWarning, stacklevel=level)


def nearest(word: str, candidates: Iterable[str]) -> list[str]:
    """Up to three candidates spelt most like `word`, whatever their letter case."""
    word = word.lower()[-_LONGEST_COMPARED:]
    by_lower = {candidate.lower()[-_LONGEST_COMPARED:]: candidate for candidate in candidates}
    # Shared letters pick a short list in linear time. The full comparison can take cubic time.
    matcher = difflib.SequenceMatcher(b=word)

    def shared_letters(candidate: str) -> float:
        matcher.set_seq1(candidate)
        return matcher.quick_ratio()

    short_list = heapq.nlargest(_MOST_COMPARED, by_lower, key=shared_letters)
    matches = difflib.get_close_matches(word, short_list, _MOST_COMPARED)

    def closeness(candidate: str) -> tuple[float, bool]:
        """Of two that are equally close, one that starts like the word is the likelier."""
        matcher.set_seq1(candidate)
        return matcher.ratio(), candidate[:2] == word[:2]

    return [by_lower[match] for match in heapq.nlargest(3, matches, key=closeness)]


def did_you_mean(names: Iterable[str]) -> str:
    choices = " or ".join(map(quoted, names))
    return f"Did you mean {choices}?" if choices else ""


def nearest_or_all(word: str, candidates: Collection[str], lead: str = "There are") -> str:
    """A hint with the candidates that `word` may have meant, or else with those that there are."""
    return did_you_mean(nearest(word, candidates)) or f"{lead}: {some(candidates, 12)}."


def some(names: Collection[str], limit: int = 4) -> str:
    """The first few names, and how many more there are."""
    shown = printable(", ".join(islice(names, limit)))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(text: str) -> str:
    """`text` as typed: unlike `repr`, this leaves the backslashes of a regex single."""
    return f"'{text}'" if len(text) <= 200 else f"'{text[:200]}...'"


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
