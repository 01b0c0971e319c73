"""Warn of selectors that match more than they seem to, as `layers.1` also matches `layers.10`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence, Set

from optfactory._model.info import ParamInfo
from optfactory._plan.pattern_search import Matcher
from optfactory._problems import Problems, quoted, some
from optfactory._spec.patterns import Pattern
from optfactory._spec.selectors import Selector

_LONG_NUMBER = re.compile(r"[0-9]{2,}")
_COUNTS = re.compile(r"\{[0-9,]*\}")
_ANY_NUMBER = re.compile(r"\\d|\[0-9\][+*{]")
_RANGE_OF_NUMBERS = re.compile(r"(?<!\\)\[(?:[0-9]{2,}-[0-9]+|[0-9]-[0-9]{2,})\]")
_STRAY_BAR = re.compile(r"^\||(?<!\\)\|(?:\||$)")
_USE_LAYERS = "To pick layers by number, use a selector such as {layers: 1} or {layers: 0-15}."


def check_regexes(patterns: Sequence[Pattern], matcher: Matcher, names: Set[int], problems: Problems) -> None:
    """`names` are the indices of the names on which these patterns, together, take effect."""
    written = {number for pattern in patterns for number in _numbers_in(pattern)}
    for pattern in patterns:
        if pattern.is_glob:
            continue
        hits, regex = matcher.find(pattern), quoted(pattern.text)
        if _STRAY_BAR.search(pattern.text) and len(hits) == len(matcher.names):
            problems.warn(
                pattern.place, f"{regex} has a '|' with nothing on one side, so it matches every name."
            )
        elif hits and (brackets := _RANGE_OF_NUMBERS.search(pattern.text)):
            problems.warn(pattern.place, f"in {regex}, {brackets[0]} is one digit, not a range.", _USE_LAYERS)
        elif _numbers_in(pattern):
            matched = (matcher.names[index] for index in hits if index in names)
            if longer := _partly_matched_numbers(pattern, matched, written, matcher):
                problems.warn(pattern.place, f"the regex {regex} runs on into {some(longer)}.", _USE_LAYERS)


def check_ties(
    patterns: Sequence[Pattern],
    matcher: Matcher,
    ties: Sequence[Sequence[str]],
    verb: str,
    problems: Problems,
) -> None:
    """Warn if the patterns match only some of a tied parameter's names."""
    reached = {
        matcher.names[index]: pattern for pattern in patterns if ties for index in matcher.find(pattern)
    }
    if partly := [names for names in ties if 0 < len(reached.keys() & names) < len(names)]:
        first = next(name for name in partly[0] if name in reached)
        others = [name for names in partly for name in names if name not in reached]
        problems.warn(
            reached[first].place,
            f"{first} is tied, so this also {verb} {some(others)}.",
            "Tied names are one parameter. Match all of them to say that this is meant.",
        )


def check_tied_heads(
    reached: Sequence[tuple[Selector, Set[ParamInfo]]], verb: str, problems: Problems
) -> None:
    """Warn if only `role: head` takes an embedding. `reached` has each selector with the tied heads that it takes."""
    meant = {
        info
        for selector, infos in reached
        if "head" not in selector.role or "embedding" in selector.role
        for info in infos
    }
    for selector, infos in reached:
        if embeddings := sorted(name for info in infos - meant for name in info.embedding_names):
            problems.warn(
                selector.place.child("role"),
                f"the head is tied to the embedding, so the role head also {verb} {some(embeddings)}.",
                "Tied names are one parameter. Write role: [embedding, head] to say that this is meant.",
                "The role task_head never takes an embedding.",
            )


def _numbers_in(pattern: Pattern) -> list[str]:
    return re.findall(r"[0-9]+", _COUNTS.sub("", pattern.text))


def _partly_matched_numbers(
    pattern: Pattern, matched: Iterable[str], written: Set[str], matcher: Matcher
) -> list[str]:
    """The name prefixes, such as `layers.10`, where the regex matches only the start or the end of the number."""
    suspects: dict[tuple[int, str], re.Match[str]] = {}
    for name in matched:
        for number in _LONG_NUMBER.finditer(name):
            if number[0] not in written:
                suspects.setdefault((number.start(), number[0]), number)
    probes = [
        _in_place_of(number, stand_in) for number in suspects.values() for stand_in in _stand_ins(number[0])
    ]
    accepted = {probes[index] for index in matcher.search(pattern, probes)}

    found = []
    for number in suspects.values():
        blank, head, open_head, tail, open_tail, *digits = (
            _in_place_of(number, stand_in) in accepted for stand_in in _stand_ins(number[0])
        )
        is_indifferent = blank or (all(digits) and _ANY_NUMBER.search(pattern.text))
        if not is_indifferent and ((head and open_head) or (tail and open_tail)):
            found.append(number.string[: number.end()])
    return list(dict.fromkeys(found))


def _stand_ins(number: str) -> Iterator[str]:
    """For 12: `__`, `1`, `1_`, `2`, `_2`, and then `00` to `99` in steps of 11."""
    head, tail = number[:-1], number[1:]
    yield from ("_" * len(number), head, f"{head}_", tail, f"_{tail}")
    yield from (digit * len(number) for digit in "0123456789")


def _in_place_of(number: re.Match[str], text: str) -> str:
    return number.string[: number.start()] + text + number.string[number.end() :]
