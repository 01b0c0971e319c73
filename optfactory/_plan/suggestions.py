"""Say what a pattern that matches nothing was probably meant to be."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set
from functools import cached_property

from optfactory._problems import did_you_mean, nearest, some
from optfactory._spec.patterns import Pattern

_NUMBER = re.compile(r"(?<![^.\n])[0-9]+(?![^.\n])")
_ROLE_WORDS = {
    "norm": r"norm|\bln",
    "embedding": "emb|wte",
    "head": "head",
    "task_head": "classif",
    "bias": "bias",
}


class Suggester:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def for_pattern(self, pattern: Pattern, roles: Set[str]) -> str:
        """A hint for a pattern that matches no name. `roles` are those that the model's parameters have."""
        text = pattern.text
        if not pattern.is_glob and re.search(r",(?![0-9]*\})", text):
            return "One string is one regex. For several, write a list such as [norm, bias]."
        if re.search("[\u2018\u2019\u201c\u201d]", text):
            return "Its quotes are typographic ones, which YAML keeps. Use straight quotes."
        paths = self._nearest_paths(re.sub(r"\\[a-zA-Z]|[^\w.-]", "", text).strip("."))
        hints = [did_you_mean(paths)]
        if r"\\" in text:
            hints.append("Outside double quotes, write each backslash once.")
        for role, word in _ROLE_WORDS.items():
            # Norms go by many names in one model, so the nearest name is seldom all that was meant.
            if role in roles and re.search(word, text, re.IGNORECASE) and (role == "norm" or not paths):
                hints.append(f"The selector {{role: {role}}} finds these whatever they are called.")
        return " ".join(filter(None, hints)) or f"Names start with {some(self._roots, 6)}."

    def _nearest_paths(self, path: str) -> list[str]:
        """Up to three paths of the model: those that contain the segments of `path`, or else are spelt like it."""
        words = [segment for segment in path.split(".") if not segment.isdigit()]
        runs = [
            run for segments in self._distinct_names if len(words) > 1 and (run := _spanning(words, segments))
        ]
        width = path.count(".") + 1
        for size in (width, width - 1, width + 1):
            windows = (
                ".".join(segments[start : start + size])
                for segments in self._distinct_names
                for start in range(len(segments) - size + 1)
            )
            runs = runs or nearest(path, (run for run in windows if not run.isdigit()))
        return [self._renumbered(run, path) for run in list(dict.fromkeys(runs))[:3]]

    def _renumbered(self, run: str, path: str) -> str:
        """`run` with the layer numbers that `path` asks for, if the model has those."""
        numbers = iter(_NUMBER.findall(path))
        wanted = _NUMBER.sub(lambda number: next(numbers, number[0]), run)
        return wanted if any(f".{wanted}." in f".{name}." for name in self._names) else run

    @cached_property
    def _distinct_names(self) -> list[list[str]]:
        """The names split at their dots, with only one of those that differ just in their numbers."""
        folded = _NUMBER.sub("#", "\n".join(self._names)).split("\n")
        first = dict(zip(reversed(folded), reversed(self._names), strict=False))
        return [name.split(".") for name in reversed(first.values())]

    @cached_property
    def _roots(self) -> list[str]:
        return list(dict.fromkeys(name.partition(".")[0] for name in self._names))


def _spanning(words: list[str], segments: list[str]) -> str:
    """The run of `segments` from the first of `words` to the last, if it has them all in order."""
    rest = iter(enumerate(segments))
    found = [next((at for at, segment in rest if segment == word), -1) for word in words]
    return "" if -1 in found else ".".join(segments[found[0] : found[-1] + 1])
